_target_: moons.two_moons
points: 5000
noise: 0.1

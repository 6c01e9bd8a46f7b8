_target_: moons.Perceptron
width: 128

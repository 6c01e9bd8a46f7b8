# Masked only.
_target_: diffusion.masked.polynomial_schedule
steps: 1000  # null is the continuous-time limit
power: 2.0

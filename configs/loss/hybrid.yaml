# Gaussian only: L_simple trains the mean, and the bound trains the variance.
objective: hybrid
variance: learned
hybrid_weight: 0.001

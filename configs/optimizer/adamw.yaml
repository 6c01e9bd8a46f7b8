_target_: diffusion.training.adamw
lr: 0.002
betas: [0.9, 0.99]
weight_decay: 0.01
eps: 1.0e-8

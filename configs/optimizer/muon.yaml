# Muon for the hidden matrices, and AdamW for the rest, at one learning rate.
_target_: diffusion.training.muon
lr: 0.005
momentum: 0.9
betas: [0.9, 0.99]
weight_decay: 0.01
eps: 1.0e-8

_target_: diffusion.models.gaussian.Transformer
patch_size: 2
width: 128
depth: 4
heads: 4
dropout: 0.0
time_conditioning: true
level_features: true  # also show the network where each value lies within its bin
activation_checkpointing: false

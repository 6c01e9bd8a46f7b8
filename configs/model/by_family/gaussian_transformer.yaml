_target_: diffusion.models.gaussian.Transformer
patch_size: 2
width: 128
depth: 4
heads: 4
dropout: 0.0
time_conditioning: true
noise_features: true  # also show the network its input at the scale of the noise
bayes_head: true  # for data with levels: predict through a distribution over them
activation_checkpointing: false

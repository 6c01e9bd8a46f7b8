_target_: diffusion.models.gaussian.UNet
width: 32
multipliers: [1, 2]  # of the width, at each halving of the size
blocks: 1
attention_levels: []  # 0 is the full size; the middle always has attention
dropout: 0.0
time_conditioning: true
noise_features: true  # also show the network its input at the scale of the noise
activation_checkpointing: false

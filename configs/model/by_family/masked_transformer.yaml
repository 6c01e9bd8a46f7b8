_target_: diffusion.models.masked.Transformer
width: 144
depth: 3
heads: 4
dropout: 0.0
time_conditioning: false
absolute_positions: true  # beside the rotary ones; data with a fixed layout needs them
activation: squared_relu  # or relu
convolutions: []
expansion: 4
activation_checkpointing: false

_target_: diffusion.models.masked.Transformer
width: 128
depth: 4
heads: 4
dropout: 0.0
time_conditioning: false
absolute_positions: true  # beside the rotary ones; data with a fixed layout needs them
activation_checkpointing: false

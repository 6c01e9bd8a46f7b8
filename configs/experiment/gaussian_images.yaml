# @package _global_
# Gaussian diffusion on your images or vectors (data.path=...).
defaults:
  - override /family: gaussian
  - override /data: images
  - override /schedule: log_snr
  - override /model: unet

trainer:
  max_steps: 3000
  batch_size: 16
  val_every: 1000
  val_passes: 4

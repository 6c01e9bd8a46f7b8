# @package _global_
# Gaussian diffusion on the same digits and the same split.
defaults:
  - override /family: gaussian
  - override /data: digits
  - override /schedule: log_snr
  - override /model: unet

model:
  dropout: 0.1
trainer:
  max_steps: 800
  val_every: 200

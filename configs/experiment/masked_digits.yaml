# @package _global_
# Masked diffusion on the built-in 8x8 digits, pixels as tokens.
defaults:
  - override /family: masked
  - override /data: digits
  - override /model: digits_transformer

model:
  width: 64
trainer:
  max_steps: 800
  val_every: 200

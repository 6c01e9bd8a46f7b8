# @package _global_
# Masked diffusion on the built-in 8x8 digits, pixels as tokens.
defaults:
  - override /family: masked
  - override /data: digits
  - override /model: transformer

model:
  width: 64
optimizer:
  lr: 0.004
trainer:
  max_steps: 1000

# @package _global_
# Masked diffusion on the built-in 8x8 digits, pixels as tokens.
defaults:
  - override /family: masked
  - override /data: digits
  - override /model: transformer

model:
  width: 64
  depth: 3
  convolutions: [19, 19]  # wide enough to reach the rows above and below
trainer:
  max_steps: 800
  val_every: 200

# @package _global_
defaults:
  - override /family: gaussian
  - override /data: moons
  - override /model: perceptron
  - override /schedule: log_snr

optimizer:
  lr: 0.01
trainer:
  max_steps: 2000
  batch_size: 256
  val_every: 1000

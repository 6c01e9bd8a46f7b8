# @package _global_
# For GPUs: text8 at the size of MD4 (Shi et al., 2024).
defaults:
  - override /family: masked
  - override /data: text8
  - override /model: transformer
  - override /optimizer: adamw

schedule:
  steps: null
model:
  width: 768
  depth: 12
  heads: 12
  dropout: 0.05
  absolute_positions: false
  convolutions: []
  ngrams: 1
  expansion: 4
optimizer:
  lr: 0.0005
  betas: [0.9, 0.999]
  weight_decay: 0.03
trainer:
  max_steps: 1000000
  batch_size: 512
  device_batch_size: 256  # meant for 80 GB
  compile: true
  warmup_steps: 2000
  decay: cosine
  clip_norm: null
  ema_decay: 0.9999
  log_every: 200
  val_every: 10000
  val_passes: 2

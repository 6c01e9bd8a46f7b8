# @package _global_
# For GPUs: OpenWebText at the size of MDLM (Sahoo et al., 2024).
defaults:
  - override /family: masked
  - override /data: openwebtext
  - override /model: transformer
  - override /optimizer: adamw

schedule:
  steps: null
model:
  width: 768
  depth: 12
  heads: 12
  dropout: 0.1
  absolute_positions: false
  convolutions: []
  ngrams: 1
  expansion: 4
optimizer:
  lr: 0.0003
  betas: [0.9, 0.999]
  weight_decay: 0.0
trainer:
  max_steps: 1000000
  batch_size: 512
  device_batch_size: 64  # meant for 80 GB
  compile: true
  warmup_steps: 2500
  decay: constant
  ema_decay: 0.9999
  log_every: 200
  val_every: 10000
  val_passes: 2

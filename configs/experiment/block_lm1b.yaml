# @package _global_
# For GPUs: packed LM1B in blocks, at the size of Arriola et al. (2025).
defaults:
  - mdlm_lm1b_packed
  - _self_

loss:
  block_size: 4
trainer:
  device_batch_size: 256  # each row passes twice, clean and noisy

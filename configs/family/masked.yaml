# @package _global_
family: masked
loss:
  _target_: diffusion.masked.MaskedLoss
  chunk_size: null  # masked positions whose logits are computed at once; null picks by device

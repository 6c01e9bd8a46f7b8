# The default under pretrained=..., where a rate for random weights would undo the training.
defaults:
  - adamw
  - _self_

lr: 0.00003

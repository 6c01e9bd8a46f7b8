# As in the DDPM paper: all 50,000 images train, with flips, so the test set validates.
defaults:
  - images
  - _self_

hub: uoft-cs/cifar10
hub_splits: {train: train, val: test}
flip: true

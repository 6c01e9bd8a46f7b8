# The transformer, sized for 8x8 pixels. These keys are not in the experiment, since model=unet lacks them.
defaults:
  - transformer
  - optional by_family/digits@_here_: ${family}

# @package _global_
family: gaussian
loss:
  _target_: diffusion.gaussian.GaussianLoss
  prediction: v  # epsilon, x0 or v. Near pure noise, the bound magnifies any error in a predicted epsilon.
  variance: posterior  # posterior, beta, learned, or a list of all T values
  decoder_variance: null  # a number, beta (β_1, the default) or posterior (β̃_2, as in the DDPM paper)
  clip: false  # clip the predicted x_0 to [-1, 1]

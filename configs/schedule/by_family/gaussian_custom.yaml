_target_: diffusion.gaussian.GaussianSchedule
betas: ???  # each between 0 and 1

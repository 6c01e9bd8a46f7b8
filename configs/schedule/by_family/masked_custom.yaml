_target_: diffusion.masked.MaskedSchedule
alphas: ???  # from exactly 1 down to exactly 0

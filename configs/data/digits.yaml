_target_: diffusion.data.digits

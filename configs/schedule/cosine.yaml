_target_: diffusion.${family}.cosine_schedule
steps: 1000  # in the masked family, null is the continuous-time limit

# Gaussian only.
_target_: diffusion.gaussian.log_snr_schedule
steps: 1000
start: null  # log-SNR at step 1; null is a noise of a fifth of the data's bins
end: -10.0

# Gaussian only.
_target_: diffusion.gaussian.log_snr_schedule
steps: null  # continuous time
start: null  # log-SNR at step 1; null is a noise of an eighth of the data's bins, or with steps a fifth
end: -10.0

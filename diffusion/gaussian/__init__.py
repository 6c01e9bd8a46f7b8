"""Gaussian diffusion (DDPM)."""

from diffusion.gaussian.loss import GaussianLoss
from diffusion.gaussian.schedule import GaussianSchedule, cosine_schedule, linear_schedule, log_snr_schedule

__all__ = ["GaussianLoss", "GaussianSchedule", "cosine_schedule", "linear_schedule", "log_snr_schedule"]

"""The best path and the best decoder for a network that is already trained."""

import math

import torch
from torch import Tensor

from diffusion.errors import UserError
from diffusion.gaussian.decoder import binned_log_mass
from diffusion.gaussian.schedule import GaussianSchedule
from diffusion.shortest_path import shortest_path

MAX_SEARCHED_STEPS = 5000


def require_searchable(schedule: GaussianSchedule, steps: int) -> None:
    schedule.require_path_of(steps)
    if steps < schedule.steps > MAX_SEARCHED_STEPS:
        raise UserError(
            f"The best path is found for schedules of up to {MAX_SEARCHED_STEPS:,} steps, and this one has "
            f"{schedule.steps:,}. Leave steps out to fit the variances alone."
        )


def best_path(schedule: GaussianSchedule, risk: Tensor, steps: int) -> Tensor:
    """With its best variance, a step from t down to s costs ½ log(1 + (SNR_s/SNR_t - 1) R_t/d) a dimension."""
    require_searchable(schedule, steps)
    if steps == schedule.steps:
        return torch.arange(steps)
    gain = torch.expm1((schedule.log_snr[:, None] - schedule.log_snr).clamp(min=0))
    return shortest_path(torch.log1p(gain * risk), steps - 1)


def curve_proposal(schedule: GaussianSchedule) -> Tensor:
    """Where to measure a risk curve: mostly evenly over log-SNR, along which it is smooth, and partly over steps."""
    if schedule.steps == 1:
        return torch.ones(1, dtype=torch.float64)
    (width,) = torch.gradient(-schedule.log_snr)
    return 0.75 * width / width.sum() + 0.25 / schedule.steps


def best_decoder_variance(x: Tensor, mean: Tensor, levels: int) -> float:
    """The σ_1² under which these values' bins are likeliest. It is no function of the risk, so it is searched for."""

    def nats(log_std: Tensor) -> Tensor:
        return -binned_log_mass(x, mean, log_std.exp(), levels).sum()

    # If no value ever leaves its bin the best σ is 0, and the first one that does would then cost without limit.
    error = (x - mean).square().mean().sqrt().clamp(min=0.01 / levels).log().item()
    low, high = error - math.log(2), error + math.log(4)
    for _ in range(4):
        candidates = torch.linspace(low, high, 9, dtype=torch.float64)
        best = int(torch.stack([nats(candidate) for candidate in candidates]).argmin())
        low, high = candidates[max(best - 1, 0)].item(), candidates[min(best + 1, 8)].item()
    return math.exp(low + high)

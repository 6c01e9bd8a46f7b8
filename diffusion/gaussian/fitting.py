"""The best path and the best decoder for a network that is already trained."""

import math
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from diffusion.core.abilities import Examples
from diffusion.core.draws import Draws
from diffusion.core.errors import UserError
from diffusion.core.shortest_path import shortest_path
from diffusion.core.tensors import each_to_device, to_device
from diffusion.gaussian.decoder import binned_log_mass
from diffusion.gaussian.finite import clean_noise, coefficients
from diffusion.gaussian.schedule import GaussianSchedule
from diffusion.gaussian.variance import best_variances

if TYPE_CHECKING:
    from diffusion.gaussian.loss import GaussianLoss

MAX_SEARCHED_STEPS = 5000
_DECODER_VALUES = 2**20  # plenty for one number


def best_chain(loss: "GaussianLoss", examples: Examples, steps: int, passes: int) -> dict[str, Any]:
    """The steps to keep, counted from 1, and a variance for each."""
    risk = examples.risk_curve(loss.drawing_from(curve_proposal(loss.chain)), passes)
    path = best_path(loss.chain, risk, steps)
    variances = best_variances(loss.chain.along(path), risk[path])
    if loss.levels is not None and loss.decoder != "vdm":
        variances[0] = best_decoder_variance(*_values_and_decoder_means(loss, examples), loss.levels)
    return {"path": (path + 1).tolist(), "variances": variances.tolist(), "clip": loss.clip}


@torch.no_grad()
def _values_and_decoder_means(loss: "GaussianLoss", examples: Examples) -> tuple[Tensor, Tensor]:
    """From one more pass over the first examples."""
    values, means = [], []
    for keys, batch in examples.batches(examples.batch_size):
        x = loss.from_stored(to_device(batch.x, examples.device))
        (draws,) = Draws.for_examples(examples.seed, keys, passes=1, replicate=2)
        epsilon = to_device(draws.normal(*x.shape[1:]), x.device).flatten(1)
        at_first = coefficients(loss, torch.zeros(len(x), dtype=torch.long), x)
        conditions = each_to_device(batch.conditions, x.device)
        error, _ = loss.noise_error(examples.denoiser, x, epsilon, at_first, conditions, is_held_out=True)
        values.append(x.flatten().cpu())
        means.append(values[-1].double() + clean_noise(loss) * error.flatten().cpu().double())
        if sum(map(len, values)) >= _DECODER_VALUES:
            break
    return torch.cat(values)[:_DECODER_VALUES], torch.cat(means)[:_DECODER_VALUES]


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

"""An output layer that does in closed form what convolutions learn slowly: the sharp response to a value's own input."""

import math
import os

import torch
from torch import Tensor, nn

from .features import NoiseLevel, local_average

_NEAREST = 7  # levels, which hold all the mass where the noise is below _GRID_SHOWS
_GRID_SHOWS = 0.7  # bins. Under more noise, the levels move the posterior mean by under a thousandth of the noise.
_LEAST_LOG_SHARE = -30.0  # anything smaller only makes denormal numbers, which are slow on a CPU
_GAUSSIANS = int(os.environ.get("G", 1))


def _shares(log_weights: Tensor) -> tuple[Tensor, Tensor]:
    """The softmax along axis 0, and the log of its normaliser."""
    top = log_weights.detach().amax(0)
    weights = (log_weights - top).clamp(min=_LEAST_LOG_SHARE).exp()
    return weights / weights.sum(0), top + weights.sum(0).log()


class BayesHead(nn.Module):
    """For each value the network gives a distribution π over the levels: Gaussians, and a spike at each end.

    With y = z / √ᾱ = x + τ ε, the prediction is x̂ = Σ x π(x) N(y; x, τ²) / Σ π(x) N(y; x, τ²). This is only a way to
    write a denoiser, so the bound is as valid as with any other.
    """

    outputs = 3 * _GAUSSIANS + 2  # for each value

    def __init__(self, levels: int, log_snr: Tensor, predicts: str) -> None:
        super().__init__()
        self.levels, self.predicts, self.noise_level = levels, predicts, NoiseLevel(log_snr)

    def forward(self, output: Tensor, z: Tensor, t: Tensor, with_variance: bool = False) -> Tensor:
        """From (batch, outputs · channels, ...) to the shape of z. `with_variance` adds Var[ε | z] along axis 1."""
        signal, noise = self.noise_level(t, z.ndim)
        y, tau, width = z / signal, noise / signal, 2 / (self.levels - 1)
        parts = output.unflatten(1, (self.outputs, -1)).movedim(1, 0)
        shift, log_scale, log_share, at_ends = parts.split([_GAUSSIANS] * 3 + [2])
        order = torch.arange(max(_GAUSSIANS, 2), device=z.device).view(-1, *[1] * z.ndim)

        # Each Gaussian times the noise is a Gaussian again.
        prior_mean = local_average(z) + shift * float(os.environ.get("SH", 1))
        prior_variance = torch.exp(2 * (log_scale * float(os.environ.get("LS", 1)) - 1.5 - 1.5 * order[:_GAUSSIANS]).clamp(max=4)) + (width / 4) ** 2
        total = prior_variance + tau.square()
        mean = prior_mean + prior_variance / total * (y - prior_mean)
        variance = prior_variance * tau.square() / total
        log_weight = log_share - ((y - prior_mean).square() / total + total.log()) / 2
        grid_shows = tau < _GRID_SHOWS * width
        on_grid = self._on_grid(mean, variance, width)
        mean, variance, log_mass = (torch.where(grid_shows, *pair) for pair in zip(on_grid, (mean, variance, 0.0), strict=True))

        ends = (2 * order[:2] - 1).to(mean.dtype).expand_as(at_ends)
        at_ends = at_ends * float(os.environ.get("SP", 1)) - 2 - ((y - ends) / tau).square() / 2 - tau.log()
        shares, _ = _shares(torch.cat([log_weight + log_mass, at_ends]))
        means = torch.cat([mean, ends])
        clean = (shares * means).sum(0)
        prediction = {"x0": clean, "epsilon": (z - signal * clean) / noise, "v": (signal * z - clean) / noise}
        if not with_variance:
            return prediction[self.predicts]
        spread = (shares * (means - clean).square()).sum(0) + (shares[:_GAUSSIANS] * variance).sum(0)
        return torch.cat([prediction[self.predicts], spread / tau.square()], dim=1)

    def _on_grid(self, mean: Tensor, variance: Tensor, width: float) -> tuple[Tensor, Tensor, Tensor]:
        """The mean, the variance and the log of the mass of a Gaussian that is kept only at the nearest levels."""
        count, place, spread = min(_NEAREST, self.levels), (mean + 1) / width, variance / width**2
        first = (place.detach().round() - _NEAREST // 2).clamp(0, self.levels - count)
        steps = torch.arange(count, device=mean.device).view(-1, *[1] * mean.ndim)
        shares, log_sum = _shares((steps - (place - first)).square() / (-2 * spread))
        step = (shares * steps).sum(0)
        scatter = (shares * (steps - step).square()).sum(0)
        return (first + step) * width - 1, scatter * width**2, log_sum - torch.log(2 * math.pi * spread) / 2

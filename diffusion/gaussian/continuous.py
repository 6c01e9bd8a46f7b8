"""Continuous time, where the steps cost ½ ∫ R(λ) dλ between the two ends (Kingma et al., 2021)."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import TYPE_CHECKING

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from diffusion.core.denoiser import Denoiser
from diffusion.core.draws import Draws
from diffusion.core.tensors import to_device
from diffusion.gaussian.decoder import binned_nats, levels_in_reach, vdm_nats
from diffusion.gaussian.noising import RISK_FLOOR, shares
from diffusion.gaussian.schedule import ContinuousSchedule
from diffusion.gaussian.terms import ValueTerms

if TYPE_CHECKING:
    from diffusion.gaussian.loss import GaussianLoss

_BINS = 32
_MEMORY = 0.99  # of a step's risks, a step later
_FINE_LOG_SNR = 5.0  # above it, the noise is under a twenty-fifth of the range [-1, 1]


class ContinuousTime(nn.Module):
    """The two ends, and the density from which t is drawn. It has state only if they are learned or measured."""

    def __init__(
        self,
        schedule: ContinuousSchedule,
        learn_ends: bool = False,
        follow_risk: bool = False,
        favour_coarse_noise: bool = False,
    ) -> None:
        super().__init__()
        self.schedule, self.pending = schedule, list[Tensor]()
        self.shifts = nn.Parameter(torch.zeros(2)) if learn_ends else None
        middles = (torch.arange(_BINS, dtype=torch.float64, device="cpu") + 0.5) / _BINS
        log_snr = schedule.start + middles * (schedule.end - schedule.start)
        self.guess = log_snr.sigmoid() + RISK_FLOOR
        # Noise much finer than the data's detail has a large risk, but no weights can remove it: its gradient is small.
        self.favour = 0.1 + torch.sigmoid((_FINE_LOG_SNR - log_snr) / 1.5) if favour_coarse_noise else None
        self.measured: Tensor | None  # for each bin of t, the fading sum of squared risks and its count
        first = torch.stack([self.guess.square(), torch.ones_like(self.guess)]).float()
        self.register_buffer("measured", first if follow_risk else None)

    def ends(self, like: Tensor) -> Tensor:
        given = torch.tensor([self.schedule.start, self.schedule.end], dtype=torch.float64, device="cpu")
        given = to_device(given, like.device, like.dtype)
        return given if self.shifts is None else given + self.shifts

    def as_learned(self) -> ContinuousSchedule:
        """This waits for the device."""
        start, end = (0.0, 0.0) if self.shifts is None else self.shifts.tolist()
        return replace(self.schedule, start=self.schedule.start + start, end=self.schedule.end + end)

    def draw(self, quantile: Tensor, uniform_share: float, is_trained_on: bool) -> tuple[Tensor, Tensor]:
        """t, and its density, which for the bound is best in proportion to the root mean square of the risk."""
        if self.measured is None:
            spread = to_device(self.guess, quantile.device, quantile.dtype)
        else:
            spread = (self.measured[0] / self.measured[1]).sqrt().to(quantile) + RISK_FLOOR
        if is_trained_on and self.favour is not None:
            spread = spread * to_device(self.favour, quantile.device, quantile.dtype)
        mass = uniform_share / _BINS + (1 - uniform_share) * spread / spread.sum()
        cdf = mass.cumsum(0)
        index = torch.searchsorted(cdf, quantile.contiguous()).clamp(max=_BINS - 1)
        within = (1 - (cdf[index] - quantile) / mass[index]).clamp(1e-6, 1)
        return (index + within) / _BINS, mass[index] * _BINS

    def note(self, t: Tensor, risk: Tensor) -> None:
        """Kept until the step ends, so that all its ranks and micro-batches draw from one density."""
        if self.measured is not None:
            is_in = (t[:, None] * _BINS).ceil() - 1 == torch.arange(_BINS, device=t.device)
            is_in = is_in & risk.square().isfinite()[:, None]
            sums = torch.stack([torch.where(is_in, risk.square()[:, None], 0).sum(0), is_in.sum(0)])
            self.pending = [sum(self.pending, sums)]

    def finish_step(self, summed_over_ranks: Callable[[Tensor], Tensor]) -> None:
        if self.measured is not None and self.pending:
            self.measured.mul_(_MEMORY).add_(summed_over_ranks(self.pending.pop()).to(self.measured))


def continuous_terms(
    loss: "GaussianLoss",
    time: ContinuousTime,
    denoiser: Denoiser,
    x: Tensor,
    draws: Draws,
    conditions: dict[str, Tensor],
) -> ValueTerms:
    uniform_share, decoder_share = shares(loss.objective, draws.passes)
    decoder_share = 0.0 if loss.decoder == "vdm" else decoder_share
    on_host = draws.quantile < decoder_share  # these rows go to the clean end, for the decoder
    is_decoder = to_device(on_host, x.device)
    quantile = ((draws.quantile - decoder_share) / (1 - decoder_share)).clamp(min=0)
    is_trained_on = loss.training and not draws.is_held_out
    t, density = time.draw(to_device(quantile, x.device, x.dtype), uniform_share, is_trained_on)
    importance = torch.where(is_decoder, 0.0, 1 / ((1 - decoder_share) * density))

    start, end = time.ends(x)
    log_snr = start + torch.where(is_decoder, 0.0, t) * (end - start)
    columns = [time.schedule.network_time(log_snr), log_snr.sigmoid().sqrt(), (-log_snr).sigmoid().sqrt(), 0 * t]
    epsilon = to_device(draws.normal(*x.shape[1:]), x.device, x.dtype).flatten(1)
    error, _ = loss.noise_error(denoiser, x, epsilon, torch.stack(columns)[..., None], conditions, draws.is_held_out)
    x, risk = x.flatten(1), error.square().mean(1)
    if is_trained_on:
        time.note(t, risk.detach())

    prior = (end.sigmoid() * (x.square() - 1) - F.logsigmoid(-end)) / 2
    steps = (start - end).abs() / 2 * importance[:, None] * error.square()
    noise = torch.exp(-start / 2)
    variance = (-start).sigmoid() if loss.clean_variance is None else torch.full_like(start, loss.clean_variance)
    if loss.levels is None:
        miss = is_decoder[:, None] * (noise * error).square() / (2 * variance * decoder_share)
        decoder = torch.log(2 * math.pi * variance) / 2 + miss
    elif loss.decoder == "vdm":
        reach = levels_in_reach(math.exp(-time.schedule.start / 2), loss.levels)
        decoder = vdm_nats(x, epsilon, noise, loss.levels, reach)
    else:
        decoder = binned_nats(x, noise * error, variance.sqrt(), loss.levels, on_host.nonzero()[:, 0]) / decoder_share
    return ValueTerms(prior, steps, decoder, risk * importance, risk, t, log_snr)

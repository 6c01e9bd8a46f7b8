"""The bound and L_simple of Gaussian diffusion, from one forward pass."""

import copy
import math
from collections.abc import Callable, Sequence
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from diffusion.denoiser import Denoiser
from diffusion.draws import Draws, draws_for
from diffusion.errors import UserError, require_choice, require_count
from diffusion.gaussian.decoder import binned_log_mass, require_on_grid
from diffusion.gaussian.noising import Noising, StepSampler, draw_noising
from diffusion.gaussian.prediction import PREDICTIONS, implied_noise
from diffusion.gaussian.schedule import GaussianSchedule
from diffusion.gaussian.variance import (
    base_variances,
    learned_log_ratio,
    step_constants,
    step_weights,
    variance_mismatch,
    variances_along,
)
from diffusion.tensors import at_least_float32, to_device
from diffusion.terms import Drawn, LossTerms, StepTable


class GaussianLoss(nn.Module):
    """nelbo = prior + Σ_{t=2..T} (w_t R_t + C_t) + decoder, and L_simple = mean_t R_t / d.

    variance: "posterior", "beta", all T values, or "learned". A denoiser that learns it returns twice the size
        along dimension 1: its prediction, then the variance output.
    levels: how many values in [-1, 1] the data takes. None is the density decoder.
    objective: "elbo", "simple", or "hybrid": L_simple + hybrid_weight · bits/dim, whose second part reaches only
        the variance.
    prediction: "epsilon", "x0" or "v".
    decoder_variance: σ_1², as a number, "beta" (β_1) or "posterior" (β̃_2).
    clip: whether x̂_0 is clipped to [-1, 1]. It is part of the model.
    """

    def __init__(
        self,
        schedule: GaussianSchedule,
        variance: str | Sequence[float] | Tensor = "posterior",
        levels: int | None = None,
        objective: str = "elbo",
        *,
        prediction: str = "epsilon",
        decoder_variance: str | float | None = None,
        clip: bool = False,
        hybrid_weight: float = 1e-3,
    ) -> None:
        super().__init__()
        if not isinstance(schedule, GaussianSchedule):
            raise UserError(f"The Gaussian loss needs a Gaussian schedule; got a {type(schedule).__name__}.")
        require_choice("objective", objective, ("elbo", "simple", "hybrid"))
        require_choice("prediction", prediction, PREDICTIONS)
        if levels is not None:
            require_count("levels", levels, least=2)
        if objective == "hybrid" and not (isinstance(variance, str) and variance == "learned" and hybrid_weight > 0):
            raise UserError(
                "The hybrid objective trains the variance: it needs variance='learned' and hybrid_weight > 0."
            )
        self.levels, self.objective = levels, objective
        self.prediction, self.clip, self.hybrid_weight = prediction, clip, hybrid_weight
        self.variance_name = variance if isinstance(variance, str) else "given"
        self.has_variance_output = self.learns_variance  # still so when `changed` sets the learned variance aside
        self._use(schedule, base_variances(schedule, variance, decoder_variance))

    @property
    def learns_variance(self) -> bool:
        return self.variance_name == "learned"

    def _use(self, schedule: GaussianSchedule, sigma2: Tensor) -> None:
        self.schedule, self.sigma2 = schedule, sigma2
        self.weights = step_weights(schedule, sigma2)
        self.constant = step_constants(schedule, sigma2).sum().item()
        self.draw_noising: Callable[[torch.Size, Draws], Noising] = StepSampler(schedule, self.weights, self.objective)

    def changed(
        self,
        path: Tensor | None = None,
        variance: str | Sequence[float] | Tensor | None = None,
        decoder_variance: str | float | None = None,
        clip: bool | None = None,
    ) -> "GaussianLoss":
        """Another model from the same network. The decoder stays as it is, unless a number is given for it."""
        other, schedule = copy.copy(self), self.schedule if path is None else self.schedule.along(path)
        if variance is not None:
            other.variance_name = variance if isinstance(variance, str) else "given"
        elif self.variance_name != "given":
            variance = self.variance_name
        else:
            variance = self.sigma2 if path is None else variances_along(self.schedule, self.sigma2, path)
        if other.learns_variance and not self.has_variance_output:
            raise UserError("variance=learned needs a network that was trained with it.")
        other.clip = self.clip if clip is None else clip
        sigma2 = base_variances(schedule, variance, decoder_variance)
        if isinstance(variance, str) and decoder_variance is None:
            sigma2[0] = self.sigma2[0]
        other._use(schedule, sigma2)
        return other

    def in_steps(self, steps: int) -> "GaussianLoss":
        return self.changed(self.schedule.even_path(steps))

    def drawing_from(self, proposal: Tensor) -> "GaussianLoss":
        other = copy.copy(self)
        other.draw_noising = partial(draw_noising, proposal)
        return other

    def over_every_step(self, dims: int) -> tuple["GaussianLoss", int]:
        steps = self.schedule.steps
        return self.drawing_from(torch.full((steps,), 1 / steps, dtype=torch.float64)), steps

    def step_table(self) -> StepTable:
        """With a learned variance, the weights are those of the posterior variance that it scales."""
        schedule, constant = self.schedule, F.pad(step_constants(self.schedule, self.sigma2), (1, 0))
        uniform = torch.full_like(constant, 1 / schedule.steps)
        return StepTable(schedule.t, "log_snr", schedule.log_snr, self.weights, uniform, constant)

    def from_stored(self, values: Tensor) -> Tensor:
        """A data set's integer levels, scaled to [-1, 1]. Real values stay as they are."""
        return values.float() if self.levels is None else values.float() * 2 / (self.levels - 1) - 1

    def forward(
        self,
        denoiser: Denoiser,
        x: Tensor,
        generator: torch.Generator | None = None,
        *,
        draws: Draws | None = None,
        labels: Tensor | None = None,
    ) -> LossTerms:
        """Estimate every term for `x`, of shape (batch, ...)."""
        if x.ndim < 2 or not x.is_floating_point():
            raise UserError(f"x must hold floats in shape (batch, ...); got {x.dtype} in {tuple(x.shape)}.")
        noising = self.draw_noising(x.shape, draws_for(len(x), draws, generator))
        if self.levels is not None and x.is_cpu:  # elsewhere the check would wait for the device
            require_on_grid(x, self.levels)
        conditions = {} if labels is None else {"labels": to_device(labels, x.device)}
        return self.terms(denoiser, at_least_float32(x), noising, conditions)

    def terms(self, denoiser: Denoiser, x: Tensor, noising: Noising, conditions: dict[str, Tensor]) -> LossTerms:
        """The estimates for one given step and noise in each row."""
        error, log_ratio = self.noise_error(denoiser, x, noising, conditions)
        x, dims = x.flatten(1), x[0].numel()
        risk = error.square().mean(1)
        simple = risk * to_device(1 / (self.schedule.steps * noising.probability), x.device, x.dtype)
        prior = self.schedule.prior_kl(x.square().sum(1), dims)
        steps, decoder = self._bound(x, error.detach() if self.objective == "hybrid" else error, log_ratio, noising)

        nats_per_dim = (prior + steps + decoder).mean() / dims
        objective = nats_per_dim if self.objective == "elbo" else simple.mean()
        if self.objective == "hybrid":
            objective = objective + self.hybrid_weight * nats_per_dim / math.log(2)
        drawn = Drawn(self.schedule.t[noising.index], risk.detach(), torch.full((len(x),), dims))
        return LossTerms(objective, prior, steps, decoder, simple, torch.full((len(x),), dims, device=x.device), drawn)

    def noise_error(
        self, denoiser: Denoiser, x: Tensor, noising: Noising, conditions: dict[str, Tensor]
    ) -> tuple[Tensor, Tensor | None]:
        """ε - ε_θ and, if the variance is learned, log(σ_θ²/σ²): both (batch, d)."""
        coefficients = t, signal, noise, _ = self.coefficients(noising.index, x)
        epsilon = to_device(noising.epsilon, x.device, x.dtype).flatten(1)
        x_t = (signal * x.flatten(1) + noise * epsilon).view(x.shape)
        predicted, log_ratio = self.read_output(denoiser(x_t, t[:, 0], **conditions), x_t, coefficients)
        return epsilon - predicted, log_ratio

    def coefficients(self, index: Tensor, like: Tensor) -> Tensor:
        """(4, batch, 1): t, √ᾱ_t, √(1 - ᾱ_t) and log(β_t/σ_t²) at the steps index + 1."""
        schedule = self.schedule
        columns = [
            schedule.t[index],
            schedule.alpha_bar[index].sqrt(),
            schedule.one_minus_alpha_bar[index].sqrt(),
            torch.log(schedule.beta[index] / self.sigma2[index]),
        ]
        return to_device(torch.stack(columns)[..., None], like.device, like.dtype)

    def read_output(self, output: Tensor, x_t: Tensor, coefficients: Tensor) -> tuple[Tensor, Tensor | None]:
        """ε_θ and, if the variance is learned, log(σ_θ²/σ²): both (batch, d)."""
        expected = (len(x_t), x_t.shape[1] * (1 + self.has_variance_output), *x_t.shape[2:])
        if output.shape != expected:
            content = "its prediction, then the variance" if self.has_variance_output else "its prediction"
            raise UserError(f"The denoiser must return {content}, in shape {expected}; got {tuple(output.shape)}.")
        _, signal, noise, log_range = coefficients
        prediction, *variance_output = at_least_float32(output).flatten(1).chunk(1 + self.has_variance_output, dim=1)
        log_ratio = learned_log_ratio(variance_output[0], log_range) if self.learns_variance else None
        return implied_noise(prediction, x_t.flatten(1), signal, noise, self.prediction, self.clip), log_ratio

    def decoder_mean(self, x: Tensor, error: Tensor) -> Tensor:
        """μ_1 = x_0 + √(β_1/α_1) (ε - ε_θ), in float64."""
        return x.double() + math.sqrt(self.schedule.beta[0] / self.schedule.alpha[0]) * error.double()

    def _bound(self, x: Tensor, error: Tensor, log_ratio: Tensor | None, noising: Noising) -> tuple[Tensor, Tensor]:
        """The step and decoder terms: what is known in closed form, plus the drawn step over its probability."""
        index, dims = noising.index, x.shape[1]
        columns = [self.weights[index], 1 / noising.probability]
        weight, importance = to_device(torch.stack(columns), x.device, error.dtype)
        is_decoder = to_device(index == 0, x.device)

        if log_ratio is None:
            drawn = weight * error.square().sum(1)
        else:
            variance_cost = torch.where(is_decoder[:, None], log_ratio / 2, variance_mismatch(log_ratio))
            drawn = (weight[:, None] * error.square() * torch.exp(-log_ratio) + variance_cost).sum(1)
        steps = dims * self.constant + torch.where(is_decoder, 0.0, drawn * importance)

        if self.levels is None:
            # The Gaussian density is w_1 R_1 plus its normaliser.
            normaliser = dims / 2 * math.log(2 * math.pi * self.sigma2[0].item())
            return steps, normaliser + torch.where(is_decoder, drawn * importance, 0.0)

        rows = to_device((index == 0).nonzero()[:, 0], x.device)
        mean = self.decoder_mean(x[rows], error[rows])
        relative_std = torch.ones_like(mean) if log_ratio is None else torch.exp(log_ratio[rows].double() / 2)
        log_mass = binned_log_mass(x[rows], mean, math.sqrt(self.sigma2[0]) * relative_std, self.levels).sum(1)
        return steps, torch.zeros_like(steps).scatter(0, rows, -log_mass.to(steps.dtype)) * importance

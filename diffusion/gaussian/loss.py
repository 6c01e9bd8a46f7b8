"""The bound and L_simple of Gaussian diffusion, from one forward pass."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from diffusion.denoiser import Denoiser
from diffusion.draws import Draws, draws_for
from diffusion.errors import UserError, require_choice, require_count
from diffusion.gaussian.decoder import binned_log_mass, require_on_grid
from diffusion.gaussian.noising import Noising, StepSampler
from diffusion.gaussian.prediction import PREDICTIONS, implied_noise
from diffusion.gaussian.schedule import GaussianSchedule
from diffusion.gaussian.variance import (
    fixed_variances,
    learned_log_ratio,
    posterior_variances,
    step_constants,
    step_weights,
    variance_mismatch,
)
from diffusion.tensors import at_least_float32, to_device
from diffusion.terms import LossTerms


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
        self.learns_variance = isinstance(variance, str) and variance == "learned"
        if objective == "hybrid" and not (self.learns_variance and hybrid_weight > 0):
            raise UserError(
                "The hybrid objective trains the variance: it needs variance='learned' and hybrid_weight > 0."
            )
        if self.learns_variance and decoder_variance is not None:
            raise UserError("With variance='learned' the network sets the decoder's too: leave decoder_variance unset.")
        self.schedule, self.levels, self.objective = schedule, levels, objective
        self.prediction, self.clip, self.hybrid_weight = prediction, clip, hybrid_weight

        # A learned variance is σ² times a ratio for each dimension, so one set of tables serves both kinds.
        self.sigma2 = (
            posterior_variances(schedule)
            if self.learns_variance
            else fixed_variances(schedule, variance, decoder_variance)
        )
        self.weights = step_weights(schedule, self.sigma2)
        self.constant = step_constants(schedule, self.sigma2).sum().item()
        self.draw_noising = StepSampler(schedule, self.weights, objective)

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
        return self.terms(denoiser, at_least_float32(x), noising, {} if labels is None else {"labels": labels})

    def terms(self, denoiser: Denoiser, x: Tensor, noising: Noising, conditions: dict[str, Tensor]) -> LossTerms:
        """The estimates for one given step and noise in each row."""
        error, log_ratio = self._predict(denoiser, x, noising, conditions)
        x, dims = x.flatten(1), x[0].numel()
        simple = error.square().mean(1) * to_device(1 / (self.schedule.steps * noising.probability), x.device, x.dtype)
        prior = self.schedule.prior_kl(x.square().sum(1), dims)
        steps, decoder = self._bound(x, error.detach() if self.objective == "hybrid" else error, log_ratio, noising)

        nats_per_dim = (prior + steps + decoder).mean() / dims
        objective = nats_per_dim if self.objective == "elbo" else simple.mean()
        if self.objective == "hybrid":
            objective = objective + self.hybrid_weight * nats_per_dim / math.log(2)
        return LossTerms(objective, prior, steps, decoder, simple, torch.full((len(x),), dims, device=x.device))

    def _predict(
        self, denoiser: Denoiser, x: Tensor, noising: Noising, conditions: dict[str, Tensor]
    ) -> tuple[Tensor, Tensor | None]:
        """ε - ε_θ and, if the variance is learned, log(σ_θ²/σ²): both (batch, d)."""
        schedule, index = self.schedule, noising.index
        columns = [
            (index + 1).double() / schedule.steps,
            schedule.alpha_bar[index].sqrt(),
            schedule.one_minus_alpha_bar[index].sqrt(),
            torch.log(schedule.beta[index] / self.sigma2[index]),
        ]
        t, signal, noise, log_range = to_device(torch.stack(columns)[..., None], x.device, x.dtype)
        epsilon = to_device(noising.epsilon, x.device, x.dtype).flatten(1)
        x_t = signal * x.flatten(1) + noise * epsilon

        output = denoiser(x_t.view(x.shape), t[:, 0], **conditions)
        expected = (len(x), x.shape[1] * (1 + self.learns_variance), *x.shape[2:])
        if output.shape != expected:
            content = "its prediction, then the variance" if self.learns_variance else "its prediction"
            raise UserError(f"The denoiser must return {content}, in shape {expected}; got {tuple(output.shape)}.")
        output, log_ratio = at_least_float32(output).flatten(1), None
        if self.learns_variance:
            output, variance_output = output.chunk(2, dim=1)
            log_ratio = learned_log_ratio(variance_output, log_range)
        return epsilon - implied_noise(output, x_t, signal, noise, self.prediction, self.clip), log_ratio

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
        # μ_1 = x_0 + √(β_1/α_1) (ε - ε_θ)
        mean = x[rows].double() + math.sqrt(self.schedule.beta[0] / self.schedule.alpha[0]) * error[rows].double()
        relative_std = torch.ones_like(mean) if log_ratio is None else torch.exp(log_ratio[rows].double() / 2)
        log_mass = binned_log_mass(x[rows], mean, math.sqrt(self.sigma2[0]) * relative_std, self.levels).sum(1)
        return steps, torch.zeros_like(steps).scatter(0, rows, -log_mass.to(steps.dtype)) * importance

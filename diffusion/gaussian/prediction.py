"""From what a network predicts to the ε that it implies."""

from typing import TYPE_CHECKING

import torch
from torch import Tensor

from diffusion.core.denoiser import Denoiser
from diffusion.core.errors import UserError
from diffusion.core.tensors import at_least_float32
from diffusion.gaussian.variance import learned_log_ratio

if TYPE_CHECKING:
    from diffusion.gaussian.loss import GaussianLoss

PREDICTIONS = ("epsilon", "x0", "v")


def implied_noise(output: Tensor, x_t: Tensor, signal: Tensor, noise: Tensor, prediction: str, clip: bool) -> Tensor:
    """ε_θ, where x_t = signal · x_0 + noise · ε and v = signal · ε - noise · x_0."""
    if prediction == "epsilon":
        epsilon = output
    elif prediction == "v":
        epsilon = signal * output + noise * x_t
    else:
        epsilon = (x_t - signal * output) / noise
    if clip:
        # The values of ε that put x̂_0 at +1 and -1: no division by a signal near 0.
        epsilon = epsilon.clamp((x_t - signal) / noise, (x_t + signal) / noise)
    return epsilon


def run_network(
    loss: "GaussianLoss", denoiser: Denoiser, x_t: Tensor, t: Tensor, conditions: dict[str, Tensor]
) -> Tensor:
    """With `with_variance`, a Bayes head returns Var[ε | x_t] after its prediction."""
    return denoiser(x_t, t, **conditions, **({"with_variance": True} if loss.variance_name == "bayes" else {}))


def read_output(
    loss: "GaussianLoss", output: Tensor, x_t: Tensor, coefficients: Tensor, clip: bool
) -> tuple[Tensor, Tensor | None]:
    """ε_θ and, if each value has its own variance, log(σ_θ²/σ²): both (batch, d)."""
    parts = 2 if loss.has_variance_output or loss.variance_name == "bayes" else 1
    if output.shape != (expected := (len(x_t), x_t.shape[1] * parts, *x_t.shape[2:])):
        content = "its prediction, then the variance" if parts == 2 else "its prediction"
        raise UserError(f"The denoiser must return {content}, in shape {expected}; got {tuple(output.shape)}.")
    _, signal, noise, scale = coefficients
    prediction, *variance = at_least_float32(output).flatten(1).chunk(parts, dim=1)
    epsilon = implied_noise(prediction, x_t.flatten(1), signal, noise, loss.prediction, clip)
    if loss.variance_name == "bayes":  # σ_t² = β̃_t + β_t² Var[ε | x_t] / (α_t (1 - ᾱ_t))
        return epsilon, torch.log1p(scale * variance[0])
    return epsilon, learned_log_ratio(variance[0], scale) if loss.learns_variance else None

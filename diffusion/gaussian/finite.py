"""The terms of the bound for a chain of T steps."""

import math
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from diffusion.core.denoiser import Denoiser
from diffusion.core.tensors import to_device
from diffusion.gaussian.decoder import binned_nats, levels_in_reach, vdm_nats
from diffusion.gaussian.noising import Noising
from diffusion.gaussian.terms import ValueTerms
from diffusion.gaussian.variance import variance_mismatch

if TYPE_CHECKING:
    from diffusion.gaussian.loss import GaussianLoss


def coefficients(loss: "GaussianLoss", index: Tensor, like: Tensor) -> Tensor:
    """(4, batch, 1) at the steps index + 1: t, √ᾱ_t, √(1 - ᾱ_t), and what scales a variance output."""
    chain = loss.chain
    if loss.variance_name == "bayes":
        scale = 2 * loss.weights[index] * (index > 0)
    else:
        scale = torch.log(chain.beta[index] / loss.sigma2[index])
    columns = [chain.t[index], chain.alpha_bar[index].sqrt(), chain.one_minus_alpha_bar[index].sqrt(), scale]
    return to_device(torch.stack(columns)[..., None], like.device, like.dtype)


def clean_noise(loss: "GaussianLoss") -> float:
    """τ_1 = √(β_1/α_1), so that μ_1 = x_0 + τ_1 (ε - ε_θ)."""
    return math.exp(-loss.chain.log_snr[0].item() / 2)


def finite_terms(
    loss: "GaussianLoss", denoiser: Denoiser, x: Tensor, noising: Noising, conditions: dict[str, Tensor]
) -> ValueTerms:
    """What is known in closed form, plus the drawn step over its probability."""
    chain, index = loss.chain, noising.index
    epsilon = to_device(noising.epsilon, x.device, x.dtype).flatten(1)
    at_step = coefficients(loss, index, x)
    error, log_ratio = loss.noise_error(denoiser, x, epsilon, at_step, conditions, noising.is_held_out)
    x, risk = x.flatten(1), error.square().mean(1)
    error = error.detach() if loss.objective == "hybrid" else error
    columns = torch.stack([loss.weights[index], 1 / noising.probability])[..., None]
    weight, importance = to_device(columns, x.device, x.dtype)
    is_decoder = to_device(index[:, None] == 0, x.device)

    drawn = weight * error.square()
    if log_ratio is not None:
        drawn = drawn * torch.exp(-log_ratio) + torch.where(is_decoder, log_ratio / 2, variance_mismatch(log_ratio))
    steps = loss.constant + torch.where(is_decoder, 0.0, drawn * importance)

    noise = clean_noise(loss)
    if loss.levels is None:  # the Gaussian density is w_1 R_1 plus its normaliser
        decoder = math.log(2 * math.pi * loss.sigma2[0].item()) / 2 + torch.where(is_decoder, drawn * importance, 0.0)
    elif loss.decoder == "vdm":
        decoder = vdm_nats(x, epsilon, noise, loss.levels, levels_in_reach(noise, loss.levels))
    else:
        std = math.sqrt(loss.sigma2[0]) * (torch.ones_like(weight) if log_ratio is None else torch.exp(log_ratio / 2))
        decoder = binned_nats(x, noise * error, std, loss.levels, (index == 0).nonzero()[:, 0]) * importance
    simple = risk * importance[:, 0] / chain.steps
    return ValueTerms(chain.prior_kl(x.square(), 1), steps, decoder, simple, risk, chain.t[index], chain.log_snr[index])

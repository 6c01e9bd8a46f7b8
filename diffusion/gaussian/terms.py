"""From each value's nats to the terms of a batch and its objective, in either kind of time."""

import math
from typing import TYPE_CHECKING, NamedTuple

import torch
from torch import Tensor

from diffusion.core.terms import LossTerms
from diffusion.core.weighting import weighted

if TYPE_CHECKING:
    from diffusion.gaussian.loss import GaussianLoss


class ValueTerms(NamedTuple):
    prior: Tensor  # (batch, d), as are steps and decoder
    steps: Tensor
    decoder: Tensor
    simple: Tensor  # (batch,), as are the rest
    risk: Tensor
    t: Tensor
    log_snr: Tensor


def summed(loss: "GaussianLoss", values: ValueTerms) -> LossTerms:
    nats = values.prior + values.steps + values.decoder
    if loss.objective == "elbo" and loss.weighting is None:
        objective = nats.mean()
    else:
        objective = weighted(values.simple, loss.weighting, values.t, values.log_snr).mean()
    if loss.objective == "hybrid":
        objective = objective + loss.hybrid_weight * nats.mean() / math.log(2)
    prior, steps, decoder = (term.sum(1) for term in (values.prior, values.steps, values.decoder))
    dims, risk = torch.full((len(nats),), nats.shape[1], device=nats.device), values.risk.detach()
    return LossTerms(objective, prior, steps, decoder, values.simple, dims, values.t, risk, by_value=nats.detach())

"""From one masking and one forward pass to the terms, for whole rows and for rows of blocks."""

from dataclasses import replace
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from diffusion.core.tensors import to_device
from diffusion.core.terms import LossTerms
from diffusion.core.weighting import weighted
from diffusion.masked.blocks import Blocks
from diffusion.masked.masking import Masking
from diffusion.masked.schedule import mask_rate_at

if TYPE_CHECKING:
    from diffusion.masked.loss import MaskedLoss


def terms_of(loss: "MaskedLoss", nats: Tensor, masking: Masking) -> LossTerms:
    """`nats` is the cross-entropy at each mask of `masking`, and 0 elsewhere."""
    counts = masking.mask.sum(1).clamp(min=1)
    weights = torch.stack([masking.elbo_weight * masking.dims, masking.simple_weight, torch.ones(len(nats))]) / counts
    weights = to_device(weights, nats.device, nats.dtype)
    steps, simple, risk = weights * nats.sum(1)
    dims = to_device(masking.dims, nats.device)
    if loss.objective == "elbo" and loss.weighting is None:
        trained = steps
    else:
        trained = weighted(simple, loss.weighting, masking.t, mask_rate_at(loss.schedule, masking.t)) * dims
    objective = trained.sum() / max(int(masking.dims.sum()), 1)
    zero = torch.zeros_like(steps)  # the schedule's exact endpoints leave no prior or decoder term
    by_value = weights[0, :, None] * nats.detach()
    return LossTerms(objective, zero, steps, zero, simple, dims, masking.t, risk.detach(), counts, by_value=by_value)


def terms_of_blocks(loss: "MaskedLoss", nats: Tensor, masking: Masking, blocks: Blocks) -> LossTerms:
    """`masking` has a row for each block. A row's nats are the sum of its blocks', and its t and risk their means."""
    device, rows = nats.device, len(nats)
    places = (blocks.row * nats.shape[1] + blocks.start)[:, None] + torch.arange(blocks.size)
    places, is_real = (to_device(one, device) for one in (places * blocks.slots, blocks.slots))
    parts = terms_of(loss, torch.where(is_real, nats.flatten()[places], 0), masking)

    def by_row(values: Tensor) -> Tensor:
        index = (to_device(one, values.device) for one in (blocks.row, blocks.number))
        table = values.new_zeros(rows, int(blocks.number.max()) + 1)  # adding into one cell would not repeat on a GPU
        return table.index_put(tuple(index), values).sum(1)

    steps, dims, count = by_row(parts.steps), by_row(parts.dims), by_row(torch.ones_like(masking.t))
    t = torch.where(count > 0, by_row(masking.t) / count, 1.0)
    risk = by_row(parts.risk) / to_device(count.clamp(min=1), device, steps.dtype)
    simple, zero = by_row(parts.simple * parts.dims) / dims.clamp(min=1), torch.zeros_like(steps)
    whole = LossTerms(parts.objective, zero, steps, zero, simple, dims, t, risk, by_row(masking.mask.sum(1)))
    assert parts.by_value is not None
    by_value = nats.new_zeros(nats.numel()).index_add(0, places.flatten(), parts.by_value.flatten()).view_as(nats)
    return replace(whole, parts=replace(parts, by_value=None), by_value=by_value)

"""Applying a loss to stored examples."""

from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from diffusion.data.dataset import Batch, Split
from diffusion.denoiser import Denoiser
from diffusion.draws import Draws
from diffusion.evaluation.metrics import as_columns
from diffusion.tensors import to_device
from diffusion.terms import DiffusionLoss, LossTerms


def batch_terms(loss: DiffusionLoss, denoiser: Denoiser, batch: Batch, draws: Draws, device: torch.device) -> LossTerms:
    return loss(denoiser, loss.from_stored(to_device(batch.x, device)), draws=draws, **batch.position_flags)


@torch.no_grad()
def score_examples(
    loss: DiffusionLoss,
    denoiser: Denoiser,
    split: Split,
    indices: range,
    device: torch.device,
    *,
    passes: int,
    batch_size: int,
    seed: int = 0,
) -> Iterator[Tensor]:
    """Each example's columns on the host, a batch at a time. They do not depend on the batch size."""
    for start in range(0, len(indices), batch_size):
        chosen = indices[start : start + batch_size]
        batch = split.batch(np.array(chosen))
        every_pass = Draws.for_examples(seed, chosen, passes)
        columns = [as_columns(batch_terms(loss, denoiser, batch, draws, device)) for draws in every_pass]
        yield torch.stack(columns).mean(0).cpu()

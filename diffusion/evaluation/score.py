"""Applying a loss to stored examples."""

from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor

from diffusion.data.dataset import Batch, Split, batches
from diffusion.denoiser import Denoiser
from diffusion.draws import Draws
from diffusion.evaluation.metrics import as_columns
from diffusion.tensors import to_device
from diffusion.terms import DiffusionLoss, LossTerms


def batch_terms(loss: DiffusionLoss, denoiser: Denoiser, batch: Batch, draws: Draws, device: torch.device) -> LossTerms:
    return loss(denoiser, loss.from_stored(to_device(batch.x, device)), draws=draws, **batch.keywords)


@torch.no_grad()
def score_examples(
    loss: DiffusionLoss,
    denoiser: Denoiser,
    split: Split,
    indices: Sequence[int],
    device: torch.device,
    *,
    passes: int,
    batch_size: int,
    seed: int = 0,
    replicate: int = 0,
    on_pass: Callable[[LossTerms], None] = lambda _: None,
) -> Iterator[Tensor]:
    """Each example's columns on the host, a batch at a time. They do not depend on the batch size."""
    for chosen, batch in batches(split, indices, batch_size):
        columns = []
        for draws in Draws.for_examples(seed, chosen, passes, replicate):
            terms = batch_terms(loss, denoiser, batch, draws, device)
            on_pass(terms)
            columns.append(as_columns(terms))
        yield torch.stack(columns).mean(0).cpu()

"""How far the ELBO lies from the likelihood, over a set of examples."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

import torch

from diffusion.core.abilities import Columns, Examples
from diffusion.core.draws import seeded
from diffusion.core.tensors import to_device
from diffusion.masked.block_likelihood import blocks_of
from diffusion.masked.blocks import Blocks
from diffusion.masked.likelihood import (
    Factor,
    Sequence,
    exact_likelihood,
    importance_weighted,
    path_nats,
    require_exact_is_feasible,
)

if TYPE_CHECKING:
    from diffusion.masked.loss import MaskedLoss


def _factors(loss: "MaskedLoss", examples: Examples, label: str) -> Iterator[tuple[int | str, list[Factor]]]:
    """For each example, the parts whose probabilities multiply to its own."""
    for (key,), batch in examples.batches(1, label):
        x = loss.from_stored(to_device(batch.x, examples.device))
        x, scored, conditions = loss.prepare(examples.denoiser, x, **batch.keywords)
        blocks = Blocks(scored, loss.block_size) if loss.block_size else None
        conditions |= blocks.keywords(x) if blocks else {}
        whole = Sequence(
            examples.denoiser, x[0], scored[0].nonzero()[:, 0], loss.vocab_size, conditions, examples.batch_size
        )
        yield key, [*blocks_of(whole, blocks, examples.ignores_time)] if blocks and scored.any() else [whole]


@torch.no_grad()
def exact_columns(loss: "MaskedLoss", examples: Examples) -> Columns:
    schedule, ignores_time = loss.schedule, examples.ignores_time
    for _, batch in examples.batches(256):  # so that a long example is refused before any work
        longest = int(batch.is_scored.flatten(1).sum(1).max())
        require_exact_is_feasible(min(longest, loss.block_size or longest), schedule, ignores_time)
    rows = [
        torch.tensor([exact_likelihood(factor, schedule, ignores_time) for factor in factors], dtype=torch.float64).sum(
            0
        )
        for _, factors in _factors(loss, examples, "Exact likelihood")
    ]
    nll, nelbo = torch.stack(rows).T
    return {"nll": nll, "kl_gap": nelbo - nll}


@torch.no_grad()
def importance_weighted_columns(loss: "MaskedLoss", examples: Examples, paths: int) -> Columns:
    """The bound, and what it gains on the ELBO of the same paths: in expectation, at most the KL gap."""
    rows = []
    for key, factors in _factors(loss, examples, "Importance-weighted bound"):
        generator, longest = seeded(examples.seed, "paths", key), max(len(factor.free) for factor in factors)
        uniforms = torch.rand(
            paths, longest, dtype=torch.float64, generator=generator
        )  # shared, so that passes are too
        every = [
            [path_nats(factor, loss.schedule, uniform[: len(factor.free)]) for uniform in uniforms]
            for factor in factors
        ]
        nats = torch.tensor(every, dtype=torch.float64)
        rows.append(torch.stack([importance_weighted(nats).sum(), nats.mean(1).sum()]))
    bound, nelbo = torch.stack(rows).T
    return {"iw_nelbo": bound, "iw_gain": nelbo - bound}

"""How far a masked model's ELBO lies from its likelihood, over a set of examples."""

import math
from collections.abc import Iterator

import torch

from diffusion.data.dataset import batches
from diffusion.draws import seeded
from diffusion.evaluation.estimate import Scorer
from diffusion.evaluation.metrics import Metrics, standard_error
from diffusion.masked.likelihood import (
    Sequence,
    exact_likelihood,
    importance_weighted,
    path_nats,
    require_exact_is_feasible,
)
from diffusion.masked.loss import MaskedLoss
from diffusion.tensors import to_device

Columns = dict[str, torch.Tensor]  # nats for each example


def _sequences(scorer: Scorer, loss: MaskedLoss) -> Iterator[tuple[int, Sequence]]:
    for (index,), batch in batches(scorer.split, scorer.indices, 1):
        x = loss.from_stored(to_device(batch.x, scorer.device))
        x, scored, conditions = loss.prepare(scorer.denoiser, x, **batch.keywords)
        free = scored[0].nonzero()[:, 0]
        yield index, Sequence(scorer.denoiser, x[0], free, loss.vocab_size, conditions, scorer.batch_size)


def require_short_examples(scorer: Scorer, loss: MaskedLoss, time_free: bool) -> None:
    for _, batch in batches(scorer.split, scorer.indices):
        require_exact_is_feasible(max(map(len, batch.scored_values())), loss.schedule, time_free)


@torch.no_grad()
def exact_columns(scorer: Scorer, loss: MaskedLoss, time_free: bool) -> Columns:
    rows = []
    with scorer.bar("Exact likelihood", 1, "example") as bar:
        for _, sequence in _sequences(scorer, loss):
            rows.append(exact_likelihood(sequence, loss.schedule, time_free))
            bar.update()
    nll, nelbo = torch.tensor(rows, dtype=torch.float64).T
    return {"nll": nll, "kl_gap": nelbo - nll}


@torch.no_grad()
def importance_weighted_columns(scorer: Scorer, loss: MaskedLoss, paths: int) -> Columns:
    """The bound, and what it gains on the ELBO of the same paths: in expectation, at most the KL gap."""
    rows: list[list[float]] = []
    with scorer.bar("Importance-weighted bound", paths, "path") as bar:
        for index, sequence in _sequences(scorer, loss):
            generator = seeded(scorer.seed, "paths", index)
            rows.append([])
            for uniform in torch.rand(paths, len(sequence.free), dtype=torch.float64, generator=generator):
                rows[-1].append(path_nats(sequence, loss.schedule, uniform))
                bar.update()
    nats = torch.tensor(rows, dtype=torch.float64)
    return {"iw_nelbo": importance_weighted(nats), "iw_gain": nats.mean(1) - importance_weighted(nats)}


def gap_metrics(columns: Columns, dims: torch.Tensor) -> Metrics:
    """Nats per dimension with their errors, and the two likelihoods in bits too."""
    metrics = {}
    for name, nats in columns.items():
        metrics[f"test/{name}"] = (nats.sum() / dims.sum()).item()
        if len(dims) > 1:
            metrics[f"test/{name}_se"] = standard_error(nats, dims)
    for name, in_bits in (("nll", "exact_bits_per_dim"), ("iw_nelbo", "iw_bits_per_dim")):
        if name in columns:
            metrics[f"test/{in_bits}"] = metrics[f"test/{name}"] / math.log(2)
    return metrics

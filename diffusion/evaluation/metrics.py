"""From each example's terms to the logged metrics."""

import math

import torch
from torch import Tensor

from diffusion.data.dataset import Data
from diffusion.terms import LossTerms

Metrics = dict[str, float]
COLUMNS = ("prior", "steps", "decoder", "simple", "dims")


def as_columns(terms: LossTerms) -> Tensor:
    """(batch, 5) in float64. Every column adds up over examples, so sums and counts are reduced separately."""
    columns = [terms.prior, terms.steps, terms.decoder, terms.simple * terms.dims, terms.dims]
    return torch.stack([column.detach().double() for column in columns], dim=1)


def mean_metrics(totals: Tensor, split: str, data: Data) -> Metrics:
    """Per-dimension metrics from summed columns."""
    prior, steps, decoder, simple = (totals[:4] / totals[4]).tolist()
    decoder += data.log_scale
    nelbo = prior + steps + decoder
    bits = nelbo / math.log(2)
    metrics = {"bits_per_dim": bits, "l_simple": simple, "nelbo": nelbo, "prior": prior, "steps": steps}
    metrics["decoder"] = decoder
    if data.is_text:
        metrics["perplexity"] = torch.tensor(nelbo, dtype=torch.float64).exp().item()  # overflows to inf
    if split in data.bytes_per_token:
        metrics["bits_per_byte"] = bits / data.bytes_per_token[split]
    return {f"{split}/{name}": value for name, value in metrics.items()}


def standard_error(nats: Tensor, dims: Tensor) -> float:
    """Of the ratio Σ nats / Σ dims, as an estimate of the population's (the delta method).

    The draws are independent between examples, so their noise is part of it.
    """
    residuals = nats - dims * nats.sum() / dims.sum()
    return (residuals.std() / math.sqrt(len(nats)) / dims.mean()).item()


def held_out_metrics(columns: Tensor, split: str, data: Data) -> Metrics:
    """From one row of columns for each example."""
    metrics = mean_metrics(columns.sum(0), split, data)
    if len(columns) > 1:
        metrics[f"{split}/bits_per_dim_se"] = standard_error(columns[:, :3].sum(1), columns[:, 4]) / math.log(2)
        metrics[f"{split}/l_simple_se"] = standard_error(columns[:, 3], columns[:, 4])
    return metrics | {f"{split}/examples": len(columns)} | ({f"{split}/conditional": 1} if data.conditions else {})


def metric_names(data: Data) -> list[str]:
    """Everything that the two functions above report on this data."""
    blank = torch.ones(2, len(COLUMNS), dtype=torch.float64)
    names = list(mean_metrics(blank[0], "train", data))
    for split in ("val", "test"):
        names += held_out_metrics(blank, split, data) if split in data.splits else []
    return names

"""The first projection of a transformer, made once for each symbol and position instead of once for each token."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn


@dataclass(frozen=True)
class Lookup:
    """The vectors `table[rows].sum(-2)`."""

    table: Tensor  # (entries, width)
    rows: Tensor  # (batch, length, summands)

    def plus_positions(self, positions: Tensor) -> "Lookup":
        places = len(self.table) + torch.arange(len(positions)).expand(len(self.rows), -1)
        return Lookup(torch.cat([self.table, positions]), torch.cat([self.rows, places[..., None]], dim=-1))

    def projected(self, x: Tensor, norm: nn.LayerNorm, layer: nn.Linear) -> Tensor:
        """layer(norm(x)), where `x` holds these vectors. The norm is linear but for one factor a vector."""
        entries = F.linear((self.table - self.table.mean(1, keepdim=True)) * norm.weight, layer.weight)
        factors = torch.rsqrt((x - x.mean(-1, keepdim=True)).square().mean(-1, keepdim=True) + norm.eps)
        weights = factors.expand_as(self.rows).flatten(0, 1)
        summed = F.embedding_bag(self.rows.flatten(0, 1), entries, mode="sum", per_sample_weights=weights)
        return (summed + layer(norm.bias)).view(*x.shape[:2], -1)


def lookup_if_cheaper(embedding: nn.Embedding, tokens: Tensor) -> Lookup | None:
    """Only on a CPU without autocast, which is where it is measured to help."""
    is_small = embedding.num_embeddings + tokens.shape[1] <= tokens.numel() // 2
    if is_small and tokens.is_cpu and not torch.is_autocast_enabled("cpu"):
        return Lookup(embedding.weight, tokens[..., None])
    return None

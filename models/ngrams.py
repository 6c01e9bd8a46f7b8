"""Embeddings of the last few tokens together. A small network otherwise spends its layers on learning to spell."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .layers import zeroed

NOTHING = -1  # before the start, and in place of padding
# These three decide which row a stored network reads.
_ROWS = 4096  # for each length of n-gram
_MULTIPLIER, _MODULUS = 48_271, 2**31 - 1


def windows(tokens: Tensor, padding: Tensor | None, size: int) -> Tensor:
    """(batch, length, size): each token, after those before it."""
    tokens = tokens if padding is None else tokens.masked_fill(padding, NOTHING)
    return F.pad(tokens, (size - 1, 0), value=NOTHING).unfold(1, size, 1)


def windows_of_two_halves(clean: Tensor, z: Tensor, blocks: Tensor, padding: Tensor | None, size: int) -> Tensor:
    """For [clean; noisy]. The tokens before a noisy one are noisy in its own block, and clean before it."""
    of_clean, is_own = windows(clean, padding, size), windows(blocks, None, size) == blocks[..., None]
    return torch.cat([of_clean, torch.where(is_own, windows(z, padding, size), of_clean)], dim=1)


class NgramEmbedding(nn.Module):
    """The sum of a vector for a window's last 2 tokens, one for its last 3, and so on. A hash picks each one."""

    def __init__(self, longest: int, width: int) -> None:
        super().__init__()
        self.table = zeroed(nn.Embedding((longest - 1) * _ROWS, width))

    def forward(self, windows: Tensor) -> Tensor:
        code, *earlier = reversed((windows.long() - NOTHING).unbind(2))
        rows = []
        for number, token in enumerate(earlier):
            code = (code * _MULTIPLIER + token) % _MODULUS
            rows.append(number * _ROWS + code % _ROWS)
        return self.table(torch.stack(rows)).sum(0)

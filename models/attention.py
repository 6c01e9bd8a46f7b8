"""Who sees whom: in a whole sequence, in the two halves of block diffusion, and while sampling with a cache."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention.flex_attention import BlockMask, create_block_mask, flex_attention

# (queries, keys, values), each (batch, heads, length, head width), and the layer's number.
Attend = Callable[[Tensor, Tensor, Tensor, int], Tensor]


def everywhere(padding: Tensor | None) -> Attend:
    visible = None if padding is None else ~padding[:, None, None, :]
    return lambda q, k, v, _: F.scaled_dot_product_attention(q, k, v, attn_mask=visible)


def causal_mask(length: int, padding: Tensor | None, device: torch.device) -> Tensor:
    """(batch or 1, L, L). Padding sees itself, so that no row is empty."""
    place = torch.arange(length, device=device)
    earlier = (place[:, None] >= place)[None]
    return earlier if padding is None else earlier & (~padding[:, None] | (place[:, None] == place))


def causally(padding: Tensor | None) -> Attend:
    visible = None if padding is None else causal_mask(padding.shape[1], padding, padding.device)[:, None]
    return lambda q, k, v, _: F.scaled_dot_product_attention(q, k, v, attn_mask=visible, is_causal=visible is None)


def noisy_mask(blocks: Tensor, padding: Tensor | None) -> Tensor:
    """(batch, L, 2L) over [clean; noisy]: the clean tokens of earlier blocks, and the noisy ones of its own."""
    earlier = blocks[:, :, None] > blocks[:, None]
    return torch.cat(
        [earlier if padding is None else earlier & ~padding[:, None], blocks[:, :, None] == blocks[:, None]], 2
    )


def noisy_block_mask(blocks: Tensor, padding: Tensor | None) -> BlockMask:
    """`noisy_mask` for flex_attention, which skips the tiles that it hides: about three quarters."""
    rows, length = blocks.shape
    is_real = torch.ones_like(blocks, dtype=torch.bool) if padding is None else ~padding

    def sees(row: Tensor, _head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        own, other = blocks[row, query % length], blocks[row, key % length]  # a last tile may reach past the end
        return torch.where(key < length, (own > other) & is_real[row, key % length], own == other)

    return create_block_mask(sees, rows, None, length, 2 * length, blocks.device)


def uses_flex(device: torch.device, head_width: int) -> bool:
    """It is fast only when compiled, and has no backward pass on a CPU."""
    return device.type == "cuda" and torch.compiler.is_compiling() and head_width in (16, 32, 64, 128)


def in_two_halves(blocks: Tensor, padding: Tensor | None, depth: int, head_width: int) -> Attend:
    """For [clean; noisy]. The clean half is causal, and the last layer needs it only as keys and values."""
    length, among_clean = blocks.shape[1], causally(padding)
    tiles = noisy_block_mask(blocks, padding) if uses_flex(blocks.device, head_width) else None
    visible = noisy_mask(blocks, padding)[:, None] if tiles is None else None

    def attend(q: Tensor, k: Tensor, v: Tensor, layer: int) -> Tensor:
        clean_q, noisy_q = q.split(length, dim=2)
        if tiles is None:
            noisy = F.scaled_dot_product_attention(noisy_q, k, v, attn_mask=visible)
        else:
            noisy = flex_attention(noisy_q, k, v, block_mask=tiles)
        if layer == depth - 1:
            return noisy
        return torch.cat([among_clean(clean_q, k[:, :, :length], v[:, :, :length], layer), noisy], dim=2)

    return attend


class Memory:
    """Which entries of a cache hold a row's tokens. Rows grow by different numbers, so a cache has holes."""

    def __init__(self, rows: int, device: torch.device) -> None:
        self.is_real = torch.zeros(rows, 0, dtype=torch.bool, device=device)

    def next(self, width: int, lengths: Tensor, is_kept: bool) -> tuple[Tensor, Tensor]:
        """For `width` further entries: their positions, and what each sees of the cache and of themselves."""
        device = self.is_real.device
        slot = torch.arange(width, device=device)
        is_real = slot < lengths.to(device)[:, None]
        positions = (self.is_real.sum(1, keepdim=True) + slot) * is_real
        own = causal_mask(width, ~is_real, device) if is_kept else is_real[:, None] | (slot[:, None] == slot)
        visible = torch.cat([self.is_real[:, None].expand(-1, width, -1), own], dim=2)
        if is_kept:
            self.is_real = torch.cat([self.is_real, is_real], dim=1)
        return positions, visible[:, None]


def at_last_tokens(values: Tensor, lengths: Tensor, before: Tensor | None) -> Tensor:
    """(batch, 1, n) from each row's last real entry, or as `before` where it has none."""
    lengths = lengths.to(values.device)[:, None, None]
    last = values.gather(1, (lengths - 1).clamp(min=0).expand(-1, 1, values.shape[2]))
    return last if before is None else torch.where(lengths > 0, last, before)

"""A transformer on (batch, length, width)."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from einops import rearrange
from torch import Tensor, nn

from .attention import Attend, everywhere
from .convolution import Convolve, GatedConvolution, on_both_sides
from .layers import Conditioning, require_positive, run_block, zeroed
from .rotary import rotary_angles, rotate


@torch.no_grad()
def look_at_neighbours(qkv: nn.Linear, heads: int, strength: float = 4.0) -> None:
    """Start the heads on the offsets -1, +1, -2, +2, ...

    A masked token has no content to ask with. From uniform attention, it takes hundreds of steps to find its
    neighbours, and the bound sits at the unigram entropy until it does.
    """
    queries, keys, _ = qkv.bias.view(3, heads, 2, -1)
    order = torch.arange(heads, device=qkv.bias.device)
    offsets = (order // 2 + 1) * (order % 2 * 2 - 1)
    queries.copy_(strength * rotary_angles(offsets, 2 * queries.shape[-1]).transpose(0, 1))
    keys[:, 0], keys[:, 1] = strength, 0.0


class SquaredReLU(nn.Module):
    """So et al., 2021."""

    def forward(self, x: Tensor) -> Tensor:
        positive = F.relu(x, inplace=True)
        return positive * positive


_ACTIVATIONS: dict[str, Callable[[], nn.Module]] = {"relu": lambda: nn.ReLU(inplace=True), "squared_relu": SquaredReLU}


class Sight(NamedTuple):
    """What each position may see, for both kinds of layer."""

    attend: Attend
    convolve: Convolve


class Block(nn.Module):
    """With a `kernel`, a gated convolution takes the place of attention."""

    def __init__(
        self,
        width: int,
        heads: int,
        dropout: float,
        condition_width: int | None,
        activation: str,
        kernel: int,
        expansion: int,
    ) -> None:
        super().__init__()
        self.heads = heads
        self.attention_norm, self.mlp_norm = nn.LayerNorm(width), nn.LayerNorm(width)
        self.convolution = GatedConvolution(width, kernel) if kernel else None
        if not kernel:
            self.qkv = nn.Linear(width, 3 * width)
            look_at_neighbours(self.qkv, heads)
        # GELU and further biases learn no faster, and cost passes over the widest tensors and a stored copy of one.
        # Output layers that start at zero, which help the U-Net, slow the masked transformer down.
        self.attention_out = nn.Linear(width, width, bias=False)
        self.mlp = nn.Sequential(
            nn.Linear(width, expansion * width, bias=False),
            _ACTIVATIONS[activation](),
            nn.Linear(expansion * width, width, bias=False),
        )
        self.dropout = nn.Dropout(dropout)
        self.modulation = zeroed(nn.Linear(condition_width, 4 * width)) if condition_width else None

    def forward(
        self, x: Tensor, condition: Tensor | None, rotary: Tensor, sight: Sight, layer: int, wanted: Tensor | None
    ) -> Tensor:
        """What follows attention runs only for the last positions, as many as it returns, and of those for `wanted`."""
        first, second = self.modulation(condition).chunk(2, dim=-1) if self.modulation else (None, None)
        normed = _modulate(self.attention_norm(x), first)
        if self.convolution is None:
            mixed = self._attention(normed, rotary, sight.attend, layer)
        else:
            mixed = self.convolution(normed, sight.convolve, layer)
        if (length := mixed.shape[1]) < x.shape[1]:
            x, second = x[:, -length:], None if second is None else second[:, -length:]
        if wanted is not None:
            second = None if second is None else second[wanted // length, wanted % length % second.shape[1]]
            x, mixed = (part.flatten(0, 1).index_select(0, wanted) for part in (x, mixed))
        x = x + self.dropout(self.attention_out(mixed))
        return x + self.dropout(self.mlp(_modulate(self.mlp_norm(x), second)))

    def _attention(self, x: Tensor, rotary: Tensor, attend: Attend, layer: int) -> Tensor:
        q, k, v = rearrange(self.qkv(x), "b l (part heads d) -> b l part heads d", part=3, heads=self.heads).unbind(2)
        q, k, v = (part.transpose(1, 2) for part in (rotate(q, rotary), rotate(k, rotary), v))
        return rearrange(attend(q, k, v, layer), "b heads l d -> b l (heads d)")


def _modulate(x: Tensor, modulation: Tensor | None) -> Tensor:
    if modulation is None:
        return x
    scale, shift = modulation.chunk(2, dim=-1)
    return x * (1 + scale) + shift


class TransformerBackbone(nn.Module):
    """Rotary positions, plus learned ones if `length` is given.

    Rotary positions alone cannot tell the positions of a fully masked input apart, which a fixed layout needs.
    """

    def __init__(
        self,
        length: int | None,
        width: int,
        depth: int,
        heads: int,
        dropout: float,
        time_conditioning: bool,
        classes: int,
        activation_checkpointing: bool,
        activation: str = "relu",
        convolutions: Sequence[int] = (),
        expansion: int = 4,
    ) -> None:
        super().__init__()
        require_positive(width=width, depth=depth, heads=heads, expansion=expansion)
        if any(kernel < 0 or (kernel and kernel % 2 == 0) for kernel in convolutions):
            raise ValueError(f"Each of convolutions must be an odd size, or 0 for attention; got {list(convolutions)}.")
        kernels = [*[*convolutions, *[0] * depth][: depth - 1], 0]  # the last layer always sees the whole sequence
        if width % (2 * heads):
            raise ValueError(f"width must be a multiple of twice the heads; got width={width} and heads={heads}.")
        self.head_width, self.activation_checkpointing = width // heads, activation_checkpointing
        self.positions = nn.Parameter(torch.randn(length, width) * 0.02) if length else None
        self.conditioning = Conditioning(min(width, 256), min(width, 256), time_conditioning, classes)
        self.blocks = nn.ModuleList(
            Block(width, heads, dropout, self.conditioning.width, activation, kernel, expansion) for kernel in kernels
        )

    def forward(
        self,
        x: Tensor,
        t: Tensor,
        labels: Tensor | None,
        padding: Tensor | None = None,
        wanted: Tensor | None = None,
    ) -> Tensor:
        """(batch, length, width), or (len(wanted), width)."""
        positions = torch.arange(x.shape[1], device=x.device)[None]
        sight = Sight(everywhere(padding), on_both_sides(padding))
        return self.run(x, positions, self.conditions(t[:, None], labels), sight, wanted)

    def conditions(self, t: Tensor, labels: Tensor | None, has_time: Tensor | None = None) -> Tensor | None:
        """(batch, 1 or length, width) from `t` in (batch, 1 or length). Only the places of `has_time` get the time."""
        time, label = self.conditioning.parts(t.flatten(), labels, len(t))
        if time is not None:
            time = time.unflatten(0, t.shape) if has_time is None else time.unflatten(0, t.shape) * has_time[..., None]
        return time if label is None else label[:, None] if time is None else time + label[:, None]

    def run(
        self, x: Tensor, positions: Tensor, condition: Tensor | None, sight: Sight, wanted: Tensor | None = None
    ) -> Tensor:
        """`positions` is (batch or 1, length)."""
        if self.positions is not None:
            x = x + F.embedding(positions, self.positions)
        rotary = rotary_angles(positions, self.head_width)
        for number, block in enumerate(self.blocks):
            only = wanted if number == len(self.blocks) - 1 else None
            x = run_block(block, self.activation_checkpointing, x, condition, rotary, sight, number, only)
        return x

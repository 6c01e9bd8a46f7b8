"""Short convolutions along a sequence, which see what attention would: see attention.py for the cases."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn

# (values, the layer's convolution, its number), with values of shape (batch, length, width).
Convolve = Callable[[Tensor, nn.Conv2d, int], Tensor]


class GatedConvolution(nn.Module):
    """Each channel is mixed with its neighbours along the sequence, and then gated by the position itself."""

    def __init__(self, width: int, kernel: int) -> None:
        super().__init__()
        self.values, self.gate = nn.Linear(width, width, bias=False), nn.Linear(width, width)
        self.along = nn.Conv2d(width, width, (1, kernel), groups=width)

    def forward(self, x: Tensor, convolve: Convolve, layer: int) -> Tensor:
        return convolve(self.values(x), self.along, layer) * F.silu(self.gate(x))


def reach_of(along: nn.Conv2d) -> int:
    return along.kernel_size[1] // 2


def without_padding(values: Tensor, padding: Tensor | None) -> Tensor:
    return values if padding is None else values.masked_fill(padding[..., None], 0)


def convolved(values: Tensor, along: nn.Conv2d, is_causal: bool = False) -> Tensor:
    """Zeros stand beyond both ends."""
    reach, weight = reach_of(along), along.weight
    weight = F.pad(weight[..., : reach + 1], (0, reach)) if is_causal else weight
    image = values.contiguous()[:, None].permute(0, 3, 1, 2)  # of one row with its channels last, which is fastest
    with torch.autocast("cpu", enabled=False):  # oneDNN hangs on some wide kernels in bfloat16, with AVX-512
        image = image.to(weight.dtype) if image.is_cpu else image
        return F.conv2d(image, weight, along.bias, padding=(0, reach), groups=along.groups)[:, :, 0].mT


def on_both_sides(padding: Tensor | None) -> Convolve:
    return lambda values, along, _: convolved(without_padding(values, padding), along)


def from_the_left(padding: Tensor | None) -> Convolve:
    return lambda values, along, _: convolved(without_padding(values, padding), along, is_causal=True)


def over_two_halves(blocks: Tensor, padding: Tensor | None) -> Convolve:
    """For [clean; noisy]. A noisy token's neighbours are noisy in its own block, clean before it, and 0 after it."""
    length = blocks.shape[1]

    def convolve(values: Tensor, along: nn.Conv2d, _: int) -> Tensor:
        reach = reach_of(along)
        clean, noisy = (without_padding(half, padding) for half in values.split(length, dim=1))
        wide_clean, wide_noisy = (F.pad(half, (0, 0, reach, reach)) for half in (clean, noisy))
        assert along.bias is not None
        wide_blocks, mixed = F.pad(blocks, (reach, reach), value=-1), along.bias
        for tap, weight in enumerate(along.weight[:, 0, 0].T):
            span = slice(tap, tap + length)
            is_own = (wide_blocks[:, span] == blocks)[..., None]
            mixed = mixed + weight * torch.where(is_own, wide_noisy[:, span], wide_clean[:, span] if tap < reach else 0)
        return torch.cat([convolved(clean, along, is_causal=True), mixed.to(values.dtype)], dim=1)

    return convolve

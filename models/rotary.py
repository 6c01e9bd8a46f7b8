"""Rotary positions (Su et al., 2021). Each entry of a head's first half pairs with one of its second half."""

from typing import Any

import torch
from torch import Tensor


def rotary_angles(positions: Tensor, head_width: int) -> Tensor:
    """(2, len(positions), head_width / 2): the cosines and the sines."""
    frequencies = 10_000 ** -(torch.arange(0, head_width, 2, device=positions.device) / head_width)
    angles = positions[:, None] * frequencies
    return torch.stack([angles.cos(), angles.sin()])


def _turned(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    result, half = x * cos.tile(2), x.shape[-1] // 2
    result[..., :half].addcmul_(x[..., half:], -sin)
    result[..., half:].addcmul_(x[..., :half], sin)
    return result


class _Rotation(torch.autograd.Function):
    """Its gradient is the rotation back, which writes one tensor where autograd would write four."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        ctx.save_for_backward(cos, sin)
        return _turned(x, cos, sin)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, None, None]:
        cos, sin = ctx.saved_tensors
        return _turned(upstream, cos, -sin), None, None


def rotate(x: Tensor, rotary: Tensor) -> Tensor:
    """`x` is (batch, length, heads, head_width)."""
    cos, sin = rotary.to(x.dtype)[:, :, None]
    return _Rotation.apply(x, cos, sin)

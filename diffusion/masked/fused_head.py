"""The output layer and its cross-entropy as one operation, which holds one chunk of logits at a time."""

import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.autograd.function import once_differentiable

from diffusion.core.tensors import at_least_float32

_ALIGNED = 64  # columns. Tensor cores are several times slower on a vocabulary such as 50,257.
_IN_CACHE = 128  # rows, on a CPU


def into_slope(logits: Tensor, targets: Tensor) -> Tensor:
    """The cross-entropy. Its gradient, softmax - one-hot, takes the place of the logits."""
    values = at_least_float32(logits)
    at_target = values.sub_(values.amax(1, keepdim=True)).gather(1, targets[:, None])
    total = values.exp_().sum(1, keepdim=True)
    log_probability = at_target - total.log()
    logits.copy_(values.div_(total).scatter_(1, targets[:, None], log_probability.expm1()))
    return -log_probability[:, 0]


def _in_small_parts(logits: Tensor, targets: Tensor) -> Tensor:
    return torch.cat(list(map(into_slope, logits.split(_IN_CACHE), targets.split(_IN_CACHE))))


@functools.cache
def _compiled() -> Callable[[Tensor, Tensor], Tensor]:
    return torch.compile(into_slope, dynamic=True)  # the number of masks changes in every step


def padded(weight: Tensor, bias: Tensor | None) -> tuple[Tensor, Tensor]:
    """With further tokens of probability 0."""
    further, bias = -len(weight) % _ALIGNED, weight.new_zeros(len(weight)) if bias is None else bias
    return F.pad(weight, (0, 0, 0, further)), F.pad(bias, (0, further), value=-torch.inf)


class _LinearCrossEntropy(torch.autograd.Function):
    """The last chunk's slope is kept for the backward pass, and the others are computed again."""

    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, weight: Tensor, bias: Tensor | None, targets: Tensor, size: int, to_slope: Callable
    ) -> Tensor:
        ctx.chunks = [slice(max(stop - size, 0), stop) for stop in range(len(hidden), 0, -size)]  # the last one first
        ctx.to_slope, nats = to_slope, []
        for rows in reversed(ctx.chunks):
            slope = None  # frees the one before
            slope = F.linear(hidden[rows], weight, bias)
            nats.append(to_slope(slope, targets[rows]))
        ctx.save_for_backward(hidden, weight, bias, targets)
        ctx.slope = slope
        return torch.cat(nats)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        hidden, weight, bias, targets = ctx.saved_tensors
        slope, ctx.slope = ctx.slope, None
        of_hidden, (of_weight, of_bias) = torch.empty_like(hidden), at_least_float32(upstream.new_zeros(2))
        for rows in ctx.chunks:
            if slope is None:
                slope = F.linear(hidden[rows], weight, bias)
                ctx.to_slope(slope, targets[rows])
            # Each row's factor goes onto the narrow side of a product, so nothing as large as the logits is made.
            of_hidden[rows] = (slope @ weight) * upstream[rows, None]
            of_weight = of_weight + at_least_float32(slope.T @ (hidden[rows] * upstream[rows, None]).to(slope.dtype))
            of_bias = of_bias + at_least_float32(upstream[rows].to(slope.dtype) @ slope)
            slope = None
        return of_hidden, of_weight, None if bias is None else of_bias, None, None, None


def linear_cross_entropy(hidden: Tensor, layer: nn.Linear, targets: Tensor, chunk_size: int, compiles: bool) -> Tensor:
    """(n,): the cross-entropy of layer(hidden), in at least float32."""
    dtype = F.linear(hidden[:0], layer.weight[:0]).dtype  # autocast's choice, which the backward pass must repeat
    weight, bias = layer.weight.to(dtype), None if layer.bias is None else layer.bias.to(dtype)
    if hidden.is_cpu:
        return _LinearCrossEntropy.apply(hidden.to(dtype), weight, bias, targets, chunk_size, _in_small_parts)
    to_slope = _compiled() if compiles else into_slope
    return _LinearCrossEntropy.apply(hidden.to(dtype), *padded(weight, bias), targets, chunk_size, to_slope)

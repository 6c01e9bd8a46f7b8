"""Small pieces that both backbones use."""

import math
from collections.abc import Callable
from typing import TypeVar

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

Layer = TypeVar("Layer", bound=nn.Module)


def zeroed(layer: Layer) -> Layer:
    """A branch that ends in this layer starts as nothing, so a deep network starts as a shallow one."""
    for parameter in layer.parameters():
        nn.init.zeros_(parameter)
    return layer


def in_float32(layer: nn.Module, x: Tensor) -> Tensor:
    """Run a layer outside autocast: bfloat16 would round away the finest noise levels."""
    if x.is_meta:
        return layer(x)
    with torch.autocast(x.device.type, enabled=False):
        return layer(x.to(torch.promote_types(x.dtype, torch.float32)))


def run_block(block: Callable[..., Tensor], recompute: bool, *inputs: object) -> Tensor:
    if recompute and torch.is_grad_enabled():
        return checkpoint(block, *inputs, use_reentrant=False)
    return block(*inputs)


def require_positive(**sizes: int) -> None:
    for name, size in sizes.items():
        if size < 1:
            raise ValueError(f"{name} must be at least 1; got {size}.")


class TimeEmbedding(nn.Module):
    """(batch,) times in [0, 1] to (batch, width).

    The usual waves tell 1,000 steps apart. A narrow network has few waves, and learns faster from `smooth` ones.
    """

    def __init__(self, features: int, width: int, smooth: bool = False) -> None:
        super().__init__()
        self.fastest, self.span = (40, 40) if smooth else (1000, 10_000)
        self.frequencies = max(features // 2, 1)
        self.mlp = nn.Sequential(nn.Linear(2 * self.frequencies, width), nn.SiLU(), nn.Linear(width, width), nn.SiLU())

    def forward(self, t: Tensor) -> Tensor:
        return self.mlp(self.waves(t))

    def waves(self, t: Tensor) -> Tensor:
        exponents = torch.arange(self.frequencies, device=t.device) / self.frequencies
        angles = self.fastest * t[:, None] * torch.exp(-math.log(self.span) * exponents)
        return torch.cat([angles.sin(), angles.cos()], dim=1)


class Conditioning(nn.Module):
    """The time and the class, whichever are used, as one (batch, width) vector. Label `classes` is "unknown"."""

    def __init__(
        self, features: int, width: int, time_conditioning: bool, classes: int, smooth_time: bool = False
    ) -> None:
        super().__init__()
        self.time = TimeEmbedding(features, width, smooth_time) if time_conditioning else None
        self.label = nn.Embedding(classes + 1, width) if classes else None
        self.classes = classes
        self.width = width if time_conditioning or classes else None

    def forward(self, t: Tensor, labels: Tensor | None) -> Tensor | None:
        time, label = self.parts(t, labels, len(t))
        return time if label is None else label if time is None else time + label

    def parts(self, t: Tensor, labels: Tensor | None, rows: int) -> tuple[Tensor | None, Tensor | None]:
        time = self.time(t) if self.time else None
        if self.label is None:
            if labels is not None:
                raise ValueError("This denoiser was built without classes, so it takes no labels.")
            return time, None
        return time, self.label(torch.full((rows,), self.classes, device=t.device) if labels is None else labels)

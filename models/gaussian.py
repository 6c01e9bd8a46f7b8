"""Denoisers for real values. With `learn_variance` the output has twice the size along dimension 1.

`log_snr` is the schedule's, at t = 1/N, ..., 1. `noise_features` and `bayes_head` act only with it, and on data with
`levels`. The Bayes head must be told what the loss `predicts`.
"""

import math
from collections.abc import Sequence
from typing import Literal

import torch
import torch.nn.functional as F
from einops import rearrange
from torch import Tensor, nn

from .bayes import BayesHead
from .features import NoiseFeatures
from .layers import in_float32, require_positive, zeroed
from .transformer import TransformerBackbone
from .unet import UNetBackbone, convolution, grid_shape

__all__ = ["Transformer", "UNet"]
Prediction = Literal["epsilon", "x0", "v"]


def _bayes_head(
    is_wanted: bool, levels: int | None, log_snr: Tensor | None, predicts: str, corrects: bool = False
) -> BayesHead | None:
    return BayesHead(levels, log_snr, predicts, corrects) if is_wanted and levels and log_snr is not None else None


def _through(bayes: BayesHead | None, output: Tensor, x: Tensor, t: Tensor, with_variance: bool) -> Tensor:
    """A learned variance's channels pass the head by."""
    if bayes is None:
        return output
    used = bayes.outputs * x.shape[1]
    predicted = bayes(output[:, :used], x, t, with_variance)
    return predicted if with_variance else torch.cat([predicted, output[:, used:]], dim=1)


class Transformer(nn.Module):
    """A bidirectional transformer on square patches of an image, or on runs of `patch_size` entries of a vector.

    A volume is the image of its slices, one below the other.
    """

    def __init__(
        self,
        shape: Sequence[int],
        levels: int | None = None,
        learn_variance: bool = False,
        *,
        classes: int = 0,
        log_snr: Tensor | None = None,
        predicts: Prediction = "epsilon",
        patch_size: int = 2,
        width: int = 128,
        depth: int = 4,
        heads: int = 4,
        dropout: float = 0.0,
        time_conditioning: bool = True,
        noise_features: bool = True,
        bayes_head: bool = False,
        activation_checkpointing: bool = False,
    ) -> None:
        super().__init__()
        self.classes = classes
        require_positive(patch_size=patch_size)
        channels, *rows, breadth = grid_shape(shape)
        self.shape = _, height, _ = channels, math.prod(rows), breadth
        self.patch = {"p": min(patch_size, height), "q": min(patch_size, breadth)}
        self.grid = math.ceil(height / self.patch["p"]), math.ceil(breadth / self.patch["q"])
        self.backbone = TransformerBackbone(
            math.prod(self.grid), width, depth, heads, dropout, time_conditioning, classes, activation_checkpointing
        )
        area = math.prod(self.patch.values())
        self.features = NoiseFeatures(channels, levels, log_snr if noise_features else None)
        self.bayes = _bayes_head(bayes_head, levels, log_snr, predicts)
        self.embedding = nn.Linear(self.features.out_channels * area, width)
        self.heads = nn.ModuleList([zeroed(nn.Linear(width, channels * area))])
        if self.bayes:
            self.heads[0] = nn.Sequential(
                nn.LayerNorm(width), zeroed(nn.Linear(width, self.bayes.outputs * channels * area))
            )
        if learn_variance:  # after a norm: it is an exponent, and must not grow with the input
            self.heads.append(nn.Sequential(nn.LayerNorm(width), zeroed(nn.Linear(width, channels * area))))

    def forward(self, z: Tensor, t: Tensor, labels: Tensor | None = None, *, with_variance: bool = False) -> Tensor:
        (_, height, breadth), x = self.shape, z.reshape(-1, *self.shape)
        image = F.pad(self.features(x, t), (0, -breadth % self.patch["q"], 0, -height % self.patch["p"]))
        patches = rearrange(image, "b c (h p) (w q) -> b (h w) (c p q)", **self.patch)
        hidden = self.backbone(in_float32(self.embedding, patches), t, labels)
        patches = torch.cat([in_float32(head, hidden) for head in self.heads], dim=-1)
        image = rearrange(patches, "b (h w) (c p q) -> b c (h p) (w q)", h=self.grid[0], **self.patch)
        return _through(self.bayes, image[:, :, :height, :breadth], x, t, with_variance).reshape(
            len(z), -1, *z.shape[2:]
        )


class UNet(nn.Module):
    """A U-Net on signals, images and volumes of any size and channel count."""

    def __init__(
        self,
        shape: Sequence[int],
        levels: int | None = None,
        learn_variance: bool = False,
        *,
        classes: int = 0,
        log_snr: Tensor | None = None,
        predicts: Prediction = "epsilon",
        width: int = 32,
        multipliers: Sequence[int] = (1, 2),
        blocks: int = 1,
        attention_levels: Sequence[int] = (),
        middle_attention: bool = True,
        dropout: float = 0.0,
        time_conditioning: bool = True,
        smooth_time: bool = False,
        noise_features: bool = True,
        edge_features: bool = False,
        fourier_features: Sequence[int] = (),
        bayes_head: bool = False,
        bayes_correction: bool = False,
        signals_as_images: bool = True,
        norm_groups: int | None = None,
        channels_last: bool = False,
        activation_checkpointing: bool = False,
    ) -> None:
        super().__init__()
        self.classes, self.shape = classes, grid_shape(shape, signals_as_images)
        channels, axes = self.shape[0], len(self.shape) - 1
        layout = width, multipliers, blocks, attention_levels, dropout, time_conditioning, classes
        self.backbone = UNetBackbone(
            *layout, activation_checkpointing, axes, norm_groups, channels_last, middle_attention, smooth_time
        )
        edge_axes = axes if edge_features else 0
        self.features = NoiseFeatures(
            channels, levels, log_snr if noise_features else None, fourier_features, edge_axes
        )
        self.bayes = _bayes_head(bayes_head, levels, log_snr, predicts, bayes_correction)
        outputs = channels * ((self.bayes.outputs if self.bayes else 1) + learn_variance)
        self.embedding = convolution(axes)(self.features.out_channels, width, 3, padding=1)
        self.head = zeroed(convolution(axes)(self.backbone.out_channels, outputs, 3, padding=1))

    def forward(self, z: Tensor, t: Tensor, labels: Tensor | None = None, *, with_variance: bool = False) -> Tensor:
        x = z.reshape(-1, *self.shape)
        hidden = self.backbone(in_float32(self.embedding, self.features(x, t)), t, labels)
        output = in_float32(self.head, hidden).contiguous()
        return _through(self.bayes, output, x, t, with_variance).reshape(len(z), -1, *z.shape[2:])

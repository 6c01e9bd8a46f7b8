"""Further input channels that show a Gaussian denoiser its input at the scale of the noise."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn


class NoiseFeatures(nn.Module):
    """Most of the bound is spent where the noise is a hundredth of the data's range or less.

    There the noise shows only in differences far smaller than the input: from the nearest level, from black or white,
    and from the neighbours. A network is slow to grow the gain that finds them, so they are given, in units of σ_t.
    """

    def __init__(self, channels: int, levels: int | None, log_snr: Tensor | None) -> None:
        super().__init__()
        self.levels = levels if log_snr is not None else None
        self.out_channels = channels * (8 if self.levels else 1)
        self.scales: Tensor
        if self.levels and log_snr is not None:
            scales = torch.stack([log_snr.sigmoid(), (-log_snr).sigmoid()], dim=1).sqrt()
            self.register_buffer("scales", scales.float(), persistent=False)

    def forward(self, x: Tensor, t: Tensor) -> Tensor:
        if not self.levels:
            return x
        step = ((t * len(self.scales)).round().long() - 1).clamp(0, len(self.scales) - 1)
        signal, noise = self.scales[step].T[..., None, None, None]
        frequency = math.pi * (self.levels - 1) / signal
        visibility = torch.exp(-((frequency * noise) ** 2).clamp(max=160) / 8)  # of the levels, under this noise
        phase = (frequency * (visibility > 1e-6)) * (x + signal)
        from_ends = torch.cat([x + signal, x - signal], dim=1) / noise
        near_ends = torch.exp(-from_ends.square().clamp(max=160) / 8)
        from_neighbours = (x - F.avg_pool2d(x, 3, stride=1, padding=1, count_include_pad=False)) / noise
        levels = visibility * phase.sin(), visibility * phase.cos()
        return torch.cat([x, *levels, from_ends * near_ends, near_ends, from_neighbours.asinh() / 2], dim=1)

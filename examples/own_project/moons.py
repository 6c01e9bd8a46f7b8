"""A data set and a denoiser of your own."""

import numpy as np
import torch
from torch import Tensor, nn

from diffusion.data import Data, from_arrays


def two_moons(points: int, noise: float) -> Data:
    random = np.random.default_rng(0)  # every rank, and every resume, must get the same data
    angle, side = random.uniform(0, np.pi, points), random.choice([-1, 1], points)
    x = side[:, None] * np.stack([np.cos(angle) - 0.5, np.sin(angle) - 0.25], axis=1)
    return from_arrays(x + noise * random.normal(size=x.shape))


class Perceptron(nn.Module):
    # `shape` comes from the data, because the argument has that name. `width` comes from the config.
    def __init__(self, shape: tuple[int], width: int) -> None:
        super().__init__()
        self.layers = nn.Sequential(
            nn.Linear(shape[0] + 1, width), nn.SiLU(), nn.Linear(width, width), nn.SiLU(), nn.Linear(width, shape[0])
        )

    def forward(self, z: Tensor, t: Tensor) -> Tensor:
        return self.layers(torch.cat([z, 4 * t[:, None] - 2], dim=1))

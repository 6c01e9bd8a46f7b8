"""What tests of several folders share."""

import json
import math
from pathlib import Path

import numpy as np
import torch

ROOT = Path(__file__).resolve().parent.parent


def reference(family):
    return json.loads((ROOT / "tests" / "reference" / f"{family}.json").read_text())


def generator(seed=0):
    return torch.Generator().manual_seed(seed)


def assert_mean(samples, expected, sigmas=4.5):
    """The error of independent draws, which stratified ones do not exceed."""
    samples = samples.detach().double()
    error = samples.std().item() / math.sqrt(len(samples))
    assert abs(samples.mean().item() - expected) <= sigmas * error + 1e-5 * (1 + abs(expected))


def randomised(model, scale=0.1):
    """Some layers start at zero, which would hide most of a network from a test."""
    noise = generator(1)
    with torch.no_grad():
        for parameter in model.parameters():
            parameter += scale * torch.randn(parameter.shape, generator=noise)
    return model


def everything(split):
    return split.batch(np.arange(len(split)))


def scored_values(split):
    """Each example's scored tokens, or all its values."""
    return [row.tolist() for row in everything(split).scored_values()]


def contents(data):
    return {name: scored_values(split) for name, split in data.splits.items()}

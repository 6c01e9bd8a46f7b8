"""Facts about a network that are read off the network itself."""

import hashlib
from collections.abc import Mapping

import torch
from torch import Tensor, nn


def weights_hash(state: Mapping[str, Tensor]) -> str:
    content = hashlib.sha256()
    for name in sorted(state):
        content.update(state[name].detach().cpu().contiguous().flatten().view(torch.uint8).numpy().data)
    return content.hexdigest()[:16]


def device_of(network: nn.Module) -> torch.device:
    return next(network.parameters(), torch.empty(0)).device


@torch.no_grad()
def is_time_free(denoiser: nn.Module, length: int, vocab_size: int) -> bool:
    """Whether a masked denoiser predicts the same at different t."""
    device = device_of(denoiser)
    z = torch.arange(length, device=device)[None] % vocab_size
    z[:, ::2] = vocab_size
    first, *others = (denoiser(z, torch.full((1,), t, device=device)) for t in (1.0, 0.37, 0.001))
    return all(torch.allclose(first, other, rtol=1e-6, atol=1e-6) for other in others)

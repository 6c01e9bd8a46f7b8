"""The cross-entropy at masked positions, with shapes that the host knows in advance."""

import torch
import torch.nn.functional as F
from torch import Tensor

from diffusion.denoiser import Denoiser, SparseDenoiser
from diffusion.errors import UserError
from diffusion.tensors import at_least_float32, to_device


def default_chunk_size(vocab_size: int, device: torch.device) -> int:
    """Small on a CPU, where a chunk's unused rows cost most; large elsewhere, where kernel launches do."""
    if device.type != "cpu":
        return 2048
    return 512 if vocab_size <= 4096 else 128


def masked_cross_entropy(
    denoiser: Denoiser,
    x: Tensor,
    t: Tensor,
    mask: Tensor,
    vocab_size: int,
    chunk_size: int,
    conditions: dict[str, Tensor],
) -> Tensor:
    """(batch, L): -log h_i(z)(x_i) where the host tensor `mask` is set, and 0 elsewhere."""
    z = x.masked_fill(to_device(mask, x.device), vocab_size)
    masked = mask.flatten().nonzero()[:, 0]
    # Repeats of a masked position fill the last chunk, and are dropped below.
    filler = masked[:1].expand(-len(masked) % chunk_size) if len(masked) else masked.new_zeros(chunk_size)
    positions = to_device(torch.cat([masked, filler]), x.device)

    if isinstance(denoiser, SparseDenoiser):
        hidden = denoiser.hidden_at(z, t, positions, **conditions)
        chunks = (denoiser.logits_from(chunk) for chunk in hidden.split(chunk_size))
    else:
        logits = denoiser(z, t, **conditions)
        _require_shape(logits, (*x.shape, vocab_size))
        chunks = (chunk for chunk in logits.flatten(0, 1)[positions].split(chunk_size))

    losses = []
    for logits, targets in zip(chunks, x.flatten()[positions].split(chunk_size), strict=True):
        _require_shape(logits, (chunk_size, vocab_size))
        losses.append(F.cross_entropy(at_least_float32(logits), targets, reduction="none"))
    at_masks = torch.cat(losses)[: len(masked)]
    return at_masks.new_zeros(x.numel()).scatter(0, positions[: len(masked)], at_masks).view(x.shape)


def _require_shape(logits: Tensor, shape: tuple[int, ...]) -> None:
    if logits.shape != shape:
        raise UserError(
            f"The denoiser must return logits of shape {shape}, with no column for the mask; got {tuple(logits.shape)}."
        )

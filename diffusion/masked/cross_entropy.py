"""The cross-entropy at masked positions, with shapes that the host knows in advance."""

from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import Tensor

from diffusion.core.denoiser import Denoiser, uncompiled
from diffusion.core.errors import UserError
from diffusion.core.tensors import at_least_float32, to_device
from diffusion.masked.fused_head import linear_cross_entropy
from diffusion.masked.sparse import is_plain_linear, sparse_network

_ALIGNED = 8  # rows, for tensor cores


def default_chunk_size(device: torch.device) -> int:
    """Without gradients. Small on a CPU, to stay in its cache; large elsewhere, where kernel launches cost most."""
    return 128 if device.type == "cpu" else 2048


def training_chunk_size(device: torch.device, vocab_size: int) -> int:
    """Larger, since the backward pass computes every chunk but one again: 256 MB of logits, or 1 GB in 16 bits."""
    return max(2 ** (26 if device.type == "cpu" else 29) // vocab_size // _ALIGNED, 1) * _ALIGNED


def logits_at(
    denoiser: Denoiser,
    z: Tensor,
    t: Tensor,
    positions: Tensor,
    vocab_size: int,
    chunk_size: int,
    conditions: dict[str, Tensor],
) -> Iterator[Tensor]:
    """The logits at `positions`, which index the flattened (batch, L), a chunk at a time and in at least float32."""
    if sparse := sparse_network(denoiser):
        for hidden in sparse.hidden_at(z, t, positions, **conditions).split(chunk_size):
            yield _checked(sparse.output_layer(hidden), (len(hidden), vocab_size))
    else:
        logits = _checked(denoiser(z, t, **conditions), (*z.shape, vocab_size))
        yield from logits.flatten(0, 1)[positions].split(chunk_size)


def masked_cross_entropy(
    denoiser: Denoiser,
    x: Tensor,
    t: Tensor,
    mask: Tensor,
    vocab_size: int,
    chunk_size: int | None,
    conditions: dict[str, Tensor],
    wanted: Tensor | None = None,
) -> Tensor:
    """(batch, L): -log h_i(z)(x_i) where the host tensor `mask`, or only its part `wanted`, is set; 0 elsewhere."""
    z = x.masked_fill(to_device(mask, x.device), vocab_size)
    masked = (mask if wanted is None else wanted).flatten().nonzero()[:, 0]
    # Repeats of a masked position even out the count, and are dropped below.
    filler = masked[:1].expand(-len(masked) % _ALIGNED) if len(masked) else masked.new_zeros(_ALIGNED)
    positions = to_device(torch.cat([masked, filler]), x.device)
    targets = x.flatten()[positions]
    sparse = sparse_network(denoiser) if torch.is_grad_enabled() else None
    if sparse and is_plain_linear(sparse.output_layer) and sparse.output_layer.out_features == vocab_size:
        hidden = sparse.hidden_at(z, t, positions, **conditions)
        size = chunk_size or training_chunk_size(x.device, vocab_size)
        nats = linear_cross_entropy(hidden, sparse.output_layer, targets, size, uncompiled(denoiser) is not denoiser)
    else:
        size = chunk_size or default_chunk_size(x.device)
        pairs = zip(
            logits_at(denoiser, z, t, positions, vocab_size, size, conditions), targets.split(size), strict=True
        )
        nats = torch.cat([F.cross_entropy(logits, target, reduction="none") for logits, target in pairs])
    at_masks = nats[: len(masked)]
    return at_masks.new_zeros(x.numel()).scatter(0, positions[: len(masked)], at_masks).view(x.shape)


def _checked(logits: Tensor, shape: tuple[int, ...]) -> Tensor:
    if logits.shape != shape:
        raise UserError(
            f"The denoiser must return logits of shape {shape}, with no column for the mask; got {tuple(logits.shape)}."
        )
    return at_least_float32(logits)

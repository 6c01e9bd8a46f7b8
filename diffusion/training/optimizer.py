"""The optimizer, its learning rate over time, and an update that skips non-finite gradients."""

import math
from typing import Any

import torch
from pydantic import NonNegativeFloat, PositiveFloat
from torch import Tensor, nn

from diffusion.training.settings import TrainerSettings
from diffusion.training.sharding import whole


def adamw(
    model: nn.Module,
    lr: PositiveFloat,
    betas: tuple[float, float] = (0.9, 0.99),
    weight_decay: NonNegativeFloat = 0.0,
    eps: PositiveFloat = 1e-8,
) -> torch.optim.Optimizer:
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    return torch.optim.AdamW(decay_groups(trained, weight_decay), lr=lr, betas=betas, eps=eps, fused=True)


def decay_groups(parameters: list[nn.Parameter], weight_decay: float) -> list[dict[str, Any]]:
    """Biases and norm gains do not decay."""
    return [
        {"params": [parameter for parameter in parameters if parameter.ndim >= 2], "weight_decay": weight_decay},
        {"params": [parameter for parameter in parameters if parameter.ndim < 2], "weight_decay": 0.0},
    ]


def learning_rate_factor(step: int, settings: TrainerSettings, time_share: float = 0.0) -> float:
    """For the update that follows `step` finished ones. `time_share` is how much of max_time has gone since warm-up."""
    warmup = settings.warmup_steps
    if step < warmup:
        return (step + 1) / warmup
    progress = max((step - warmup) / max(settings.last_step - warmup, 1), time_share)
    if settings.decay == "cosine":
        return (1 + math.cos(math.pi * progress)) / 2
    if settings.decay == "linear":
        return 1 - progress
    if settings.decay == "inverse_sqrt":
        # The only decay that ignores the limits, so that a run can be extended as if it had never ended.
        return (1 + (step - warmup) / (4 * max(warmup, 100))) ** -0.5
    return 1.0


def update_if_finite(optimizer: torch.optim.Optimizer, clip_norm: float | None) -> tuple[Tensor, Tensor]:
    """Clip, step and clear the gradients. Returns their norm and whether it was finite, both still on the device."""
    parameters = [p for group in optimizer.param_groups for p in group["params"] if p.grad is not None]
    norm = whole(nn.utils.get_total_norm([parameter.grad for parameter in parameters]))
    finite = norm.isfinite()
    if clip_norm is not None:
        nn.utils.clip_grads_with_norm_(parameters, clip_norm, norm)
    if optimizer.defaults.get("fused"):
        # As under a GradScaler, the kernel itself skips the update, so the host need not wait to find out.
        optimizer.found_inf = (~finite).float()  # type: ignore[attr-defined]
        optimizer.step()
    elif finite:
        optimizer.step()
    optimizer.zero_grad()
    return norm, finite

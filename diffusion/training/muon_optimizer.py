"""Muon (Jordan et al., 2024) for a network's hidden matrices and AdamW for the rest, as one optimizer.

`torch.optim.Muon` takes no convolutions, works only in bfloat16, which is slow on many CPUs, and cannot skip a step
without waiting for the device.
"""

from collections.abc import Callable
from typing import Annotated, Any

import torch
from pydantic import Field, NonNegativeFloat, PositiveFloat
from torch import Tensor, nn

from diffusion.support.hardware import uses_bfloat16
from diffusion.training.optimizer import decay_groups
from diffusion.training.sharding import own_part, sharded_like, whole

_QUINTIC = (3.4445, -4.7750, 2.0315)  # Jordan et al.'s: five rounds bring singular values to between 0.7 and 1.2
_ROUNDS = 5
_ADAM_RMS = 0.2  # of a typical AdamW update. Matching it lets both share a learning rate (Liu et al., 2025).
_THINNEST = 16


def orthogonalised(matrices: Tensor) -> Tensor:
    """Roughly U Vᵀ for each U S Vᵀ of (n, rows, columns), with rows <= columns, by Newton-Schulz iteration."""
    x = matrices / matrices.norm(dim=(1, 2), keepdim=True).clamp(min=1e-20)
    a, b, c = _QUINTIC
    if uses_bfloat16("auto", x.device) or x.shape[2] < 2 * x.shape[1]:
        x = x.bfloat16() if uses_bfloat16("auto", x.device) else x
        for _ in range(_ROUNDS):
            gram = x @ x.mT
            x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
        return x
    # Each round multiplies x by a polynomial of x xᵀ, so for a wide matrix all rounds can run on that small square.
    # That squares the condition number, which float32 can bear.
    gram, product = x @ x.mT, None
    for remaining in reversed(range(_ROUNDS)):
        factor = torch.baddbmm(gram, gram, gram, beta=b, alpha=c)
        factor.diagonal(dim1=1, dim2=2).add_(a)
        product = factor if product is None else factor @ product
        gram = factor @ gram @ factor if remaining else gram
    return product @ x


class _Muon(torch.optim.AdamW):
    """AdamW, but for the groups that have a `momentum`."""

    @torch.no_grad()
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        for group in self.param_groups:
            alike: dict[object, list[Tensor]] = {}
            for parameter in group["params"] if "momentum" in group else ():
                if parameter.grad is not None:
                    is_sharded = own_part(parameter) is not parameter  # then one at a time, to spare memory
                    alike.setdefault(id(parameter) if is_sharded else parameter.shape, []).append(parameter)
            for parameters in alike.values():
                self._update(parameters, group)
        return super().step(closure)

    def _update(self, parameters: list[Tensor], group: dict[str, Any]) -> None:
        """Matrices of one shape at once. Takes their gradients away, so that AdamW passes them by.

        Orthogonalising needs a whole matrix. If it is sharded, every rank gathers it and keeps its part of the result.
        """
        go = 1 - getattr(self, "found_inf", own_part(parameters[0]).new_zeros(()))
        directions = []
        for parameter in parameters:
            assert parameter.grad is not None
            state, direction, parameter.grad = self.state[parameter], parameter.grad, None
            if not state:
                state.update(step=torch.zeros_like(go), average=torch.zeros_like(parameter))  # AdamW loads a step
            gradient, average = own_part(direction).nan_to_num_(0.0, 0.0, 0.0), own_part(state["average"])
            average.lerp_(gradient, go * (1 - group["momentum"]))
            gradient.lerp_(average, group["momentum"])  # Nesterov's look ahead
            directions.append(whole(direction))

        matrices = torch.stack(directions).flatten(2)
        is_tall = matrices.shape[1] > matrices.shape[2]
        updates = orthogonalised(matrices.mT).mT if is_tall else orthogonalised(matrices)
        rate = go * group["lr"]
        updates = updates.to(matrices.dtype) * (rate * _ADAM_RMS * max(matrices.shape[1:]) ** 0.5)
        kept = 1 - rate * group["weight_decay"]
        for parameter, update in zip(parameters, updates, strict=True):
            own_part(parameter).mul_(kept).sub_(own_part(sharded_like(parameter, update.reshape(parameter.shape))))


def muon(
    model: nn.Module,
    lr: PositiveFloat,
    momentum: Annotated[float, Field(ge=0, lt=1)] = 0.75,
    betas: tuple[float, float] = (0.9, 0.99),
    weight_decay: NonNegativeFloat = 0.0,
    eps: PositiveFloat = 1e-8,
    volumes: bool = False,
) -> torch.optim.Optimizer:
    """Hidden matrices are those of linear layers and convolutions with no "embed" or "head" in their names.

    Convolutions in three dimensions count only with `volumes`.
    """
    hidden = {
        name + ".weight"
        for name, layer in model.named_modules()
        if isinstance(layer, nn.Linear | nn.Conv1d | nn.Conv2d | nn.Conv3d)
        and (volumes or not isinstance(layer, nn.Conv3d))
        and min(layer.weight.shape[:2]) >= _THINNEST
        and not any(word in name.lower() for word in ("embed", "head"))
    }
    named = [(name, parameter) for name, parameter in model.named_parameters() if parameter.requires_grad]
    matrices = [parameter for name, parameter in named if name in hidden]
    groups = decay_groups([parameter for name, parameter in named if name not in hidden], weight_decay)
    groups.append({"params": matrices, "weight_decay": weight_decay, "momentum": momentum})
    return _Muon(groups, lr=lr, betas=betas, eps=eps, fused=True)

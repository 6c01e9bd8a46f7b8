"""When logits may be computed at the masked positions alone, and when the output layer may be fused.

Both shortcuts go around a call that users may have changed, so each is taken only if nothing has changed it.
"""

import inspect
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from diffusion.core.denoiser import Denoiser, uncompiled

_HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")  # torch has no public view


class SparseNetwork(NamedTuple):
    hidden_at: Callable[..., Tensor]  # (z, t, positions, **conditions) to the last hidden state there: (n, width)
    output_layer: Any  # turns such a state into logits


def _has_hooks(module: object) -> bool:
    return any(getattr(module, hooks) for hooks in _HOOKS)


def _runs_as_written(module: nn.Module) -> bool:
    return "forward" not in vars(module) and not _has_hooks(module)


def is_plain_linear(layer: Callable[[Tensor], Tensor]) -> bool:
    """Whether layer(x) is x Wᵀ + b. An adapter, a subclass, a parametrization or a hook may make it something else."""
    return type(layer) is nn.Linear and _runs_as_written(layer)


def _speaks_for_forward(network: object, methods: tuple[str, ...]) -> bool:
    """A class's shortcuts speak for its own forward, and not for a subclass's or a wrapper's."""
    if not isinstance(network, nn.Module) or not _runs_as_written(network):
        return False
    owner = next(kind for kind in type(network).__mro__ if "forward" in vars(kind))
    return methods[0] in vars(owner) and all(
        getattr(type(network), name, None) is getattr(owner, name, False) for name in methods
    )


def has_own_cache(denoiser: Denoiser) -> bool:
    """As with `hidden_at`, a class's `continuation` speaks only for its own forward."""
    network = uncompiled(denoiser)
    return _speaks_for_forward(network, ("continuation",)) and not _has_hooks(denoiser)


def sparse_network(denoiser: Denoiser) -> SparseNetwork | None:
    """None if only the plain call is sure to give what the user's module gives."""
    network: Any = uncompiled(denoiser)
    if not _speaks_for_forward(network, ("hidden_at", "output_layer")) or _has_hooks(denoiser):
        return None
    if denoiser is uncompiled(denoiser):
        return SparseNetwork(network.hidden_at, network.output_layer())
    if "hidden_at" not in inspect.signature(network.forward).parameters:  # forward is all that torch.compile covers
        return None

    def compiled_hidden_at(z: Tensor, t: Tensor, positions: Tensor, **given: Tensor) -> Tensor:
        """The graph is asked for every position, so that its shapes do not change with the number of masks."""
        return denoiser(z, t, hidden_at=torch.arange(z.numel(), device=z.device), **given)[positions]

    return SparseNetwork(compiled_hidden_at, network.output_layer())

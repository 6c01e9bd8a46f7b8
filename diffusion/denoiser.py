"""What a loss expects of a network."""

import inspect
from collections.abc import Callable
from typing import Protocol, TypeAlias, runtime_checkable

from torch import Tensor, nn

# denoiser(z, t), with t of shape (batch,) equal to step / number of steps.
Denoiser: TypeAlias = Callable[..., Tensor]


@runtime_checkable
class SparseDenoiser(Protocol):
    """A masked denoiser that can skip the vocabulary at positions that nobody scores."""

    def hidden_at(self, z: Tensor, t: Tensor, positions: Tensor, **conditions: Tensor) -> Tensor:
        """(n, width): the last hidden state at `positions`, which index the flattened (batch, L)."""

    def output_layer(self) -> nn.Linear:
        """Turns such a state into logits."""


def accepts(function: Callable[..., object], keyword: str) -> bool:
    """Whether a callable, or a module's forward, takes this keyword."""
    signature = inspect.signature(function.forward if isinstance(function, nn.Module) else function)
    return any(p.name == keyword or p.kind is p.VAR_KEYWORD for p in signature.parameters.values())


def without_labels(conditions: dict[str, Tensor]) -> dict[str, Tensor]:
    """A class-conditional denoiser that is given no labels predicts for an unknown class."""
    return {name: value for name, value in conditions.items() if name != "labels"}


def guided(conditional: Tensor, unconditional: Tensor, guidance: float) -> Tensor:
    """Classifier-free guidance (Ho and Salimans, 2022): 0 ignores the class, 1 is the model, more exaggerates it."""
    return unconditional + guidance * (conditional - unconditional)

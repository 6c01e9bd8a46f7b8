"""What both losses have in common."""

from dataclasses import dataclass
from typing import Any, Protocol

from torch import Tensor

from diffusion.denoiser import Denoiser


@dataclass(frozen=True)
class LossTerms:
    """Every field but `objective` has shape (batch,), and each row is an unbiased estimate.

    A per-dimension metric is Σ nats / Σ dims.
    """

    objective: Tensor  # the scalar to train on, per dimension
    prior: Tensor  # nats per example, as are steps and decoder
    steps: Tensor
    decoder: Tensor
    simple: Tensor  # L_simple, per dimension
    dims: Tensor  # how many dimensions the row scores

    @property
    def nelbo(self) -> Tensor:
        """The negative ELBO in nats per example: in expectation, an upper bound on -log p(x)."""
        return self.prior + self.steps + self.decoder


class DiffusionLoss(Protocol):
    """All that training and evaluation know of a family."""

    def from_stored(self, values: Tensor) -> Tensor:
        """A data set's values as the loss's `x`."""

    def __call__(self, denoiser: Denoiser, x: Tensor, **keywords: Any) -> LossTerms: ...

"""What both losses have in common."""

from dataclasses import dataclass
from typing import Any, Protocol

from torch import Tensor

from diffusion.denoiser import Denoiser


@dataclass(frozen=True)
class Drawn:
    """Where each row's one forward pass fell on the risk curve. Every field has shape (batch,)."""

    t: Tensor  # on the host, in float64
    risk: Tensor  # the mean error of a noised dimension
    noised: Tensor  # on the host: how many dimensions that is the mean of


@dataclass(frozen=True)
class StepTable:
    """One entry for each step, in float64. Weights and constants are per dimension."""

    t: Tensor
    noise_name: str  # of the next field
    noise_level: Tensor
    elbo_weight: Tensor  # nats for a unit of risk
    simple_weight: Tensor
    constant: Tensor  # nats, whatever the denoiser does


@dataclass(frozen=True)
class LossTerms:
    """The terms have shape (batch,), and each row is an unbiased estimate.

    A per-dimension metric is Σ nats / Σ dims.
    """

    objective: Tensor  # the scalar to train on, per dimension
    prior: Tensor  # nats per example, as are steps and decoder
    steps: Tensor
    decoder: Tensor
    simple: Tensor  # L_simple, per dimension
    dims: Tensor  # how many dimensions the row scores
    drawn: Drawn  # for risk curves; not public

    @property
    def nelbo(self) -> Tensor:
        """The negative ELBO in nats per example: in expectation, an upper bound on -log p(x)."""
        return self.prior + self.steps + self.decoder


class DiffusionLoss(Protocol):
    """All that training and evaluation know of a family."""

    def from_stored(self, values: Tensor) -> Tensor:
        """A data set's values as the loss's `x`."""

    def step_table(self) -> StepTable:
        """How the two objectives weigh the risk curve."""

    def over_every_step(self, dims: int) -> tuple["DiffusionLoss", int]:
        """A loss, and the number of passes with which it visits every step exactly once."""

    def __call__(self, denoiser: Denoiser, x: Tensor, **keywords: Any) -> LossTerms: ...

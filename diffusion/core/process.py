"""A diffusion family, as training, evaluation, sampling, reports and storage know it."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, Self

import torch
from torch import Tensor, nn

from diffusion.core.batch import Batch
from diffusion.core.denoiser import Denoiser, names
from diffusion.core.draws import Draws
from diffusion.core.tensors import in_float64, to_device
from diffusion.core.terms import LossTerms, StepTable

# Called with the chain's state, and the share of the work that is done.
OnStep = Callable[[Tensor, float], None]


class Process(nn.Module, ABC):
    """It noises data, prices a denoiser's error in nats, and runs the reverse chain.

    A family writes the three abstract methods, and overrides the others where their defaults do not suit it.
    Parameters of a process are trained, averaged and saved with the denoiser's.
    """

    family = "custom"  # its name in reports
    steps: int | None = None  # of the reverse chain; None in continuous time
    levels: int | None = None  # how many values the data must have, if the process knows
    fills_in_exactly = False  # whether `sample` draws from the model's own conditional, given the fixed values
    continues = False  # whether `sample` writes from left to right, and so takes `window` and `stop`

    @abstractmethod
    def forward(self, denoiser: Denoiser, x: Tensor, *, draws: Draws, **keywords: Any) -> LossTerms:
        """Every term for `x`. All randomness comes from `draws`, so that scores repeat and runs resume exactly.

        The keywords are `Batch.conditions`, and `scored` and `padding` if the batch has them.
        """

    @abstractmethod
    def step_table(self) -> StepTable:
        """How the two objectives weigh the risk at each step."""

    @abstractmethod
    def sample(
        self, denoiser: Denoiser, x: Tensor, free: Tensor, draws: Draws, conditions: dict[str, Tensor], on_step: OnStep
    ) -> Tensor:
        """Fill in `x` where the host tensor `free` is set. Further keyword arguments are options of sampling."""

    def from_stored(self, values: Tensor) -> Tensor:
        """A batch of a data set's values, as the `x` of `forward`."""
        return values

    def to_stored(self, x: Tensor) -> Tensor:
        """A state of the reverse chain in the data set's values, as floats that are NaN where there is none yet."""
        return in_float64(x)

    def denoiser_arguments(self) -> dict[str, Any]:
        """What a denoiser's constructor is told, if it names them, besides `shape`, `levels` and `classes`."""
        return {}

    def using(self) -> Self:
        """The same network in another chain. A family's keyword arguments, such as `steps`, say what may change."""
        return self

    def settings(self) -> dict[str, Any]:
        """What a score's summary should say of this process, in plain types."""
        return {}

    def require_suits(self, levels: int | None, is_text: bool) -> None:
        """Raise a UserError if the process cannot model such data."""

    def require_can_use(self, denoiser: Denoiser) -> None:
        """Raise a UserError if the process cannot work with this network."""

    def over_every_step(self, dims: int) -> tuple["Process", int]:
        """A process, and the number of stratified passes with which it visits every step once."""
        return self, self.steps or dims

    def finish_step(self, summed_over_ranks: Callable[[Tensor], Tensor]) -> None:
        """Called after each optimizer step, for a process that keeps statistics of its training batches."""

    def as_built(self) -> Self:
        """With whatever shapes its chain put back to where training began."""
        return self

    def copy(self) -> Self:
        """For `using` to change. It has this one's class and shares its parameters."""
        other = copy.copy(self)
        # A module keeps its members in dictionaries, and setting one on the copy must not reach the original.
        vars(other).update({name: one.copy() for name, one in vars(self).items() if isinstance(one, dict | set)})
        return other

    def on_batch(self, denoiser: Denoiser, batch: Batch, draws: Draws, device: torch.device) -> LossTerms:
        x, keywords = self.from_stored(to_device(batch.x, device)), batch.keywords
        if batch.filling is None or names(self, "filling"):
            return self(denoiser, x, draws=draws, **keywords)
        filling = (keywords.pop("filling") & batch.is_scored).flatten(1).sum(1)
        return self(denoiser, x, draws=draws, **keywords).without_filling(to_device(filling, device))

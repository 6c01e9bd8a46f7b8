"""What only some families can do. A process has an ability by having its methods."""

from collections.abc import Iterator, Sequence
from typing import Any, Protocol, runtime_checkable

import torch
from torch import Tensor

from diffusion.core.batch import Batch
from diffusion.core.denoiser import Denoiser
from diffusion.core.process import Process
from diffusion.core.terms import LossTerms

Columns = dict[str, Tensor]  # by name, nats for each example
Row = dict[str, Any]  # of a table


class Examples(Protocol):
    """A network, and the examples that an ability is to run it on."""

    device: torch.device
    batch_size: int
    seed: int
    ignores_time: bool  # whether the network is known to predict the same at every t

    @property
    def denoiser(self) -> Denoiser: ...

    def batches(self, size: int, label: str | None = None) -> Iterator[tuple[Sequence[int | str], Batch]]:
        """Examples, after the keys of their draws. With a label there is a progress bar."""

    def passes(self, process: Process, count: int, label: str) -> Iterator[list[LossTerms]]:
        """For each batch, the terms of `count` stratified passes."""

    def risk_curve(self, process: Process, passes: int) -> Tensor:
        """The smoothed risk at every step."""


@runtime_checkable
class Fittable(Protocol):
    """A better chain can be found for a network that stays as it is."""

    def require_fittable(self, steps: int | None) -> None: ...

    def fit(self, examples: Examples, steps: int | None, passes: int) -> dict[str, Any]:
        """The chain, in plain types."""

    def with_fit(self, chain: dict[str, Any]) -> Process: ...


@runtime_checkable
class HasLikelihood(Protocol):
    """The distance from the bound to -log p(x) can be measured."""

    def exact_columns(self, examples: Examples) -> Columns: ...

    def importance_weighted_columns(self, examples: Examples, paths: int) -> Columns: ...


@runtime_checkable
class ComparesSchedules(Protocol):
    """One risk curve gives the bound under every schedule, if the network ignores t."""

    def schedule_rows(self, examples: Examples, passes: int) -> list[Row]: ...


@runtime_checkable
class ExportsFiles(Protocol):
    """Another library can run the chain."""

    def export_files(self) -> dict[str, dict[str, Any]]:
        """JSON content by file name."""

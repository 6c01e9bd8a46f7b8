"""Running a process and a network over held-out examples."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor
from tqdm import tqdm

from diffusion.core.batch import Batch
from diffusion.core.denoiser import Denoiser, signature_of
from diffusion.core.draws import Draws
from diffusion.core.errors import UserError
from diffusion.core.process import Process
from diffusion.core.tensors import in_float64
from diffusion.core.terms import LossTerms
from diffusion.data.dataset import Split, batches
from diffusion.data.identity import draw_keys
from diffusion.evaluation.metrics import as_columns
from diffusion.evaluation.profile import StepProfile
from diffusion.support.progress import progress_bar


def mean_columns(passes: list[LossTerms]) -> Tensor:
    """Each example's columns, on the host."""
    return torch.stack([as_columns(terms) for terms in passes]).mean(0).cpu()


@torch.no_grad()
def held_out_passes(
    process: Process, denoiser: Denoiser, batch: Batch, every_draw: list[Draws], device: torch.device
) -> list[LossTerms]:
    return [process.on_batch(denoiser, batch, draws, device) for draws in every_draw]


def ignores_time(process: Process, denoiser: Denoiser, example: Batch, device: torch.device) -> bool:
    """Whether the network predicts the same at different t, for an input that the process made of `example`."""
    agreements: list[bool] = []

    def at_three_times(z: Tensor, t: Tensor, **conditions: Tensor) -> Tensor:
        first, *others = (denoiser(z, torch.full_like(t, time), **conditions) for time in (1.0, 0.37, 0.001))
        agreements.extend(torch.allclose(first, other, rtol=1e-6, atol=1e-6) for other in others)
        return first

    at_three_times.__signature__ = signature_of(denoiser)  # type: ignore[attr-defined]
    halfway = Draws(torch.full((1,), 0.5, dtype=torch.float64), (0,), is_held_out=True)
    held_out_passes(process, at_three_times, Batch(example.x, conditions=example.conditions), [halfway], device)
    return all(agreements)


class Replicates(NamedTuple):
    columns: Tensor  # (examples, columns), averaged over all passes
    errors: Tensor | None  # each example's standard error in nats, if there were two replicates
    maps: Tensor | None  # (examples, values) in nats, if they were asked for
    profile: StepProfile


def _errors(first: list[LossTerms], second: list[LossTerms]) -> Tensor:
    """Strata are independent, and the mean of a stratum's two passes errs as half their difference does."""
    halves = [in_float64(one.nelbo - other.nelbo) / 2 for one, other in zip(first, second, strict=True)]
    return (torch.stack(halves).norm(dim=0) / len(halves)).cpu()


@dataclass
class Scorer:
    """A network, and the examples that it is to be run on. No result depends on the batch size or on their order."""

    denoiser: Denoiser
    split: Split
    indices: Sequence[int]
    device: torch.device
    batch_size: int
    seed: int
    ignores_time: bool = False
    draws_by: str = "content"

    @cached_property
    def keys(self) -> dict[int, int | str]:
        return dict(zip(self.indices, draw_keys(self.split, self.indices, self.draws_by), strict=True))

    def batches(self, size: int, label: str | None = None) -> Iterator[tuple[Sequence[int | str], Batch]]:
        with progress_bar(label, len(self.indices), "example") as bar:
            for indices, batch in batches(self.split, self.indices, size):
                yield [self.keys[index] for index in indices], batch
                bar.update(len(indices))

    def _passes(
        self, process: Process, batch: Batch, every_draw: list[Draws], bar: tqdm, total: Tensor | None = None
    ) -> list[LossTerms]:
        """Each value's nats are added to `total`, and not kept."""
        passes = []
        for draws in every_draw:
            (terms,) = held_out_passes(process, self.denoiser, batch, [draws], self.device)
            if not terms.nelbo.isfinite().all():
                raise UserError("The bound is not finite: the network gives NaN or rules out some of the data.")
            if total is not None:
                if terms.by_value is None:
                    raise UserError(f"maps needs LossTerms.by_value, which {type(process).__name__} does not give.")
                total += terms.by_value.cpu().reshape(total.shape)
            passes.append(replace(terms, by_value=None))
            bar.update(len(draws))
        return passes

    def passes(self, process: Process, count: int, label: str) -> Iterator[list[LossTerms]]:
        with progress_bar(label, len(self.indices) * count, "pass") as bar:
            for keys, batch in self.batches(self.batch_size):
                yield self._passes(process, batch, Draws.for_examples(self.seed, keys, count), bar)

    def replicates(self, process: Process, count: int, passes: int, label: str, with_maps: bool = False) -> Replicates:
        """From one or two independent sets of `passes` stratified passes."""
        profile, columns, errors, maps = StepProfile(process.step_table()), [], [], []
        with progress_bar(label, len(self.indices) * count * passes, "pass") as bar:
            for keys, batch in self.batches(self.batch_size):
                total = torch.zeros(batch.x.shape, dtype=torch.float64) if with_maps else None
                sets = [
                    self._passes(process, batch, Draws.for_examples(self.seed, keys, passes, replicate), bar, total)
                    for replicate in range(count)
                ]
                every_pass = [terms for one in sets for terms in one]
                profile.add(every_pass)
                columns.append(mean_columns(every_pass))
                errors += [_errors(*sets)] if count == 2 else []
                maps += [] if total is None else [(total / len(every_pass)).float()]
        return Replicates(torch.cat(columns), _joined(errors), _joined(maps), profile)

    def risk_curve(self, process: Process, passes: int) -> Tensor:
        count = min(passes, 2)
        return self.replicates(process, count, passes // count, "Risk curve").profile.risk()


def _joined(parts: list[Tensor]) -> Tensor | None:
    return torch.cat(parts) if parts else None

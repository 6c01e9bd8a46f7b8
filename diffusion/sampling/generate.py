"""Running a process's reverse chain, a batch at a time, from and to the data's own values."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor
from tqdm import tqdm

from diffusion.core.denoiser import Denoiser, accepts
from diffusion.core.draws import Draws
from diffusion.core.errors import UserError
from diffusion.core.process import Process
from diffusion.core.tensors import each_to_device, to_device
from diffusion.data.dataset import Data
from diffusion.data.kind import kind_of
from diffusion.sampling.request import UNKNOWN_CLASS, SampleRequest
from diffusion.support.progress import progress_bar

FRAMES, ANIMATED_SAMPLES = 40, 16


@dataclass(frozen=True)
class Generated:
    values: Any  # strings, or an array in the data's own values (token ids are -1 past a row's end)
    labels: list[str] | None
    frames: list[NDArray]  # the first samples on their way, as floats that are NaN at a mask; empty unless asked for


@dataclass
class _Watcher:
    """Moves the progress bar through one batch, and keeps evenly spaced states."""

    bar: tqdm
    size: int
    records: bool
    states: list[Tensor] = field(default_factory=list)
    counted: int = 0

    def __call__(self, state: Tensor, done: float) -> None:
        self.bar.update(int(done * self.size) - self.counted)
        self.counted = int(done * self.size)
        if self.records and done >= len(self.states) / FRAMES:
            self.states.append(state[:ANIMATED_SAMPLES].clone())


@torch.no_grad()
def generate(
    denoiser: Denoiser,
    process: Process,
    form: Data,
    device: torch.device,
    request: SampleRequest,
    batch_size: int,
    quiet: bool = False,
) -> Iterator[Generated]:
    """Sample number i depends on the seed and on i, and not on n or the batch size."""
    request.require_suits(process, form)
    conditions = _conditions(form, request)
    takes_padding = accepts(denoiser, "padding")
    canvas = kind_of(form).canvas(request.seed, takes_padding, process.continues, **request.data_options)
    options = continuation_options(process, form) | request.process_options
    with tqdm(disable=True) if quiet else progress_bar("Sampling", request.n, "sample") as bar:
        for first in range(0, request.n, batch_size):
            indices = range(first, min(first + batch_size, request.n))
            start = canvas.start(indices)
            given: dict[str, Any] = {name: rows[torch.tensor(indices) % len(rows)] for name, rows in conditions.items()}
            has_labels = "labels" in given and request.label is None
            labels = given["labels"].tolist() if has_labels else _labels(form, request, indices)
            given["padding"] = start.padding if takes_padding else None
            given["labels"] = None if labels is None else torch.tensor(labels)
            x = process.from_stored(to_device(start.x.contiguous(), device))
            free, draws = start.is_scored.reshape(x.shape), Draws.for_samples(request.seed, indices)
            watcher = _Watcher(bar, len(indices), request.animation and first == 0)
            result = process.sample(denoiser, x, free, draws, each_to_device(given, device), watcher, **options)
            last, *states = (
                process.to_stored(state).cpu().double().numpy().reshape(-1, *start.x.shape[1:])
                for state in (result, *watcher.states)
            )
            names = None if labels is None else [form.classes[label] for label in labels]
            yield Generated(canvas.decode(last, start), names, [canvas.frame(state, start) for state in states])


def continuation_options(process: Process, form: Data) -> dict[str, Any]:
    """For a process that writes from left to right: how much its network can see, and where a text ends."""
    if not process.continues:
        return {}
    first = int(bool(form.frame) and form.frame[0] == form.end_token)  # a sample may open with that same token
    stop = None if form.end_token is None else lambda drawn: bool((drawn[first:] == form.end_token).any())
    return {"window": math.prod(form.shape), "stop": stop}


def _conditions(form: Data, request: SampleRequest) -> dict[str, Tensor]:
    """Their rows take turns."""
    given = {name: torch.as_tensor(rows) for name, rows in (request.conditions or {}).items()}
    if given.keys() - ({"labels"} if form.classes else set()) != set(form.inputs):
        raise UserError(f"The model's conditions are {list(form.inputs)}; got {list(given)}.")
    if unsuited := [name for name, rows in given.items() if rows.ndim == 0 or len(rows) == 0]:
        raise UserError(f"The condition {unsuited[0]} needs a row for each sample, along its first axis.")
    return {name: rows.float() if rows.is_floating_point() else rows for name, rows in given.items()}


def _labels(form: Data, request: SampleRequest, indices: Sequence[int]) -> list[int] | None:
    """By default the classes take turns."""
    label = None if request.label is None else str(request.label)
    if label in form.classes:
        return [form.classes.index(label)] * len(indices)
    if not form.classes or label == UNKNOWN_CLASS:
        return None
    if label is not None:
        raise UserError(f"label must be {UNKNOWN_CLASS} or one of {', '.join(form.classes):.300}; got {label!r}.")
    return [index % len(form.classes) for index in indices]

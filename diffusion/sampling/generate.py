"""Running a family's sampler, a batch at a time, from and to the data's own values."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from tqdm import tqdm

from diffusion.data.dataset import Data
from diffusion.denoiser import Denoiser, accepts
from diffusion.draws import Draws, derive_seed
from diffusion.errors import UserError
from diffusion.gaussian.loss import GaussianLoss
from diffusion.gaussian.sampler import GaussianSampler
from diffusion.masked.loss import MaskedLoss
from diffusion.masked.sampler import MaskedSampler
from diffusion.sampling.inpainting import known_and_free
from diffusion.sampling.request import UNKNOWN_CLASS, SampleRequest
from diffusion.sampling.text_start import TextStart
from diffusion.support.progress import progress_bar
from diffusion.tensors import to_device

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
            self.states.append(state[:ANIMATED_SAMPLES].cpu())


def generate(
    denoiser: Denoiser,
    loss: MaskedLoss | GaussianLoss,
    form: Data,
    device: torch.device,
    request: SampleRequest,
    batch_size: int,
    quiet: bool = False,
) -> Iterator[Generated]:
    """Sample number i depends on the seed and on i, and not on n or the batch size."""
    request.require_suits(form, isinstance(loss, MaskedLoss))
    sampler = (
        MaskedSampler(
            loss.schedule,
            loss.vocab_size,
            request.temperature,
            request.top_p,
            request.order == "confidence",
            request.guidance,
        )
        if isinstance(loss, MaskedLoss)
        else GaussianSampler(loss, request.sampler == "ddim", request.guidance)
    )
    kind = _Text(form, request, denoiser) if form.is_text else _Arrays(form, request, loss)
    with tqdm(disable=True) if quiet else progress_bar("Sampling", request.n, "sample") as bar:
        for first in range(0, request.n, batch_size):
            indices = range(first, min(first + batch_size, request.n))
            labels = _labels(form, request, indices)
            x, free, conditions = kind.start(indices)
            conditions |= {} if labels is None else {"labels": torch.tensor(labels)}
            watcher = _Watcher(bar, len(indices), request.animation and first == 0)
            on_device = {name: to_device(value, device) for name, value in conditions.items()}
            draws = Draws.for_samples(request.seed, indices)
            result = sampler(denoiser, to_device(x, device), free, draws, on_device, watcher).cpu()
            names = None if labels is None else [form.classes[label] for label in labels]
            yield Generated(kind.finish(result), names, [kind.frame(state) for state in watcher.states])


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


class _Text:
    def __init__(self, form: Data, request: SampleRequest, denoiser: Denoiser) -> None:
        self.form, self.seed, self.template = form, derive_seed(request.seed, "length"), TextStart(form, request)
        self.takes_padding = accepts(denoiser, "padding")

    def start(self, indices: Sequence[int]) -> tuple[Tensor, Tensor, dict[str, Tensor]]:
        x, free, self.padding = self.template.rows(Draws.for_samples(self.seed, indices).uniform())
        if not self.takes_padding:
            return x, free, {}  # it sees the filler, as it did in training
        longest = max(self.template.lengths)
        self.padding = self.padding[:, :longest]
        return x[:, :longest], free[:, :longest], {"padding": self.padding} if self.padding.any() else {}

    def finish(self, tokens: Tensor) -> list[str] | NDArray:
        if self.form.tokenizer is None:
            return tokens.masked_fill(self.padding, -1).numpy()
        return [self.template.text(row[~padding].numpy()) for row, padding in zip(tokens, self.padding, strict=True)]

    def frame(self, state: Tensor) -> NDArray:
        state = state.masked_fill(self.padding[: len(state)], -1)
        return state.double().masked_fill(state == (self.form.levels or 0), torch.nan).numpy()


class _Arrays:
    def __init__(self, form: Data, request: SampleRequest, loss: MaskedLoss | GaussianLoss) -> None:
        self.form, self.loss = form, loss
        self.known, self.free = known_and_free(form, request.known, request.mask)

    def start(self, indices: Sequence[int]) -> tuple[Tensor, Tensor, dict[str, Tensor]]:
        form = self.form
        stored = self.known if form.mean is None or form.scale is None else (self.known - form.mean) / form.scale
        x = self.loss.from_stored(torch.from_numpy(stored).expand(len(indices), *form.shape))
        return x, torch.from_numpy(self.free).view(x.shape[1:]).expand_as(x), {}

    def frame(self, state: Tensor) -> NDArray:
        form, values = self.form, state.double().numpy().reshape(-1, *self.form.shape)
        if isinstance(self.loss, MaskedLoss):
            return np.where(values == form.levels, np.nan, values)
        if form.levels is not None:
            return np.rint((values + 1) / 2 * (form.levels - 1)).clip(0, form.levels - 1)  # the decoder's bins
        return values if form.mean is None or form.scale is None else values * form.scale + form.mean

    def finish(self, result: Tensor) -> NDArray:
        values = np.where(self.free, self.frame(result), self.known)
        return values if self.form.levels is None else values.astype(np.min_scalar_type(self.form.levels - 1))

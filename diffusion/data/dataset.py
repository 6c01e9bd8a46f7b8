"""What every data source returns."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from diffusion.core.batch import Batch
from diffusion.data.account import Account
from diffusion.data.tokens.tokenizer import Tokenizer, tokenizer_from_json

Indices = NDArray[np.int64]
Jitter = NDArray[np.float64] | None


class Split(Protocol):
    def __len__(self) -> int: ...

    def batch(self, indices: Indices, jitter: Jitter = None) -> Batch:
        """In training, `jitter` holds a uniform number for each row: the only randomness augmentation may use."""


@dataclass(frozen=True)
class Mapped:
    """A split whose batches go through a function."""

    split: Split
    change: Callable[[Batch], Batch]

    def __len__(self) -> int:
        return len(self.split)

    def batch(self, indices: Indices, jitter: Jitter = None) -> Batch:
        return self.change(self.split.batch(indices, jitter))


def batches(split: Split, indices: Sequence[int], size: int = 256) -> Iterator[tuple[Sequence[int], Batch]]:
    for start in range(0, len(indices), size):
        yield indices[start : start + size], split.batch(np.array(indices[start : start + size]))


def spread_over(split: Split, most: int | None) -> Sequence[int]:
    """At most so many indices, evenly spaced, since a split is often sorted by class or by source."""
    size = len(split)
    return range(size) if most is None or most >= size else [number * size // most for number in range(most)]


@dataclass(frozen=True)
class Data:
    splits: dict[str, Split]  # "train", "val", and "test" if there is one
    shape: tuple[int, ...]  # of one example
    levels: int | None  # the vocabulary size, or the number of pixel values; None for real values
    fingerprint: str  # changes whenever the content does
    sources: dict[str, str] = field(default_factory=dict)  # each split's content hash, before validation is cut off
    is_text: bool = False
    is_packed: bool = False
    tokenizer: Tokenizer | None = None
    bytes_per_token: dict[str, float] = field(default_factory=dict)  # by split; absent if the tokenizer loses text
    classes: tuple[str, ...] = ()
    mean: NDArray[np.float64] | None = None  # real values are trained on as (x - mean) / scale
    scale: NDArray[np.float64] | None = None
    conditions: tuple[str, ...] = ()  # what a likelihood of this data is given: "class", "prompt", "length", inputs
    lengths: tuple[int, ...] = ()  # where lengths differ, some training examples' numbers of scored tokens
    frame: tuple[int, ...] = ()  # the tokens that begin and end each example, if any do
    inputs: tuple[str, ...] = ()  # the names in `Batch.conditions` other than labels
    bits: int | None = None  # the depth that was taken for deep image files, which other data must be read with too
    end_token: int | None = None  # if one follows each example, so that the likelihood includes its length
    is_chat: bool = False
    columns: tuple[str, ...] = ()  # of a table, the names of an example's values
    texts: dict[str, int] = field(default_factory=dict)  # as `sources`, but the same under every tokenizer
    reading: int = 2  # 1 if the files were read by the first release's rules
    account: Account = field(default_factory=Account)

    @property
    def log_scale(self) -> float:
        """The nats per dimension that turn a density of standardised values into one in the data's own units."""
        return 0.0 if self.scale is None else float(np.log(self.scale).mean())

    @property
    def bound_note(self) -> str | None:
        return bound_note(self.conditions, self.end_token is not None)

    def description(self) -> dict[str, Any]:
        """In plain types, what a checkpoint needs in order to be used without the data."""
        return {
            "shape": list(self.shape),
            "levels": self.levels,
            "fingerprint": self.fingerprint,
            "sources": self.sources,
            "is_text": self.is_text,
            "is_packed": self.is_packed,
            "tokenizer": self.tokenizer.to_json() if self.tokenizer else None,
            "classes": list(self.classes),
            "mean": None if self.mean is None else self.mean.tolist(),
            "scale": None if self.scale is None else self.scale.tolist(),
            "conditions": list(self.conditions),
            "lengths": list(self.lengths),
            "frame": list(self.frame),
            "inputs": list(self.inputs),
            "bits": self.bits,
            "end_token": self.end_token,
            "is_chat": self.is_chat,
            "columns": list(self.columns),
            "reading": self.reading,
        }

    @classmethod
    def from_description(cls, description: dict[str, Any]) -> "Data":
        """With no splits."""
        fields: dict[str, Any] = {key: tuple(one) if isinstance(one, list) else one for key, one in description.items()}
        fields |= {name: np.array(fields[name]) for name in ("mean", "scale") if fields[name] is not None}
        fields["tokenizer"] = fields["tokenizer"] and tokenizer_from_json(fields["tokenizer"])
        if "bits" not in fields and fields["levels"] == 256:
            fields["bits"] = 16  # format 1 took every deep image file for that
        return cls({}, **{"reading": 1, **fields})


def some_conditions(data: Data, split: Split, most: int) -> dict[str, Any] | None:
    """To sample with, from evenly spaced examples. None if the data has no conditions besides classes."""
    return split.batch(np.array(spread_over(split, most))).conditions if data.inputs else None


def some_lengths(split: Split) -> tuple[int, ...]:
    return tuple(len(row) for _, batch in batches(split, spread_over(split, 1000)) for row in batch.scored_values())


def bound_note(conditions: Sequence[str], includes_length: bool) -> str | None:
    """What a reader must know in order to compare the figure with another."""
    given = [f"The bound is conditional on each example's {' and '.join(conditions)}."] if conditions else []
    length = [f"{'It' if given else 'The bound'} includes the length, through an end token."] if includes_length else []
    return " ".join(given + length) or None

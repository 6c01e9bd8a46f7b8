"""What every data source returns."""

from dataclasses import dataclass, field
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from diffusion.data.tokenizer import Tokenizer

Indices = NDArray[np.int64]
Jitter = NDArray[np.float64] | None


@dataclass(frozen=True)
class Batch:
    """Examples on the host, as they are stored: integers below `Data.levels`, or floats."""

    x: Tensor
    scored: Tensor | None = None  # False at a prompt
    padding: Tensor | None = None  # True where there is no token
    labels: Tensor | None = None

    @property
    def position_flags(self) -> dict[str, Tensor]:
        """The loss's keywords for the positions that it must leave alone."""
        flags = {"scored": self.scored, "padding": self.padding}
        return {name: flag for name, flag in flags.items() if flag is not None}


class Split(Protocol):
    def __len__(self) -> int: ...

    def batch(self, indices: Indices, jitter: Jitter = None) -> Batch:
        """In training, `jitter` holds a uniform number for each row: the only randomness augmentation may use."""


@dataclass(frozen=True)
class Data:
    splits: dict[str, Split]  # "train", "val", and "test" if there is one
    shape: tuple[int, ...]  # of one example
    levels: int | None  # the vocabulary size, or the number of pixel values; None for real values
    fingerprint: str  # changes whenever the content does
    is_text: bool = False
    tokenizer: Tokenizer | None = None
    bytes_per_token: dict[str, float] = field(default_factory=dict)  # by split; absent if the tokenizer loses text
    classes: tuple[str, ...] = ()
    mean: NDArray[np.float64] | None = None  # real values are trained on as (x - mean) / scale
    scale: NDArray[np.float64] | None = None

    @property
    def log_scale(self) -> float:
        """The nats per dimension that turn a density of standardised values into one in the data's own units."""
        return 0.0 if self.scale is None else float(np.log(self.scale).mean())

    def description(self) -> dict[str, Any]:
        """In plain types, what a checkpoint needs in order to be used without the data."""
        return {
            "shape": list(self.shape),
            "levels": self.levels,
            "fingerprint": self.fingerprint,
            "is_text": self.is_text,
            "tokenizer": self.tokenizer.to_json() if self.tokenizer else None,
            "classes": list(self.classes),
            "mean": None if self.mean is None else self.mean.tolist(),
            "scale": None if self.scale is None else self.scale.tolist(),
        }

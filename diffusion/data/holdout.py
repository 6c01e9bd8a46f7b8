"""A fixed validation split of separate examples, chosen by their content.

Copies of an example land on the same side, and the order of the files does not matter.
"""

import hashlib
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from diffusion.core.batch import Batch
from diffusion.core.errors import UserError
from diffusion.data.cache import Array
from diffusion.data.dataset import Indices, Jitter, Split

_CHUNK = 2**20


def content_hash(example: NDArray) -> int:
    return int.from_bytes(hashlib.blake2b(example.tobytes(), digest_size=8).digest(), "little", signed=True)


def validation_size(total: int, fraction: float, limit: int) -> int:
    if not 0 < fraction < 1 or limit < 2:
        raise UserError(
            f"data.val_fraction must lie between 0 and 1, and data.val_limit be at least 2; got {fraction} and {limit}."
        )
    return min(total - int(total * (1 - fraction)), limit)


@dataclass(frozen=True)
class _Only:
    split: Split
    rows: Indices

    def __len__(self) -> int:
        return len(self.rows)

    def rows_within(self, indices: Indices) -> Indices:
        return self.rows[indices]

    def batch(self, indices: Indices, jitter: Jitter = None) -> Batch:
        return self.split.batch(self.rows_within(indices), jitter)


@dataclass(frozen=True)
class _AllBut:
    """Stores only the rows that it leaves out, so that memory does not grow with the data."""

    split: Split
    kept_before: Indices  # each row that is left out

    def __len__(self) -> int:
        return len(self.split) - len(self.kept_before)

    def rows_within(self, indices: Indices) -> Indices:
        return indices + np.searchsorted(self.kept_before, indices, side="right")

    def batch(self, indices: Indices, jitter: Jitter = None) -> Batch:
        return self.split.batch(self.rows_within(indices), jitter)


def _chunks(hashes: Array) -> Iterator[tuple[int, NDArray]]:
    return ((start, hashes[start : start + _CHUNK]) for start in range(0, len(hashes), _CHUNK))


def held_out_rows(hashes: Array, fraction: float, limit: int) -> Indices:
    """The rows with the smallest hashes, in order."""
    wanted = max(validation_size(len(hashes), fraction, limit), 2)  # a standard error takes two
    smallest = np.empty(0, np.int64)
    for _, chunk in _chunks(hashes):
        candidates = chunk if len(smallest) < wanted else chunk[chunk < smallest[-1]]
        smallest = np.sort(np.concatenate([smallest, candidates]))[:wanted]
    rows = np.concatenate([start + np.flatnonzero(chunk <= smallest[-1]) for start, chunk in _chunks(hashes)])
    if len(rows) == len(hashes):
        raise UserError(
            f"The data is too small to split: its {len(hashes)} example(s) leave none to train on once two, and their "
            f"copies, are held out. Add data, or give data.val_path."
        )
    return rows


def first_rows(split: Split, count: int) -> Split:
    return _Only(split, np.arange(min(count, len(split))))


def split_at(split: Split, rows: Indices) -> dict[str, Split]:
    return {"train": _AllBut(split, rows - np.arange(len(rows))), "val": _Only(split, rows)}

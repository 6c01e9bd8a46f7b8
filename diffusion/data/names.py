"""What each example is called: its file's name, its line or row, or what its id field says."""

import itertools
import os
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from diffusion.data.cache import Array, Prepared
from diffusion.data.dataset import Indices, Split
from diffusion.data.journal import Journal

Name = tuple[str, int]  # and a line, row or page, or NO_NUMBER
NO_NUMBER = -1
_LONGEST = 1024  # bytes


def write_names(journal: Journal, split: str, names: Sequence[Name]) -> None:
    """SPLIT.names has each run of equal names once, and SPLIT.places where each example's begins, and its number."""
    texts, places = journal.writer(f"{split}.names", np.uint8), []
    for name, run in itertools.groupby(names, lambda one: one[0]):
        places += [(texts.values, number) for _, number in run]
        texts.write(np.frombuffer(name.encode(errors="backslashreplace")[-_LONGEST:] + b"\0", np.uint8))
    journal.writer(f"{split}.places", np.int64).write(places)


def folder_of(paths: Sequence[str]) -> str:
    """What the names of these files can do without."""
    folders = {os.path.dirname(path) for path in paths if os.path.isabs(path)}  # noqa: PTH117, PTH120
    return os.path.commonpath(list(folders)).rstrip(os.sep) + os.sep if folders else ""


@dataclass(frozen=True)
class Names:
    texts: Array
    places: Array
    folder: str

    @classmethod
    def stored(cls, prepared: Prepared, split: str) -> "Names":
        arrays = prepared.array(f"{split}.names", np.uint8), prepared.array(f"{split}.places", np.int64, (2,))
        folders = prepared.meta["folders"]  # a training file may hold other splits too
        return cls(*arrays, folders.get(split, folders["train"]))

    def at(self, indices: Indices) -> list[str]:
        names = []
        for start, number in self.places[indices].tolist():
            text = self.texts[start : start + _LONGEST + 1].tobytes().partition(b"\0")[0].decode(errors="replace")
            names.append(text.removeprefix(self.folder) + ("" if number == NO_NUMBER else f":{number}"))
        return names


def example_ids(split: Split, indices: Sequence[int]) -> list[str]:
    """Examples that came from Python are called by their index there."""
    inner: Any = split
    rows = np.array(indices, np.int64)
    while hasattr(inner, "split"):
        rows, inner = inner.rows_within(rows) if hasattr(inner, "rows_within") else rows, inner.split
    return inner.names.at(rows) if getattr(inner, "names", None) else list(map(str, rows.tolist()))

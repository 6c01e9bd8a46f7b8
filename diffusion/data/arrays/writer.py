"""Writing examples of one shape into the cache: NAME.x, NAME.hashes, NAME.labels and names for each split."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray

from diffusion.core.errors import UserError
from diffusion.data.account import Findings
from diffusion.data.cache import Meta
from diffusion.data.holdout import content_hash
from diffusion.data.journal import Journal, State
from diffusion.data.names import Name, write_names

Task = TypeVar("Task")
_CHUNK = 2**20


class Block(NamedTuple):
    x: NDArray
    hashes: list[int]
    labels: Sequence[Any]  # names or whole numbers, and None where an example has no class
    names: Sequence[Name]

    @classmethod
    def of(cls, x: NDArray, dtype: str, labels: Sequence[Any], names: Sequence[Name]) -> "Block":
        x = np.ascontiguousarray(x, dtype)
        return cls(x, [content_hash(example) for example in x], labels, names)


class ExampleWriter:
    def __init__(self, journal: Journal, dtype: str, advance: Callable[[int], object]) -> None:
        self.journal, self.dtype, self.advance = journal, dtype, advance
        self.states: dict[str, State] = {}

    def write(self, split: str, tasks: Iterable[Task], work: Callable[[Task], Block], in_parallel: bool) -> None:
        """Until every class is known, labels are numbered in the order of their first appearance."""
        places: dict[Any, int] = {}
        examples, hashes = (
            self.journal.writer(f"{split}.x", self.dtype),
            self.journal.writer(f"{split}.hashes", np.int64),
        )
        seen = self.journal.writer(f"{split}.seen", np.int32)
        self.advance(hashes.values)

        def add(state: State, block: Block) -> None:
            places.update((name, place) for place, name in enumerate(state["names"][len(places) :], len(places)))
            ids = [places.setdefault(label, len(places)) for label in block.labels]
            state["names"] += list(places)[len(state["names"]) :] if len(places) > len(state["names"]) else []
            examples.write(block.x)
            hashes.write(block.hashes)
            seen.write(ids)
            write_names(self.journal, split, block.names)
            self.advance(len(block.x))

        self.states[split] = self.journal.run(split, {"names": []}, tasks, work, add, in_parallel)
        if not hashes.values:
            raise UserError(f"The {split} split is empty.")

    def finish(self, findings: Findings) -> Meta:
        """A split has classes only if every one of its examples has."""
        complete = {split: state["names"] for split, state in self.states.items() if None not in state["names"]}
        every = [name for names in complete.values() for name in names]
        classes = np.unique(every) if "train" in complete else np.empty(0)
        parts: Meta = {}
        for split, state in self.states.items():
            parts[split] = {"hash": self.journal.writer(f"{split}.x", self.dtype).hash.hexdigest(), "labels": None}
            if len(classes) and split in complete:
                parts[split]["labels"] = self._write_labels(
                    split, np.searchsorted(classes, np.array(complete[split], classes.dtype))
                )
            elif None in state["names"] and (len(classes) or len(state["names"]) > 1):
                findings.note(f"The {split} data has no classes, since not all its examples have one.")
            self.journal.discard(f"{split}.seen")
        return {"splits": parts, "dtype": self.dtype, "classes": [str(name) for name in classes]}

    def _write_labels(self, split: str, ids: NDArray) -> str:
        seen = np.memmap(self.journal.path_of(f"{split}.seen"), np.int32, mode="r")
        labels = self.journal.writer(f"{split}.labels", np.int32)
        for start in range(0, len(seen), _CHUNK):
            labels.write(ids[seen[start : start + _CHUNK]])
        return labels.hash.hexdigest()

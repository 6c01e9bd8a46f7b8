"""The result of an evaluation: its files, and the paired difference of two."""

import math
import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from diffusion.core.errors import UserError
from diffusion.core.statistics import standard_error
from diffusion.evaluation.metrics import Metrics
from diffusion.support.storage import (
    read_csv,
    read_json,
    replacing,
    require_new_folder,
    require_readable_version,
    write_csv,
    write_json,
)

FORMAT_VERSION = 1
Table = list[dict[str, Any]]


@dataclass(frozen=True)
class Score:
    metrics: Metrics  # under test/
    settings: dict[str, Any]  # what is needed to repeat it
    notes: list[str]  # what a reader of the figure should know
    tables: dict[str, Table] = field(repr=False)  # each is saved as NAME.csv; "examples" has a row for each
    maps: NDArray | None = field(default=None, repr=False)  # (examples, *shape): nats that add up to each one's nelbo

    @property
    def hashes(self) -> list[str]:
        return [row["hash"] for row in self.tables["examples"]]

    def difference(self, other: "Score | str | os.PathLike[str]") -> Metrics:
        """This bound minus another on the same examples, or minus one that was saved to a folder, in bits/dim.

        Paired, so that the error leaves out how much the examples differ from each other.
        """
        other = other if isinstance(other, Score) else read_score(Path(other).expanduser())
        require_same_examples(self.hashes, other.hashes)
        ours, theirs = (" and ".join(score.settings["conditional_on"]) for score in (self, other))
        if ours != theirs:
            raise UserError(
                f"One bound is conditional on {ours or 'nothing'} and the other on {theirs or 'nothing'}, "
                f"so they are not of the same quantity."
            )
        nats, other_nats, dims = _column(self, "nelbo"), _column(other, "nelbo"), _column(self, "dims")
        bits = (nats - other_nats) / math.log(2)
        metrics = {"test/difference_bits_per_dim": (bits.sum() / dims.sum()).item()}
        return metrics | ({"test/difference_bits_per_dim_se": standard_error(bits, dims)} if len(dims) > 1 else {})

    def save(self, folder: str | os.PathLike[str]) -> None:
        """summary.json and the tables, in a folder that is new or empty."""
        folder = Path(folder).expanduser()
        require_new_folder(folder)
        for name, rows in self.tables.items():
            write_csv(folder / f"{name}.csv", rows)
        if self.maps is not None:
            with replacing(folder / "maps.npy") as file:
                np.save(file, self.maps)
        summary = {**self.metrics, **self.settings, "notes": self.notes, "format_version": FORMAT_VERSION}
        write_json(folder / "summary.json", summary)


def _column(score: Score, name: str) -> torch.Tensor:
    return torch.tensor([row[name] for row in score.tables["examples"]], dtype=torch.float64)


def require_same_examples(ours: list[str], theirs: list[str]) -> None:
    if ours != theirs:
        raise UserError(
            f"A paired difference needs the same examples, but these {len(ours):,} are not the other's "
            f"{len(theirs):,}. Use the same data, split, limit, tokenizer and length."
        )


def is_saved_score(folder: Path) -> bool:
    return (folder / "examples.csv").is_file()


def read_score(folder: Path) -> Score:
    summary = read_json(folder / "summary.json", "an evaluation")
    require_readable_version(folder / "summary.json", summary.pop("format_version", None), FORMAT_VERSION)
    try:
        rows = read_csv(folder / "examples.csv")
        examples = [{"hash": row["hash"], "nelbo": float(row["nelbo"]), "dims": float(row["dims"])} for row in rows]
        notes, metrics = summary.pop("notes"), {key: summary.pop(key) for key in list(summary) if "/" in key}
    except (KeyError, ValueError, TypeError) as error:
        raise UserError(f"{folder} has been edited, or is not an evaluation. Run diffusion-eval again.") from error
    return Score(metrics, summary, notes, {"examples": examples})

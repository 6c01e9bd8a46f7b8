"""From the table of examples: the bound of each class, and the best and the worst examples."""

import base64
import io
import math
from typing import Any

import numpy as np
import torch

from diffusion.core.statistics import standard_error
from diffusion.data.dataset import Data, Split
from diffusion.data.kind import kind_of
from diffusion.evaluation.score import Table

SHOWN = 8  # at each end


def class_rows(examples: Table) -> Table:
    groups: dict[str, list[tuple[float, float]]] = {}
    for row in examples:
        if row.get("class"):
            groups.setdefault(row["class"], []).append((float(row["nelbo"]) / math.log(2), float(row["dims"])))
    rows = []
    for name in sorted(groups, key=lambda name: (int(name) if name.isdecimal() else math.inf, name)):
        bits, dims = torch.tensor(groups[name], dtype=torch.float64).T
        mean, error = (bits.sum() / dims.sum()).item(), standard_error(bits, dims) if len(bits) > 1 else math.nan
        rows.append({"class": name, "examples": len(bits), "bits_per_dim": mean, "bits_per_dim_se": error})
    return rows


def ranked(examples: Table) -> list[int]:
    """Places in the table, from the lowest bound a dimension to the highest."""
    places = [place for place, row in enumerate(examples) if row["dims"]]
    return sorted(places, key=lambda place: examples[place]["bits_per_dim"])


def extremes(data: Data, split: Split, examples: Table) -> dict[str, Any]:
    """In JSON's types, so that a report needs no data."""
    kind, order = kind_of(data), [examples[place] for place in ranked(examples)]
    count = min(SHOWN, len(order) // 2)
    ends = {"best": order[:count], "worst": order[::-1][:count]}
    span = split.batch(np.array([row["example"] for row in ends["best"] + ends["worst"]] or [0]))

    def described(row: dict[str, Any]) -> dict[str, Any]:
        facts = {name: row.get(name) for name in ("id", "class", "bits_per_dim")}
        if isinstance(shown := kind.example(split.batch(np.array([row["example"]])), span), str):
            return facts | {"text": shown}
        shown.thumbnail((600, 160))
        shown.save(file := io.BytesIO(), "PNG")
        return facts | {"png": base64.b64encode(file.getvalue()).decode()}

    return {end: list(map(described, rows)) for end, rows in ends.items()}

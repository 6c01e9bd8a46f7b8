"""The difference of two settings, paired by example, and whether it is more than noise."""

import functools
import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from diffusion.report.pooling import Setting

# In bits. Another seed moves a short run's bound by about half as much, and one seed a side cannot show that.
LEAST_WITHOUT_SEEDS = 0.01
_NORMAL = 1000.0  # degrees of freedom


def student_quantile(freedom: float) -> float:
    """The 97.5% point. With t = √ν tan θ, the density of θ goes as cos^(ν - 1)."""
    angles = np.linspace(0, math.pi / 2, 20_001)
    mass = np.cumsum(np.cos((angles[1:] + angles[:-1]) / 2) ** (freedom - 1))
    return math.sqrt(freedom) * math.tan(np.interp(0.95, mass / mass[-1], angles[1:]))


@dataclass(frozen=True)
class Difference:
    value: float
    evaluation_error: float
    seed_error: float  # NaN with one seed on each side
    margin: float  # of a 95% interval, from both
    is_paired: bool

    @property
    def error(self) -> float:
        return math.hypot(self.evaluation_error, 0 if math.isnan(self.seed_error) else self.seed_error)

    @property
    def is_clear(self) -> bool:
        return abs(self.value) > max(self.margin, LEAST_WITHOUT_SEEDS if math.isnan(self.seed_error) else 0)

    @property
    def verdict(self) -> str:
        word = "no clear difference" if not self.is_clear else "worse" if self.value > 0 else "better"
        return word + ("" if self.is_paired else " (unpaired)")


def _shares(setting: Setting, metric: str, key: str) -> tuple[list[str], NDArray] | None:
    """What each example adds to the error of the seeds' mean (the delta method), in the order of their keys."""
    names, residuals = [], []
    for record in setting.finished:
        if len(record.examples) < 2 or key not in record.examples[0]:
            return None
        rows = sorted(record.examples, key=lambda row: row[key])
        dims = np.array([row["dims"] for row in rows])
        sums = np.array([row["l_simple"] * row["dims"] if metric == "l_simple" else row["nelbo"] for row in rows])
        sums, last = np.nan_to_num(sums), record.latest("val")
        in_nats = 1.0 if metric == "l_simple" else math.log(2)
        per_dim = last["val/bits_per_byte"] / last["val/bits_per_dim"] if metric == "bits_per_byte" else 1.0
        names.append([row[key] for row in rows])
        residuals.append((sums - dims * sums.sum() / dims.sum()) / dims.sum() / in_nats * per_dim)
    return (names[0], np.mean(residuals, axis=0)) if names and all(one == names[0] for one in names) else None


def _seed_error(ours: Setting, theirs: Setting, metric: str) -> tuple[float, float]:
    """And its degrees of freedom (Welch). A side with one seed is taken to vary as the other does."""
    counts = np.array([len(ours.finished), len(theirs.finished)])
    variances = np.array([ours.spread(metric), theirs.spread(metric)]) ** 2
    if counts.min() < 2:
        return math.sqrt(variances[counts.argmax()] * (1 / counts).sum()), counts.max() - 1
    parts = variances / counts
    return math.sqrt(parts.sum()), parts.sum() ** 2 / ((parts**2 / (counts - 1)).sum() or math.nan)


class Differences:
    """Between finished settings. Examples pair by their content, and across tokenizers by the line that they are."""

    def __init__(self) -> None:
        self.shares = functools.cache(_shares)

    def between(self, ours: Setting, theirs: Setting, metric: str) -> Difference:
        paired = self._paired_error(ours, theirs, metric)
        of_evaluation = math.hypot(ours.error(metric), theirs.error(metric)) if paired is None else paired
        of_seeds, freedom = _seed_error(ours, theirs, metric)
        total = math.hypot(of_evaluation, of_seeds) if of_seeds > 0 else of_evaluation
        freedom = min(freedom * (total / of_seeds) ** 4, _NORMAL) if of_seeds > 0 else _NORMAL
        value = ours.mean(metric) - theirs.mean(metric)
        return Difference(value, of_evaluation, of_seeds, student_quantile(freedom) * total, paired is not None)

    def _paired_error(self, ours: Setting, theirs: Setting, metric: str) -> float | None:
        for key in ("hash", "id"):
            first, second = self.shares(ours, metric, key), self.shares(theirs, metric, key)
            if first and second and first[0] == second[0]:
                gaps = first[1] - second[1]
                return float(gaps.std(ddof=1)) * math.sqrt(len(gaps))
        return None

"""Runs that differ only in their seeds, as one row of a table."""

import math
import statistics
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from diffusion.data.cache import digest
from diffusion.report.records import Record
from diffusion.runs.continuation import FREE_KEYS

# A run may change these as it goes on, but they do decide its result.
_DECISIVE = ("trainer.max_", "trainer.patience", "trainer.precision", "callbacks", "data.")


def flattened(node: Any, key: str = "") -> Iterator[tuple[str, str]]:
    if isinstance(node, dict) and key.count(".") < 1:
        for name, value in node.items():
            if name == "_target_":
                yield key, str(value).rpartition(".")[2].removesuffix("_schedule")
            else:
                yield from flattened(value, f"{key}.{name}".lstrip("."))
    elif isinstance(node, dict) and "_target_" in node and key.startswith("loss."):
        options = "".join(f" {name}={value}" for name, value in node.items() if name != "_target_")
        yield key, f"{str(node['_target_']).rpartition('.')[2].removesuffix('_weighting')}{options}"[:60]
    elif key not in ("run_dir", "seed") and not key.startswith(("logger", "choices")):
        text = " ".join(str(node).split())
        yield key, text if len(text) <= 40 else f"{text[:12]}…{text[-20:]} #{digest(text)[:4]}"


def _identity(record: Record) -> dict[str, str]:
    """With whole class names, since two of a user's modules may have classes of one name."""
    targets = {f"{name}._target_": str(one.get("_target_")) for name, one in record.config.items() if type(one) is dict}
    values = {
        key: value for key, value in flattened(record.config) if key not in FREE_KEYS or key.startswith(_DECISIVE)
    }
    return values | targets | {"logger._target_": ""} if values else {"run": record.name}


@dataclass(eq=False)
class Setting:
    identity: dict[str, str]
    records: list[Record] = field(default_factory=list)

    def takes(self, record: Record, identity: dict[str, str]) -> bool:
        """A second run with one seed is a copy or a repeat, and would make the seeds look more alike than they are."""
        facts = self.records[0].facts
        is_alike = all(
            record.facts.get(name, facts.get(name)) == facts.get(name) for name in ("held_out", "parameters")
        )
        is_new = all(other.config.get("seed") != record.config.get("seed") for other in self.records)
        return identity == self.identity and is_alike and is_new

    @property
    def finished(self) -> list[Record]:
        return [record for record in self.records if record.is_finished]

    @property
    def shown(self) -> list[Record]:
        """Whose figures stand for it. A run that is still going does only while none has finished."""
        return self.finished or [record for record in self.records if record.latest("val") and not record.failure]

    @property
    def name(self) -> str:
        return ",".join(record.name for record in self.records)

    @property
    def status(self) -> str:
        if len(self.records) == 1:
            return self.records[0].status
        kinds = Counter(
            "failed" if record.failure else "finished" if record.is_finished else "unfinished"
            for record in self.records
        )
        return next(iter(kinds)) if len(kinds) == 1 else ", ".join(f"{n} {kind}" for kind, n in kinds.items())

    def value_of(self, key: str) -> str:
        default = "none" if key == "loss.weighting" else ""
        return "/".join(dict.fromkeys(dict(flattened(record.config)).get(key, default) for record in self.records))

    def by_seed(self, metric: str) -> list[float]:
        return [record.latest("val").get(f"val/{metric}", math.nan) for record in self.shown]

    def mean(self, metric: str) -> float:
        return statistics.fmean(self.by_seed(metric) or [math.nan])

    def spread(self, metric: str) -> float:
        """The standard deviation over the seeds."""
        values = self.by_seed(metric)
        return statistics.stdev(values) if len(values) > 1 and all(map(math.isfinite, values)) else math.nan

    def error(self, metric: str) -> float:
        """Of the evaluation. All seeds share its examples and its noise, so more seeds do not lower it."""
        if metric == "bits_per_byte":
            return self.mean("bits_per_dim_se") * self.mean(metric) / (self.mean("bits_per_dim") or math.nan)
        return self.mean(f"{metric}_se")

    @property
    def parameters(self) -> int | None:
        count = self.records[0].facts.get("parameters")
        return count if isinstance(count, int) else None

    @property
    def seconds(self) -> float | None:
        """Of one run's training steps. Format 1 counted its validations too."""
        times = [record.facts.get("training_seconds", record.facts.get("seconds")) for record in self.shown]
        known = [seconds for seconds in times if isinstance(seconds, int | float)]
        return statistics.fmean(known) if known else None


def pooled(records: list[Record]) -> list[Setting]:
    settings: list[Setting] = []
    for record in sorted(records, key=lambda record: (not record.is_finished, bool(record.failure))):
        identity = _identity(record)
        home = next((setting for setting in settings if setting.takes(record, identity)), None)
        if home is None:
            settings.append(home := Setting(identity))
        home.records.append(record)
    return settings

"""Several runs side by side: what differs, which figures may be ranked, and against which row."""

import math
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from diffusion.core.errors import UserError
from diffusion.report.differences import Difference, Differences
from diffusion.report.pooling import Setting, flattened, pooled
from diffusion.report.records import Record
from diffusion.runs.folder import RunFolder

_OF_THE_TOKENS = ("tokenizer", "vocab_size", "length", "path", "val_path", "test_path")


@dataclass
class Group:
    """Settings whose bounds are of the same quantity: the best first, and those that have not finished last."""

    title: str
    settings: list[Setting]
    metric: str  # bits_per_dim, or bits_per_byte if their tokenizers differ
    reference: Setting | None

    @property
    def unit(self) -> str:
        return self.metric.replace("_per_", "/")

    @property
    def finished(self) -> list[Setting]:
        return [setting for setting in self.settings if setting.finished]

    @cached_property
    def differences(self) -> Differences:
        return Differences()

    def difference(self, setting: Setting) -> Difference | None:
        if self.reference is None or setting is self.reference or not setting.finished:
            return None
        return self.differences.between(setting, self.reference, self.metric)


def _quantities(records: list[Record]) -> dict[str, tuple[str, str]]:
    """For each fingerprint of validation data, what it is cut from: one text, if that is known."""
    texts = {}
    for record in records:
        if "text" in record.facts and "val/bits_per_byte" in record.latest("val"):
            cut = {key: value for key, value in record.config["data"].items() if key not in _OF_THE_TOKENS}
            texts[str(record.facts.get("held_out"))] = str(record.facts["text"]), str(sorted(cut.items()))
    return texts


def _group(number: int, settings: list[Setting], chosen: Record | None) -> Group:
    facts = settings[0].records[0].facts
    is_one_tokenizer = len({str(setting.records[0].facts.get("held_out")) for setting in settings}) == 1
    metric = "bits_per_dim" if is_one_tokenizer else "bits_per_byte"
    settings = sorted(settings, key=lambda setting: setting.mean(metric) if setting.finished else math.inf)
    finished = [setting for setting in settings if setting.finished]
    named = [setting for setting in finished if any(record is chosen for record in setting.records)]

    values = f"{facts['levels']:,} values" if facts.get("levels") else "a density"
    title = f"validation data {str(facts.get('held_out', ''))[:8]}, {values}"
    title = title if is_one_tokenizer else "one text under several tokenizers, in bits/byte"
    title += f", conditional on {' and '.join(facts['conditions'])}" if facts.get("conditions") else ""
    title += ", including the length" if facts.get("includes_length") else ""
    return Group(f"Group {number}: {title}", settings, metric, (named or finished)[0] if len(finished) > 1 else None)


def _chosen(records: list[Record], against: str) -> Record:
    found = [record for record in records if record.name == against]
    found += [record for record in records if record.folder.path == RunFolder(Path(against)).path]
    if not (found and found[0].is_finished):
        names = ", ".join(record.name for record in records if record.is_finished)
        raise UserError(f"against={against} is not one of the finished runs: {names:.300}.")
    return found[0]


class Comparison:
    def __init__(self, records: list[Record], against: str | None = None) -> None:
        """Differences are from the setting of the run `against`, and otherwise from each group's best."""
        self.records, settings = records, pooled(records)
        flat = [dict(flattened(record.config)) for record in records]
        for values in flat:
            values.setdefault("loss.weighting", "none")
        # A key that only some runs have follows from a choice that is shown anyway, such as the model's.
        keys = dict.fromkeys(key for values in flat for key in values)
        self.keys = [key for key in keys if len({values[key] for values in flat if key in values}) > 1]

        by_kind: dict[Any, list[Setting]] = {}
        texts, chosen = _quantities(records), None if against is None else _chosen(records, against)
        for setting in sorted(settings, key=lambda setting: records.index(setting.records[0])):
            if setting.shown:
                facts = setting.records[0].facts
                data = str(facts.get("held_out", setting.name))
                given = tuple(facts.get("conditions", ())), bool(facts.get("includes_length"))
                by_kind.setdefault((texts.get(data, data), given), []).append(setting)
        self.groups = [_group(number, group, chosen) for number, group in enumerate(by_kind.values(), 1)]
        unscored = [setting for setting in settings if not setting.shown]
        self.sections = self.groups + ([Group("No bound", unscored, "bits_per_dim", None)] if unscored else [])

    def label(self, setting: Setting) -> str:
        values = ((key.rpartition(".")[2], setting.value_of(key)) for key in self.keys)
        described = ", ".join(f"{key}={value}" for key, value in values if value)
        name = setting.name if len(setting.name) <= 24 else f"{setting.records[0].name},…"
        return f"{name}: {described}" if described else name

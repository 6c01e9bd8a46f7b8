"""What a report knows of a run, whether it has finished, is still going or has failed."""

import math
import os
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from diffusion.core.errors import UserError
from diffusion.evaluation.metrics import Metrics
from diffusion.evaluation.score import Table
from diffusion.runs.config import Config
from diffusion.runs.folder import RunFolder
from diffusion.support.storage import read_csv, read_json

_OF_A_QUALITY = ("bits_per_dim", "fid", "quality_samples", "quality_examples")


@dataclass(frozen=True, eq=False)
class Record:
    folder: RunFolder
    name: str
    config: Config = field(default_factory=dict)
    rows: list[Metrics] = field(default_factory=list)
    facts: dict[str, Any] = field(default_factory=dict)
    failure: str | None = None

    @property
    def is_finished(self) -> bool:
        return self.status == "finished" and bool(self.latest("val"))

    @cached_property
    def status(self) -> str:
        if self.failure:
            return "failed"
        step, limit = self.rows[-1]["step"] if self.rows else 0, self.config["trainer"].get("max_steps")
        return "finished" if self.folder.summary.exists() else f"at step {step:.0f}" + (f" of {limit}" if limit else "")

    def latest(self, split: str) -> Metrics:
        """The last row that has this split."""
        return next((row for row in reversed(self.rows) if f"{split}/bits_per_dim" in row), {})

    def series(self, *names: str) -> list[list[float]]:
        """The steps, and each metric, of the rows that have them all."""
        rows = [row for row in self.rows if all(name in row for name in names)]
        return [[row[name] for row in rows] for name in ("step", *names)]

    @cached_property
    def examples(self) -> Table:
        """Of the last validation. None are known before the run has finished, nor in a run of format 1."""
        with suppress(UserError, KeyError, ValueError, TypeError):
            rows = read_csv(self.folder.examples) if self.is_finished else []
            return [row | {name: float(row[name]) for name in ("nelbo", "l_simple", "dims")} for row in rows]
        return []

    @cached_property
    def qualities(self) -> list[tuple[str, float, float]]:
        """How it was measured, the bound and the FID: in the last validation, and in the folder's evaluations."""
        trainer = self.config.get("trainer", {})
        in_training = {"quality_network": trainer.get("quality_network")}
        found = [("val", self.latest("val") | in_training)]
        for file in sorted(self.folder.path.glob("eval-*/summary.json")):
            with suppress(UserError):
                found.append(("test", read_json(file, "an evaluation")))
        return [
            (_method(split, figures), figures[f"{split}/bits_per_dim"], figures[f"{split}/fid"])
            for split, figures in found
            if all(isinstance(figures.get(f"{split}/{name}"), int | float) for name in _OF_A_QUALITY)
        ]


def _method(split: str, figures: dict[str, Any]) -> str:
    samples, examples = (figures[f"{split}/quality_{name}"] for name in ("samples", "examples"))
    shortcuts = "".join(f", {name} set" for name in figures.get("quality_shortcuts", ()))
    return (
        f"{figures.get('quality_network')}, {samples:,.0f} samples against {examples:,.0f} of the "
        f"{figures.get('split', split)} split{shortcuts}"
    )


def read_numbers(path: Path) -> list[Metrics]:
    """Without the cells that are empty or not finite."""
    try:
        rows = [{name: float(cell) for name, cell in row.items() if name and cell} for row in read_csv(path)]
        if not all("step" in row for row in rows):
            raise ValueError("it has no step column")
    except ValueError as error:
        raise UserError(f"{path} has been edited, and cannot be read ({error}). Restore it.") from error
    return [{name: value for name, value in row.items() if math.isfinite(value)} for row in rows]


def read_record(folder: RunFolder) -> Record:
    failure = read_json(folder.failure, "a job's failure") if folder.failure.exists() else {}
    if failure and not folder.config.exists():
        return Record(folder, folder.path.name, failure.get("config", {}), failure=failure.get("message", "?"))
    config, rows = folder.read_config(), read_numbers(folder.metrics)
    facts = read_json(folder.facts, "a run's facts") if folder.facts.exists() else {}
    return Record(folder, folder.path.name, config, rows, facts, failure.get("message"))


def job_folders(sweep: RunFolder) -> list[RunFolder]:
    """Those directly below it, in the order of their numbers."""
    paths = sorted(sweep.path.glob("[!.]*/"), key=lambda path: (path.name.isdecimal() and int(path.name), path.name))
    jobs = [RunFolder(path) for path in paths]
    return [
        job
        for job in jobs
        if job.config.exists() or job.failure.exists() or (sweep.is_sweep() and job.path.name.isdecimal())
    ]


def _record_or_failure(folder: RunFolder) -> Record:
    if not (folder.holds_a_run() or folder.failure.exists()):
        return Record(folder, folder.path.name, failure="It has not started, or ended before it could write.")
    try:
        return read_record(folder)
    except UserError as error:
        return Record(folder, folder.path.name, failure=str(error))


def find_records(folders: list[RunFolder]) -> list[Record]:
    """Of runs and of sweeps' jobs, named by the parts of their paths that differ."""
    records: dict[Path, Record] = {}
    for folder in folders:
        if folder.holds_a_run() or folder.failure.exists():
            records[folder.path] = read_record(folder)
        elif jobs := job_folders(folder):
            records |= {job.path: _record_or_failure(job) for job in jobs}
        else:
            raise UserError(f"{folder.path} is neither a run folder nor a sweep.")
    shared = os.path.commonpath([path.parent for path in records])
    return [replace(record, name=str(path.relative_to(shared))) for path, record in records.items()]

"""The two HTML pages. Everything is inside the file, and every value is escaped."""

import base64
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from urllib.parse import quote

import jinja2
import yaml

from diffusion.core.errors import UserError
from diffusion.data.dataset import bound_note
from diffusion.evaluation.breakdown import class_rows
from diffusion.report import figures, sweep_figures, tables
from diffusion.report.comparison import Comparison, Group
from diffusion.report.plot import Plot
from diffusion.report.records import Record, read_numbers, read_record
from diffusion.report.remarks import remarks
from diffusion.report.text import duration, metric_table, quality_line
from diffusion.runs.folder import RunFolder
from diffusion.runs.links import leads_out
from diffusion.support.storage import read_json, write_text

_MOST_TEXT = 20_000
_MOST_SAMPLED, _MOST_TEXT_OF_A_SETTING = 12, 600


def _render(template: str, file: Path, **values: Any) -> Path:
    loader = jinja2.FileSystemLoader(Path(__file__).with_name("templates"))
    environment = jinja2.Environment(loader=loader, autoescape=True, undefined=jinja2.StrictUndefined)
    write_text(file, environment.get_template(template).render(**values))
    return file


def _inline(png: bytes) -> str:
    return "data:image/png;base64," + base64.b64encode(png).decode()


@dataclass(frozen=True)
class _Pictures:
    """With a format, each plot also goes into the folder `plots` beside the page, with its numbers."""

    page: Path
    format: str | None

    def __call__(self, name: str, plot: Plot) -> str:
        if self.format is not None:
            if leads_out(folder := self.page.with_name("plots"), self.page.parent):
                raise UserError(f"{folder} is a link to another folder. Remove it, or choose another out=.")
            plot.save(folder / f"{name}.{self.format}")
            plot.save_numbers(folder / f"{name}.csv")
        return _inline(plot.as_bytes("png"))


def _extremes(record: Record) -> dict[str, list[dict[str, Any]]]:
    """Nothing if the file is missing or not as it was written."""
    try:
        stored = read_json(record.folder.extremes, "the best and worst examples") if record.is_finished else {}
        return {
            end: [
                {"id": one["id"], "class": one["class"], "bits": float(one["bits_per_dim"]), "text": one.get("text")}
                | {"picture": _inline(base64.b64decode(one["png"])) if "png" in one else None}
                for one in examples
            ]
            for end, examples in stored.items()
        }
    except (KeyError, TypeError, ValueError):
        return {}


def _latest_samples(folder: RunFolder) -> dict[str, Any] | None:
    files = [file for file in folder.samples.glob("step-*") if file.stem[5:].isdecimal()]
    files = [file for file in files if file.is_file() and not (file.is_symlink() or folder.samples.is_symlink())]
    if (file := max(files, default=None)) is None:
        return None
    if file.suffix == ".png":
        return {"step": int(file.stem[5:]), "picture": _inline(file.read_bytes())}
    return {"step": int(file.stem[5:]), "text": file.read_text(encoding="utf-8", errors="replace")[:_MOST_TEXT]}


def write_run_report(folder: RunFolder, file: Path | None = None, plots: str | None = None) -> Path:
    record, risk = read_record(folder), read_numbers(folder.risk_curve)
    picture = _Pictures(file or folder.report, plots)
    latest: dict[str, float] = {}
    for split in ("train", "val", "test"):
        latest |= {name: value for name, value in record.latest(split).items() if name.startswith(split)}
    conditions = tuple(record.facts.get("conditions", ()))
    has_decoder, loss = bool(latest.get("val/decoder")), record.config.get("loss", {})
    return _render(
        "run.html",
        file or folder.report,
        title=f"{folder.path.parent.name}/{folder.path.name}",
        record=record,
        objective="a weighted L_simple" if loss.get("weighting") or loss.get("is_weighted") else loss.get("objective"),
        time=duration(record.facts.get("seconds")),
        table=metric_table(latest),
        conditional=bound_note(conditions, bool(record.facts.get("includes_length"))),
        curves=picture("curves", figures.training_curves(record)) if record.rows else None,
        terms=picture("terms", figures.term_curves(record)) if record.latest("val") else None,
        risk=picture("risk", figures.risk_curves(risk, has_decoder)) if risk else None,
        has_decoder=has_decoder,
        weighs_alike=bool(risk) and figures.weighs_alike(risk, has_decoder),
        samples=_latest_samples(folder),
        quality=quality_line(latest, "val", record.config["trainer"]["quality_network"])
        if "val/fid" in latest
        else None,
        classes=class_rows(record.examples),
        extremes=_extremes(record),
        config=yaml.safe_dump(record.config, sort_keys=False, allow_unicode=True, default_flow_style=False),
    )


def _group_plots(comparison: Comparison, group: Group) -> dict[str, Plot]:
    plots = {"differences": sweep_figures.differences(comparison, group)} if group.reference else {}
    plots["curves"] = sweep_figures.overlaid_curves(comparison, group)
    for number, method in enumerate(sweep_figures.quality_methods(group), 1):
        plots[f"quality-{number}"] = sweep_figures.quality_against_bound(comparison, group, method)
    return plots


def write_comparison_report(comparison: Comparison, file: Path, plots: str | None = None) -> Path:
    def link(folder: RunFolder) -> str | None:
        return quote(Path(os.path.relpath(folder.report, file.parent)).as_posix()) if folder.report.exists() else None

    sections, picture = [], _Pictures(file, plots)
    for number, group in enumerate(comparison.sections, 1):
        drawn = _group_plots(comparison, group) if group.settings[0].shown else {}
        samples = [
            found | {"label": comparison.label(setting)}
            for setting in group.settings[:_MOST_SAMPLED]
            if setting.shown and (found := _latest_samples(setting.shown[0].folder))
        ]
        sections.append(
            {
                "title": group.title,
                "rows": [(setting, tables.cells(comparison, group, setting)) for setting in group.settings],
                "pictures": {name: picture(f"group-{number}-{name}", plot) for name, plot in drawn.items()},
                "samples": samples,
            }
        )
    return _render(
        "comparison.html",
        file,
        title=f"{len(comparison.records)} runs",
        header=tables.header(comparison),
        notes=remarks(comparison),
        sections=sections,
        link=link,
        most_text=_MOST_TEXT_OF_A_SETTING,
    )

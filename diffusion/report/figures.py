"""The plots of one run."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes

from diffusion.report.plot import Plot
from diffusion.report.records import Record

BOUND_COLOUR, SIMPLE_COLOUR = "#1f5fa8", "#d1691b"
TITLES = {"bits_per_dim": "-ELBO (bits/dim)", "bits_per_byte": "-ELBO (bits/byte)", "l_simple": "L_simple"}
_NOISE_NAMES = {"mask_rate": "share of tokens masked", "log_snr": "log-SNR (noise grows to the right)"}
_CURVE_COLUMNS = ("step", "t", "risk", "elbo_weight", "l_simple_weight", "passes")


def label_steps(axes: Axes, title: str) -> None:
    axes.set(title=title, xlabel="step")
    axes.locator_params(axis="x", integer=True, nbins=6)


def training_curves(record: Record) -> Plot:
    plot = Plot(2)
    draw_training_curves(plot, plot.panels, record)
    return plot


def draw_training_curves(plot: Plot, panels: Sequence[Axes], record: Record) -> None:
    for axes, metric, colour in zip(panels, ("bits_per_dim", "l_simple"), (BOUND_COLOUR, SIMPLE_COLOUR), strict=True):
        steps, values = record.series(f"train/{metric}")
        plot.line(axes, "training", steps, values, color="0.6", linewidth=1, marker=None, label="training batches")
        at, held_out = record.series(f"val/{metric}")
        plot.line(axes, "validation", at, held_out, color=colour, label="validation (EMA)")
        at, middle, error = record.series(f"val/{metric}", f"val/{metric}_se")
        plot.band(axes, "validation", at, middle, error, colour)
        axes.collections[-1].set_label("± 1.96 standard errors")
        # The first steps would flatten all that follows.
        later = values[len(values) // 10 :] + held_out
        if len(values) >= 10 and (spread := np.ptp(later)) > 0:
            band = 2 * record.latest("val").get(f"val/{metric}_se", 0)
            axes.set_ylim(min(later) - band - 0.08 * spread, max(later) + band + 0.08 * spread)
        label_steps(axes, TITLES[metric])
        axes.legend(frameon=False, loc="upper right")


def term_curves(record: Record) -> Plot:
    plot = Plot(3, height=2.4)
    for axes, term in zip(plot.panels, ("prior", "steps", "decoder"), strict=True):
        steps, values = record.series(f"val/{term}")
        plot.line(axes, "validation", steps, values, color=BOUND_COLOUR)
        if not any(values):
            axes.text(0.5, 0.7, "exactly 0", ha="center", color="0.4", transform=axes.transAxes)
        axes.ticklabel_format(axis="y", useOffset=False)
        label_steps(axes, f"{term} (nats/dim)")
    return plot


def _step_columns(rows: list[dict[str, float]], has_decoder: bool, *names: str) -> list[np.ndarray]:
    """Without step 1 if that is the decoder, which need not be a weighted risk."""
    rows = rows[1:] if has_decoder and len(rows) > 1 else rows
    return [np.array([row.get(name, np.nan) for row in rows]) for name in names]


def weighs_alike(rows: list[dict[str, float]], has_decoder: bool) -> bool:
    elbo, simple = _step_columns(rows, has_decoder, "elbo_weight", "l_simple_weight")
    return bool(np.allclose(elbo / elbo.sum(), simple / simple.sum(), rtol=0.05, atol=0))


def risk_curves(rows: list[dict[str, float]], has_decoder: bool) -> Plot:
    """The risk, each objective's weights, and their product: the share of the objective that comes from each step."""
    plot = Plot(3)
    of_risk, of_weight, of_share = plot.panels
    name = next((key for key in rows[0] if key not in _CURVE_COLUMNS), "t")  # the process names its noise level
    level, risk, elbo, simple = _step_columns(rows, has_decoder, name, "risk", "elbo_weight", "l_simple_weight")
    plot.line(of_risk, "risk", level, risk, color="0.2")
    for weight, label, colour in ((elbo, "ELBO", BOUND_COLOUR), (simple, "L_simple", SIMPLE_COLOUR)):
        style: dict[str, Any] = {"color": colour, "label": label}
        style["linestyle"] = "-" if label == "ELBO" else "--"  # under some schedules the two coincide
        plot.line(of_weight, label, level, weight / weight.sum(), **style)
        plot.line(of_share, label, level, 100 * np.cumsum(weight * risk) / (weight * risk).sum(), **style)
    of_risk.set_title("risk (error of one dimension)")
    of_weight.set_title("weight of a step (sums to 1)")
    of_share.set_title("weight × risk, cumulative %")
    for axes in (of_risk, of_weight, of_share):
        axes.set_xlabel(_NOISE_NAMES.get(name, name.replace("_", " ")), parse_math=False)
        if level[-1] < level[0]:
            axes.invert_xaxis()
    for axes, values in ((of_risk, risk), (of_weight, elbo)):
        if np.nanmax(values) > 50 * np.nanmin(values) > 0:
            axes.set_yscale("log")
    if of_weight.get_yscale() == "linear":
        of_weight.set_ylim(0, 1.1 * of_weight.get_ylim()[1])
    of_weight.legend(frameon=False)
    return plot

"""The plots of a group of settings. A setting's seeds share its colour, which is the same in every plot."""

import numpy as np
from matplotlib.lines import Line2D
from matplotlib.patches import Patch

from diffusion.report.comparison import Comparison, Group
from diffusion.report.figures import TITLES, label_steps
from diffusion.report.plot import Plot, plain
from diffusion.report.pooling import Setting

_COLOURS = ("C0", "C1", "C2", "C3", "C4", "C5", "C6", "C8", "C9")  # C7 is grey
_GREY = "0.7"
_MOST_BANDS = 4  # runs. More would hide the curves.


def _colour(group: Group, setting: Setting) -> str:
    place = group.settings.index(setting)
    return _COLOURS[place] if place < len(_COLOURS) else _GREY


def _add_legend(plot: Plot, comparison: Comparison, group: Group, *further: Patch) -> None:
    coloured, others = group.settings[: len(_COLOURS)], len(group.settings) - len(_COLOURS)
    handles = [Line2D([], [], color=_colour(group, one), label=plain(comparison.label(one))) for one in coloured]
    handles += [Line2D([], [], color=_GREY, label=f" the other {others} setting(s)")] if others > 0 else []
    plot.figure.legend(handles=[*handles, *further], loc="outside lower center", ncols=2, frameon=False, fontsize=8)


def _legend_height(group: Group) -> float:
    return 0.1 * min(len(group.settings), len(_COLOURS))


def overlaid_curves(comparison: Comparison, group: Group) -> Plot:
    plot, has_bands = (
        Plot(2, 3.5 + _legend_height(group)),
        sum(len(one.records) for one in group.settings) <= _MOST_BANDS,
    )
    for axes, metric in zip(plot.panels, (group.metric, "l_simple"), strict=True):
        for setting in reversed(group.settings):  # the best on top
            for record in setting.records:
                colour, series = _colour(group, setting), f"run {record.name}"
                steps, values = record.series(f"val/{metric}")
                plot.line(axes, series, steps, values, color=colour, linewidth=1.2, markersize=2.5)
                if has_bands:
                    base = "l_simple" if metric == "l_simple" else "bits_per_dim"
                    at, middle, per_dim, error = np.array(
                        record.series(f"val/{metric}", f"val/{base}", f"val/{base}_se")
                    )
                    plot.band(axes, series, at, middle, error * middle / per_dim, colour)
        label_steps(axes, f"validation {TITLES[metric]}")
    band = Patch(color="0.85", label=" bands: ± 1.96 standard errors of one run's evaluation")
    _add_legend(plot, comparison, group, *([band] if has_bands else []))
    return plot


def differences(comparison: Comparison, group: Group) -> Plot:
    """Unlike the bands of the curves, these intervals say whether two settings differ."""
    assert group.reference is not None
    plot = Plot(1, 1.1 + 0.22 * len(group.finished))
    (axes,), origin = plot.panels, group.reference.mean(group.metric)
    for place, setting in enumerate(group.finished):
        colour, seeds = _colour(group, setting), np.array(setting.by_seed(group.metric)) - origin
        axes.plot(seeds, np.full(len(seeds), place), "o", color=colour, markersize=4, alpha=0.8)
        plot.note(axes, f"{comparison.label(setting)}, each seed", x=seeds)
        if found := group.difference(setting):
            low, high = found.value - found.margin, found.value + found.margin
            axes.errorbar(found.value, place, xerr=found.margin, fmt="|", color="0.15", linewidth=1, capsize=2)
            plot.note(axes, comparison.label(setting), x=[found.value], low=[low], high=[high])
    axes.axvline(0, color="0.4", linewidth=1)
    axes.set_yticks(range(len(group.finished)), [plain(comparison.label(one)) for one in group.finished], fontsize=8)
    axes.set(ylim=(len(group.finished) - 0.4, -0.6), title=f"-ELBO minus the reference's ({group.unit})")
    axes.set_xlabel("dots: seeds. Bars: 95% interval of the difference")
    return plot


def quality_methods(group: Group) -> list[str]:
    records = (record for setting in group.settings for record in setting.records)
    return list(dict.fromkeys(method for record in records for method, _, _ in record.qualities))


def quality_against_bound(comparison: Comparison, group: Group, method: str) -> Plot:
    """FIDs can be compared only under one network and one number of samples."""
    plot = Plot(1, 3.5 + _legend_height(group))
    (axes,) = plot.panels
    for setting in group.settings:
        for record in setting.records:
            bounds, fids = np.reshape([point for how, *point in record.qualities if how == method], (-1, 2)).T
            plot.line(
                axes, f"run {record.name}", bounds, fids, color=_colour(group, setting), linestyle="", markersize=6
            )
    axes.set(xlabel=TITLES["bits_per_dim"], ylabel="FID")
    axes.set_title(f"FID: {method}", parse_math=False)
    _add_legend(plot, comparison, group)
    return plot

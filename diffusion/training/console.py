"""What a run shows in the terminal."""

import sys
import time
from pathlib import Path

from tqdm import tqdm

from diffusion.evaluation.metrics import Metrics

_SECONDS_BETWEEN_LINES = 10  # where there is no terminal to draw a bar in


def duration(seconds: float | None) -> str:
    if seconds is None:
        return ""
    if seconds < 120:
        return f"{seconds:.0f} s"
    return f"{seconds / 60:.1f} min" if seconds < 7200 else f"{seconds / 3600:.1f} h"


def describe(row: Metrics, split: str) -> str:
    error = f" ± {row[f'{split}/bits_per_dim_se']:.3f}" if f"{split}/bits_per_dim_se" in row else ""
    terms = " + ".join(f"{row[f'{split}/{term}']:.3f}" for term in ("prior", "steps", "decoder"))
    return (
        f"-ELBO {row[f'{split}/bits_per_dim']:.3f}{error} bits/dim | L_simple {row[f'{split}/l_simple']:.4f} | "
        f"prior + steps + decoder = {terms} nats"
    )


def _pace(row: Metrics) -> str:
    if "speed/seconds_remaining" not in row:
        return ""
    return f" | {row['speed/examples_per_second']:,.0f} examples/s, {duration(row['speed/seconds_remaining'])} left"


class ProgressBar:
    def __init__(self, step: int, max_steps: int, conditions: tuple[str, ...]) -> None:
        self.is_drawn = sys.stderr.isatty()
        # The metrics come first, so that a narrow terminal cuts off the terms and not the bound.
        layout = "{n_fmt}/{total_fmt} {bar:8} {remaining}{postfix} | {rate_fmt}"
        self.bar = tqdm(
            initial=step, total=max_steps, unit="step", bar_format=layout, dynamic_ncols=True, disable=not self.is_drawn
        )
        self.max_steps, self.last_line = max_steps, float("-inf")
        if conditions:
            self.say(conditional_note(conditions))

    def advance(self) -> None:
        self.bar.update()

    def log(self, row: Metrics) -> None:
        prefix = f"step {row['step']}/{self.max_steps}"
        if "train/nelbo" in row:
            self.bar.set_postfix_str(describe(row, "train"), refresh=False)
            if not self.is_drawn and time.monotonic() - self.last_line > _SECONDS_BETWEEN_LINES:
                self.last_line = time.monotonic()
                self.say(f"{prefix} train: {describe(row, 'train')}{_pace(row)}")
        if "val/nelbo" in row:
            self.say(f"{prefix} val:   {describe(row, 'val')}")

    def say(self, line: str) -> None:
        tqdm.write(line, file=sys.stderr)

    def close(self) -> None:
        self.bar.close()


def conditional_note(conditions: tuple[str, ...]) -> str:
    return f"The bound is conditional on each example's {' and '.join(conditions)}."


def metric_table(metrics: Metrics) -> list[list[str]]:
    """A header, then a row for each metric and a column for each split."""
    labels = {
        "bits_per_dim": "-ELBO (bits/dim)",
        "bits_per_dim_se": "  standard error",
        "l_simple": "L_simple",
        "nelbo": "-ELBO (nats/dim)",
        "prior": "  prior",
        "steps": "  steps",
        "decoder": "  decoder",
        "perplexity": "perplexity",
        "bits_per_byte": "bits/byte",
        "examples": "examples",
    }
    splits = [split for split in ("train", "val", "test") if f"{split}/nelbo" in metrics]
    rows = [["", *splits]]
    for name, label in labels.items():
        values = [metrics.get(f"{split}/{name}") for split in splits]
        cells = ["" if value is None else f"{value:.{0 if name == 'examples' else 4}f}" for value in values]
        rows += [[label, *cells]] * any(cells)
    return rows


def final_table(metrics: Metrics, folder: Path, conditions: tuple[str, ...]) -> str:
    rows = metric_table(metrics)
    rows[0][0] = f"step {metrics['step']}"
    lines = [(f"{label:<18}" + "".join(f"{cell:>12}" for cell in cells)).rstrip() for label, *cells in rows]
    lines += [conditional_note(conditions)] if conditions else []
    return "\n".join(["", *lines, f"Run folder: {folder}"])

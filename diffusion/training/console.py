"""What a run shows in the terminal."""

import sys
import time
from pathlib import Path

from tqdm import tqdm

from diffusion.evaluation.metrics import Metrics
from diffusion.report.text import duration, metric_table, quality_line

_SECONDS_BETWEEN_LINES = 10  # where there is no terminal to draw a bar in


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
    def __init__(self, step: int, max_steps: int | None, quality_network: str) -> None:
        self.quality_network = quality_network
        self.is_drawn = sys.stderr.isatty()
        # The metrics come first, so that a narrow terminal cuts off the terms and not the bound.
        layout = "{n_fmt}/{total_fmt} {bar:8} {remaining}{postfix} | {rate_fmt}"
        self.bar = tqdm(
            initial=step, total=max_steps, unit="step", bar_format=layout, dynamic_ncols=True, disable=not self.is_drawn
        )
        self.max_steps, self.last_line = max_steps, float("-inf")

    def advance(self) -> None:
        self.bar.update()

    def log(self, row: Metrics) -> None:
        prefix = f"step {row['step']}" + (f"/{self.max_steps}" if self.max_steps else "")
        if "train/nelbo" in row:
            self.bar.set_postfix_str(describe(row, "train"), refresh=False)
            if not self.is_drawn and time.monotonic() - self.last_line > _SECONDS_BETWEEN_LINES:
                self.last_line = time.monotonic()
                self.say(f"{prefix} train: {describe(row, 'train')}{_pace(row)}")
        if "val/nelbo" in row:
            answers = f" | {row['val/exact_match']:.1%} exact answers" if "val/exact_match" in row else ""
            self.say(f"{prefix} val:   {describe(row, 'val')}{answers}")
        if "val/fid" in row:
            self.say(f"{prefix} val:   {quality_line(row, 'val', self.quality_network)}")

    def say(self, line: str) -> None:
        tqdm.write(line, file=sys.stderr)

    def close(self) -> None:
        self.bar.close()


def final_table(metrics: Metrics, folder: Path, note: str | None) -> str:
    rows = metric_table(metrics)
    rows[0][0] = f"step {metrics['step']}"
    lines = [(f"{label:<18}" + "".join(f"{cell:>12}" for cell in cells)).rstrip() for label, *cells in rows]
    lines += [note] if note else []
    return "\n".join(["", *lines, f"Run folder: {folder}"])

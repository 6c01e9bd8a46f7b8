"""Where a run's rows go: metrics.csv, the loggers and the terminal."""

import sys
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Any

from lightning.fabric.loggers import Logger

from diffusion.data.cache import digest
from diffusion.data.description import as_record, describe
from diffusion.data.identity import content_fingerprint
from diffusion.evaluation.metrics import Metrics, metric_names
from diffusion.runs.folder import RunFolder
from diffusion.support.storage import write_json, write_text
from diffusion.training.console import ProgressBar
from diffusion.training.csv_log import CsvLog
from diffusion.training.experiment import Experiment
from diffusion.training.learner import Learner
from diffusion.training.loggers import opened
from diffusion.training.progress import Progress
from diffusion.training.speed import SPEED_COLUMNS, Speedometer


def parameter_count(learner: Learner) -> int:
    return sum(parameter.numel() for parameter in learner.module.parameters())


def sizes_line(learner: Learner, devices: int) -> str:
    return (
        f"{parameter_count(learner):,} parameters on {devices} × {learner.device.type} in "
        f"{str(learner.dtype).removeprefix('torch.')}{', sharded' if learner.is_sharded else ''}."
    )


class NextRow(Logger):
    """Takes what callbacks log through the module. The latest value of each name joins the next row."""

    name = version = ""

    def __init__(self, progress: Progress) -> None:
        self.progress = progress

    def log_metrics(self, metrics: dict[str, float], step: int | None = None) -> None:
        self.progress.logged |= {name: float(value) for name, value in metrics.items()}

    def log_hyperparams(self, *_: Any, **__: Any) -> None:
        """The run's config has them."""


class Outputs:
    """Only rank 0 opens them. On other ranks they do nothing."""

    bar: ProgressBar | None = None

    def open(
        self,
        stack: ExitStack,
        experiment: Experiment,
        learner: Learner,
        folder: RunFolder,
        step: int,
        progress: Progress,
    ) -> None:
        data, settings, config = experiment.data, experiment.settings, experiment.config
        run_id = folder.run_id()  # while the stored config still says where the run was
        folder.write_config(config | {"run_dir": str(folder.path)})
        if data.tokenizer is not None:
            write_text(folder.tokenizer, data.tokenizer.to_json())
        self.logs = [stack.enter_context(opened(one, folder.path, run_id, config)) for one in experiment.loggers]
        for of_the_end in (folder.summary, folder.failure, folder.examples, folder.extremes):
            of_the_end.unlink(missing_ok=True)
        kept = step if progress.is_logged else step - 1
        columns = ["step", *metric_names(data), "train/lr", "train/grad_norm", "train/skipped_steps"]
        self.metrics, self.speed = (
            CsvLog(folder.metrics, columns, kept),
            CsvLog(folder.speed, ["step", *SPEED_COLUMNS], kept),
        )

        write_json(folder.data, as_record(data))
        print(describe(data), file=sys.stderr)
        sizes = sizes_line(learner, learner.fabric.world_size)
        print(f"{f'Resuming at step {step}' if step else 'Training'}: {sizes}", file=sys.stderr)
        self.bar = stack.enter_context(closing(ProgressBar(step, settings.max_steps, settings.quality_network)))

        self.held_out = content_fingerprint(data, "val")
        facts = {"held_out": self.held_out, "levels": data.levels, "conditions": data.conditions}
        times = {"seconds": progress.seconds, "training_seconds": progress.training_seconds}
        facts["includes_length"] = data.end_token is not None
        if data.texts and "val" in data.bytes_per_token:
            facts["text"] = digest(data.texts.get("val", data.texts["train"]))
        write_json(folder.facts, facts | {"parameters": parameter_count(learner), **times})
        self.speedometer = Speedometer(step, settings, progress)

    def advance(self) -> None:
        if self.bar is not None:
            self.bar.advance()

    def log(self, row: Metrics, samples: Path | None, is_last: bool) -> None:
        speed = self.speedometer.read(int(row["step"]), is_last)
        self.metrics.log(row)
        self.speed.log({"step": row["step"], **speed})
        if self.bar is not None:
            self.bar.log(row | speed)
        for log in self.logs:
            log(row | speed, samples)

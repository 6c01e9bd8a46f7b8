"""One rank's whole run: open the folder, restore what is in it, train, and write the summary."""

import sys
from collections.abc import Callable
from contextlib import ExitStack, closing
from dataclasses import dataclass
from pathlib import Path

import torch

from diffusion.data.dataset import Data
from diffusion.errors import UserError
from diffusion.evaluation.metrics import Metrics
from diffusion.training.checkpoint import Checkpoint, load_checkpoint
from diffusion.training.console import ProgressBar, final_table
from diffusion.training.continuation import require_continuable, require_same_config
from diffusion.training.csv_log import CsvLog
from diffusion.training.folder import Config, RunFolder
from diffusion.training.hardware import enable_fast_kernels, pick_accelerator
from diffusion.training.learner import Learner
from diffusion.training.loop import Loop, logged_columns
from diffusion.training.module import DiffusionModule
from diffusion.training.progress import Progress
from diffusion.training.settings import TrainerSettings
from diffusion.training.storage import write_text
from diffusion.training.wandb_logger import WandbLogger
from diffusion.training.world import Place, World


@dataclass(frozen=True)
class Experiment:
    module: DiffusionModule
    data: Data
    settings: TrainerSettings
    logger: WandbLogger | None
    seed: int
    config: Config  # stored with the run, and compared when it goes on


def train(experiment: Experiment, place: Place, run_dir: Path) -> Metrics:
    settings = experiment.settings
    if settings.batch_size < settings.accumulation * place.ranks:
        raise UserError(
            f"trainer.batch_size={settings.batch_size} is the global batch, and is too small to share among "
            f"{place.ranks} device(s) times trainer.accumulation={settings.accumulation}."
        )
    accelerator = pick_accelerator(settings.accelerator)
    enable_fast_kernels(accelerator)
    world = World(place, accelerator)
    if len(set(world.gather(experiment.data.fingerprint))) > 1:
        raise UserError("The nodes have different data at the same path. Give them all the same files.")
    folder = RunFolder(world.gather(run_dir)[0])  # a default name holds the time, which differs between ranks
    learner = Learner(experiment.module, world.fabric, settings, experiment.seed)

    with ExitStack() as stack:
        world.on_first(lambda: stack.enter_context(folder.locked()))
        step, progress = _restore(experiment, learner, folder, world)
        summary = world.on_first(folder.read_summary)
        if summary is None or not summary.get("step") == step == settings.max_steps:
            progress.is_logged &= step < settings.max_steps  # the last row has more in it than others
            outputs = _Outputs()
            world.on_first(lambda: outputs.open(stack, experiment, learner, folder, step, progress))
            loop = Loop(
                learner,
                experiment.data,
                settings,
                world,
                folder,
                experiment.config,
                step,
                progress,
                outputs.advance,
                outputs.log,
            )
            try:
                summary = loop.run()
            except torch.OutOfMemoryError as error:
                raise UserError(
                    "The device is out of memory. Raise trainer.accumulation, "
                    "or set model.activation_checkpointing=true."
                ) from error
            world.on_first(lambda: folder.write_summary(summary))
    if world.rank == 0:
        print(final_table(summary, folder.path), flush=True)
    return summary


def _restore(experiment: Experiment, learner: Learner, folder: RunFolder, world: World) -> tuple[int, Progress]:
    """Load the folder's checkpoint, if it has one. Raises before anything is written if the run is another."""
    found = world.gather(folder.last.exists())
    if len(set(found)) > 1:
        raise UserError(f"Not every node sees {folder.last}. Put run_dir on a file system that they share.")
    if not found[0] and not folder.best.exists():
        if folder.holds_a_run():
            require_same_config(folder, folder.read_config(), experiment.config)
        return 0, Progress()
    checkpoint: Checkpoint = load_checkpoint(folder.last if found[0] else folder.best)
    require_continuable(folder, checkpoint, experiment.config, experiment.data.fingerprint)
    learner.load_state_dict(checkpoint)
    return checkpoint["step"], Progress(**checkpoint["progress"])


class _Outputs:
    """Where rank 0 sends its rows. On other ranks it is never opened, and does nothing."""

    def __init__(self) -> None:
        self.bar: ProgressBar | None = None
        self.sinks: list[Callable[[Metrics], None]] = []

    def open(
        self,
        stack: ExitStack,
        experiment: Experiment,
        learner: Learner,
        folder: RunFolder,
        step: int,
        progress: Progress,
    ) -> None:
        data, settings = experiment.data, experiment.settings
        folder.write_config(experiment.config | {"run_dir": str(folder.path)})
        if data.tokenizer is not None:
            write_text(folder.tokenizer, data.tokenizer.to_json())
        if experiment.logger is not None:
            self.sinks.append(
                stack.enter_context(experiment.logger.open(folder.path, folder.run_id(), experiment.config))
            )
        folder.summary.unlink(missing_ok=True)  # it marks a finished run
        self.sinks.insert(0, CsvLog(folder.metrics, logged_columns(data), step - (not progress.is_logged)).log)

        parameters = sum(parameter.numel() for parameter in learner.module.denoiser.parameters())
        sizes = ", ".join(f"{len(split):,} {name}" for name, split in data.splits.items())
        print(
            f"{f'Resuming at step {step}' if step else 'Training'}: {parameters:,} parameters on "
            f"{learner.fabric.world_size} × {learner.device.type} in {'bfloat16' if learner.bfloat16 else 'float32'}; "
            f"examples of shape {data.shape}: {sizes}.",
            file=sys.stderr,
        )
        self.bar = stack.enter_context(closing(ProgressBar(step, settings.max_steps)))
        self.sinks.append(self.bar.log)

    def advance(self) -> None:
        if self.bar is not None:
            self.bar.advance()

    def log(self, row: Metrics) -> None:
        for sink in self.sinks:
            sink(row)

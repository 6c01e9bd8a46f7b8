"""Everything that a run is made of, from its config and any objects that were given."""

import json
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from lightning.pytorch import Callback

from diffusion.core.denoiser import uncompiled
from diffusion.core.errors import UserError, require_count
from diffusion.data.account import unused_keys_refused
from diffusion.data.dataset import Data
from diffusion.data.stream import TrainingStream
from diffusion.runs.building import Objects, build_data, build_model, with_labels_if
from diffusion.runs.calling import build, call, checked
from diffusion.runs.config import SECTIONS, TOP_KEYS, Config, suggest_key
from diffusion.runs.folder import RunFolder
from diffusion.runs.pretrained import load_weights
from diffusion.runs.saved_model import read_saved_model
from diffusion.runs.starting_point import load_initial_weights
from diffusion.runs.stored_data import read_as_trained
from diffusion.sampling.picture_quality import PictureJudge
from diffusion.support.hardware import pick_accelerator
from diffusion.support.storage import read_json
from diffusion.training.callbacks import require_supported
from diffusion.training.loggers import is_lightning_logger
from diffusion.training.module import DiffusionModule
from diffusion.training.profiler import Profiler
from diffusion.training.settings import TrainerSettings

_COPIES_IN_TRAINING = 4  # of the weights: with their average, their gradient and the optimizer's state


@dataclass(frozen=True)
class Given(Objects):
    callbacks: Sequence[Callback] = ()
    loggers: Sequence[Any] = ()


@dataclass(frozen=True)
class Experiment:
    module: DiffusionModule
    data: Data
    settings: TrainerSettings
    callbacks: list[Callback]
    loggers: list[Any]
    config: Config  # stored with the run, and compared when it goes on
    judge: PictureJudge | None = None

    def stream(self, rank: int, ranks: int) -> TrainingStream:
        settings, classes = self.settings, len(self.data.classes)
        sizes = settings.batch_size, settings.micro_batches(ranks), rank, ranks
        return TrainingStream(self.data.splits["train"], self.config["seed"], *sizes, settings.label_dropout, classes)


def build_settings(config: Config) -> TrainerSettings:
    known = [*SECTIONS, *TOP_KEYS, "run_dir"]
    if unknown := sorted(config.keys() - {*known, "family", "choices"}):
        raise UserError(f"Unknown key {unknown[0]}.{suggest_key(unknown[0], known)}")
    if missing := [section for section in SECTIONS if not isinstance(config.get(section), dict)]:
        raise UserError(f"The config has no {missing[0]} section. Choose one with {missing[0]}=NAME.")
    if config["init"] is not None and not isinstance(config["init"], str):
        raise UserError(f"init must be the folder of a run or an export; got {config['init']!r}.")
    require_count("seed", config["seed"], least=0)
    config["conditional"] = checked("conditional", config["conditional"], bool)
    config["callbacks"] = checked("callbacks", config["callbacks"] or {}, dict[str, dict[str, Any]])
    return call("trainer", TrainerSettings, config["trainer"])


def _form_if_of_first_release(folder: RunFolder) -> Data | None:
    """data.json spares later runs a second reading of their checkpoint."""
    if folder.data.exists() and read_json(folder.data, "a run's description of its data").get("reading") != 1:
        return None
    saved = next((path for path in (folder.last, folder.best) if path.exists()), None)
    return read_saved_model(saved)[0].form if saved else None


def _read_data(config: Config) -> Data:
    folder = RunFolder(config["run_dir"])
    tokenizer = json.dumps(read_json(folder.tokenizer, "a tokenizer")) if folder.tokenizer.exists() else None
    if folder.holds_a_run():
        return read_as_trained(partial(build_data, config, tokenizer), _form_if_of_first_release(folder))
    with unused_keys_refused():
        return build_data(config, tokenizer)


def build_training_data(config: Config, given: Data | None = None) -> Data:
    data = _read_data(config) if given is None else with_labels_if(config["conditional"], given)
    if "val" not in data.splits:
        raise UserError("Training needs validation data. Set data.val_fraction above 0, or give data.val_path.")
    if small := [name for name, split in data.splits.items() if name != "train" and len(split) < 2]:
        raise UserError(f"The {small[0]} data is too small: a standard error needs at least 2 examples. Add more.")
    return data


def build_optimizer(node: Config, module: DiffusionModule) -> torch.optim.Optimizer:
    """A config's optimizer is made for the denoiser. The loss's own parameters join it, and do not decay."""
    denoiser = uncompiled(module.denoiser)
    optimizer = build("optimizer", node, model=denoiser, params=denoiser.parameters())
    shared = set(denoiser.parameters())
    if own := [
        parameter for parameter in module.loss.parameters() if parameter.requires_grad and parameter not in shared
    ]:
        optimizer.add_param_group({"params": own, "weight_decay": 0.0})
    return optimizer


def build_experiment(config: Config, given: Given, data: Data | None = None) -> Experiment:
    """`data` is what `build_training_data` has already returned."""
    settings, data = build_settings(config), data or build_training_data(config, given.data)
    denoiser, loss = build_model(
        config, data, given, copies=_COPIES_IN_TRAINING if pick_accelerator(settings.accelerator) == "cpu" else 2
    )
    if getattr(denoiser, "classes", None) and not data.classes:
        warnings.warn("The denoiser was built with classes, and gets no labels. Add conditional=true.", stacklevel=1)
    if not RunFolder(config["run_dir"]).last.exists():
        if config["init"]:
            load_initial_weights(config, data, denoiser, loss)
        elif config["pretrained"] and config["lora"] is None:
            load_weights(config["pretrained"], denoiser)

    callbacks = [*given.callbacks, *(build(f"callbacks.{name}", node) for name, node in config["callbacks"].items())]
    for callback in callbacks:
        require_supported(callback)
    loggers = [*given.loggers, *([build("logger", config["logger"])] if config["logger"] else [])]
    if unsuited := [logger for logger in loggers if not (is_lightning_logger(logger) or hasattr(logger, "open"))]:
        raise UserError(
            f"A logger must be one of Lightning's, or of diffusion.training; got a {type(unsuited[0]).__name__}."
        )
    module = DiffusionModule(denoiser, loss, partial(build_optimizer, config["optimizer"]))
    callbacks += [Profiler()] if settings.profile else []
    judge = None
    if settings.quality_samples:
        device = torch.device(pick_accelerator(settings.accelerator))
        judge = PictureJudge(settings.quality_network, data, data.splits["val"], settings.quality_samples, device)
    return Experiment(module, data, settings.for_examples(len(data.splits["train"])), callbacks, loggers, config, judge)

"""One training job, from Hydra's config to its result. `train.py` and `diffusion.train` both come through here."""

import math
import os
import pickle
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from omegaconf import DictConfig, OmegaConf

from diffusion.api.overrides import RESUMED, typed_keys
from diffusion.core.errors import UserError, first_line
from diffusion.data.dataset import Data
from diffusion.evaluation.metrics import Metrics
from diffusion.runs.calling import checked
from diffusion.runs.config import SECTIONS, Config, filled_in
from diffusion.runs.continuation import continued, require_same_config, warn_of_kept_settings
from diffusion.runs.folder import RunFolder
from diffusion.runs.links import require_no_links_out
from diffusion.runs.starting_point import with_pretrained
from diffusion.runs.trust import foreign_targets, require_trusted
from diffusion.support.hardware import memory_explained, pick_accelerator, pick_device_count
from diffusion.training.dry_run import dry_run
from diffusion.training.experiment import Given, build_experiment, build_settings, build_training_data
from diffusion.training.launch import run_on_devices
from diffusion.training.launchers import Place, place_from_launcher
from diffusion.training.run import train

_LESS_MEMORY = (
    "Lower trainer.device_batch_size (or raise trainer.accumulation), set model.activation_checkpointing=true or on "
    "several devices trainer.shard=true, or lower the sizes of the model and the examples."
)


def _absolute(path: object) -> str:
    return str(Path(str(path)).expanduser().absolute())


@dataclass
class Job:
    config: Config
    typed: list[str]
    allow_code: bool
    is_dry: bool

    @classmethod
    def from_hydra(
        cls, cfg: DictConfig, overrides: Sequence[str], choices: Mapping[str, Any], folder: RunFolder
    ) -> "Job":
        """With absolute paths, so that the run can be resumed from any folder."""
        plain: Any = OmegaConf.to_container(cfg, resolve=True, throw_on_missing=True)
        config = filled_in(
            {key: value for key, value in plain.items() if key not in ("resume", "allow_code", "dry_run")}
        )
        config["run_dir"], config["schedule"] = str(folder.path), config.get("schedule") or {}
        config["choices"] = {group: choices[group] for group in ("experiment", "family", *SECTIONS) if group in choices}
        data = config.get("data") or {}
        for key, value in data.items():
            is_local = key in ("tokenizer", "hub") and value not in ("bytes", "chars") and Path(str(value)).exists()
            if value is not None and (key in ("path", "val_path", "test_path") or is_local):
                data[key] = _absolute(value)
        if isinstance(config["init"], str):
            config["init"] = _absolute(config["init"])
        typed = [key for key in typed_keys(overrides) if key != "experiment" or choices.get(key) != RESUMED]
        is_under_an_agent = "WANDB_SWEEP_ID" in os.environ and "WANDB_MODE" not in os.environ
        if is_under_an_agent and "mode" in (config.get("logger") or {}) and "logger.mode" not in typed:
            config["logger"]["mode"] = "online"  # an offline run would never report to its sweep
        flags = (checked(key, plain.get(key, False), bool) for key in ("allow_code", "dry_run"))
        return cls(config, [key for key in typed if key not in ("resume", "allow_code", "dry_run")], *flags)

    def settle(self, replaced: Config) -> None:
        """Make the config final. `replaced` has the sections that objects stand in for."""
        folder, composed = RunFolder(self.config["run_dir"]), self.config | replaced
        build_settings(composed)
        require_no_links_out(folder, self.allow_code)
        if not folder.config.exists():
            self.config = with_pretrained(composed, self.typed)
            return
        stored = folder.read_config()
        config = continued(stored, composed, self.typed) | replaced
        # A section that names code is the user's own only if the user's command gives all of it.
        theirs = {name: node for name, node in config.items() if node != composed.get(name)}
        require_trusted(folder.config, theirs, self.allow_code)
        config = with_pretrained(config, self.typed)
        build_settings(config)
        require_same_config(folder, stored, config)  # before any long preparation of data
        warn_of_kept_settings(config, composed)
        self.config = config

    def run(self, given: Given, on_rank: Callable[[Place], object] = id) -> tuple[Metrics, Path]:
        """The last row of metrics, and the run's folder. `on_rank` is called first in each rank's process."""
        settings, place = build_settings(self.config), place_from_launcher()
        devices = place.ranks if place else pick_device_count(settings.devices, pick_accelerator(settings.accelerator))
        if devices > 1 and not place and settings.accelerator == "auto" and pick_accelerator("auto") == "cpu":
            warnings.warn(
                f"PyTorch finds no CUDA device, so trainer.devices={devices} starts {devices} processes on the CPU. "
                f"Add trainer.accelerator=cpu if that is meant.",
                stacklevel=1,
            )
        with memory_explained(_LESS_MEMORY):
            if self.is_dry:
                if place is None or place.rank == 0:
                    print(dry_run(build_experiment(self.config, given), devices), flush=True)
                return {"val/bits_per_dim": math.nan}, Path(self.config["run_dir"])
            if place or devices == 1:
                return _run_rank(self.config, given, None, on_rank, place or Place())
            # The ranks get the package's own data as paths into the cache. Other data they build, and warn of, again.
            is_shared = given.data is None and not foreign_targets({"data": self.config["data"]})
            with warnings.catch_warnings(action=None if is_shared else "ignore"):
                data = build_training_data(self.config, given.data)
            return run_on_devices(
                partial(_run_rank, self.config, _pickled(given), data if is_shared else None, on_rank), devices
            )


def _pickled(given: Given) -> bytes:
    """As bytes, since multiprocessing would put the weights in memory that all ranks share."""
    try:
        return pickle.dumps(given)
    except Exception as error:  # pickling fails in many ways
        raise UserError(
            f"Each of several devices gets a copy of the objects, and these cannot be pickled: {first_line(error)}. "
            f"Define them at the top of a module, or start the script with torchrun."
        ) from error


def _run_rank(
    config: Config, given: Given | bytes, data: Data | None, on_rank: Callable[[Place], object], place: Place
) -> tuple[Metrics, Path]:
    on_rank(place)
    try:
        objects: Given = pickle.loads(given) if isinstance(given, bytes) else given
    except (AttributeError, ImportError) as error:
        raise UserError(
            f"Another process cannot import the objects' classes: {first_line(error)}. "
            f"For several devices, define them in a module and not in a notebook."
        ) from error
    with memory_explained(_LESS_MEMORY):
        return train(build_experiment(config, objects, data), place, Path(config["run_dir"]))

"""An export: safetensors weights, a config, the tokenizer, and a scheduler for diffusers. docs/sampling.md lists it."""

import json
import warnings
from pathlib import Path
from typing import Any

import safetensors.torch
from torch import Tensor, nn

from diffusion import __version__
from diffusion.data.dataset import Data
from diffusion.errors import UserError, first_line
from diffusion.gaussian.loss import GaussianLoss
from diffusion.support.storage import (
    read_json,
    replacing,
    require_new_folder,
    require_readable_version,
    write_json,
    write_text,
)
from diffusion.trained.pretrained import PREDICTION_NAMES
from diffusion.trained.stored import Stored
from diffusion.trained.weights import weights_hash

FORMAT_VERSION = 1
_FORMAT = "elbo-diffusion"
_VARIANCE_TYPES = {"posterior": "fixed_small", "beta": "fixed_large", "learned": "learned_range"}


def is_export(folder: Path) -> bool:
    config = folder / "config.json"
    return config.is_file() and read_json(config, "an export's config").get("format") == _FORMAT


def write_export(folder: Path, denoiser: nn.Module, loss: object, stored: Stored) -> None:
    require_new_folder(folder)
    # Copies, since safetensors refuses tied weights.
    state = {name: tensor.detach().cpu().clone().contiguous() for name, tensor in denoiser.state_dict().items()}
    with replacing(folder / "model.safetensors") as file:
        file.write(safetensors.torch.save(state, {"format": "pt"}))
    if stored.form.tokenizer is not None:
        write_text(folder / "tokenizer.json", stored.form.tokenizer.to_json())
    if isinstance(loss, GaussianLoss):
        write_json(folder / "scheduler_config.json", _scheduler_config(loss))
    content = {
        "format": _FORMAT,
        "format_version": FORMAT_VERSION,
        "package_version": __version__,
        "origin": {key: value for key, value in stored.origin.items() if key != "path"},
        "weights_hash": weights_hash(state),
        "config": {key: value for key, value in stored.config.items() if key not in ("run_dir", "logger")},
        "data": stored.form.description() | {"tokenizer": stored.form.tokenizer is not None},
    }
    write_json(folder / "config.json", content)  # last, since it marks a whole export


def read_export(folder: Path) -> tuple[Stored, dict[str, Tensor]]:
    content = read_json(folder / "config.json", "an export's config")
    require_readable_version(folder / "config.json", content.get("format_version"), FORMAT_VERSION)
    try:
        tokenizer = None
        if content["data"]["tokenizer"]:
            tokenizer = json.dumps(read_json(folder / "tokenizer.json", "a tokenizer"))
        form = Data.from_description(content["data"] | {"tokenizer": tokenizer})
        stored = Stored(content["config"], form, {"path": str(folder), **content["origin"]})
        state = safetensors.torch.load_file(folder / "model.safetensors")
        if weights_hash(state) != content["weights_hash"]:
            raise ValueError("model.safetensors has changed since it was written")
    except UserError:
        raise
    except Exception as error:  # a damaged file can fail in any way
        raise UserError(f"The export {folder} is damaged ({first_line(error)}). Copy or export it again.") from error
    return stored, state


def _scheduler_config(loss: GaussianLoss) -> dict[str, Any]:
    if loss.variance_name == "given":
        warnings.warn("diffusers takes no list of variances, so its scheduler will use the posterior's.", stacklevel=2)
    return {
        "_class_name": "DDPMScheduler",
        "num_train_timesteps": loss.schedule.steps,
        "prediction_type": next(theirs for theirs, ours in PREDICTION_NAMES.items() if ours == loss.prediction),
        "variance_type": _VARIANCE_TYPES.get(loss.variance_name, "fixed_small"),
        "clip_sample": loss.clip,
        "timestep_spacing": "trailing",  # so that fewer steps still start from pure noise
        "trained_betas": loss.schedule.beta.tolist(),
    }

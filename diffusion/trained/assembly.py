"""From a config to its data, its loss and its network."""

from pathlib import Path
from typing import Any

import torch

from diffusion.data.dataset import Data
from diffusion.data.labels import conditional, unconditional
from diffusion.denoiser import accepts
from diffusion.draws import derive_seed
from diffusion.errors import UserError
from diffusion.trained.targets import build
from diffusion.training.folder import Config


def build_data(config: Config, stored_tokenizer: str | None = None) -> Data:
    """A run's stored tokenizer stands in for one from the hub, or for a file that is gone."""
    options, name = config["data"], config["data"].get("tokenizer")
    if stored_tokenizer and name not in (None, "bytes", "chars") and not Path(name).exists():
        options = options | {"tokenizer": stored_tokenizer}
    data = build("data", options)
    if not isinstance(data, Data):
        raise UserError(f"data._target_ must return a diffusion.data.Data, as from_arrays does; got {type(data)}.")
    return conditional(data, data.classes) if config["conditional"] else unconditional(data)


def build_model(config: Config, data: Data) -> tuple[torch.nn.Module, Any]:
    """The denoiser, with fresh weights, and the loss. `data` needs no splits."""
    facts: dict[str, Any] = {"shape": data.shape, "levels": data.levels, "classes": len(data.classes)}
    if config["family"] == "masked":
        if data.levels is None:
            raise UserError("Masked diffusion needs tokens, but the data is floats. Use experiment=gaussian_images.")
        if config["loss"].get("objective") == "hybrid":
            raise UserError("loss=hybrid learns a variance, which masked diffusion lacks. Use loss=elbo or simple.")
        facts["vocab_size"] = data.levels
    elif data.is_text:
        raise UserError("Gaussian diffusion cannot train on text. Use experiment=masked_text.")

    schedule = build("schedule", config["schedule"], **facts)
    loss = build("loss", config["loss"], schedule=schedule, **facts)
    facts["log_snr"] = getattr(schedule, "log_snr", None)
    with torch.random.fork_rng(devices=[]):  # loading a model leaves its caller's random numbers alone
        torch.default_generator.manual_seed(derive_seed(config["seed"], "weights"))
        denoiser = build("model", config["model"], learn_variance=config["loss"].get("variance") == "learned", **facts)
    if not isinstance(denoiser, torch.nn.Module):
        raise UserError(f"model._target_ must return a torch.nn.Module; got {type(denoiser)}.")
    if data.classes and not accepts(denoiser, "labels"):
        raise UserError(
            f"conditional=true needs a denoiser whose forward takes labels; {type(denoiser).__name__} does not."
        )
    return denoiser, loss

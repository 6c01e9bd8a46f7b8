"""From a config, and any objects that stand in for its sections, to the data, the loss and the network."""

from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import nn

from diffusion.core.denoiser import accepts, require_takes, uncompiled
from diffusion.core.draws import derive_seed
from diffusion.core.errors import UserError
from diffusion.core.process import Process
from diffusion.data.cache import digest
from diffusion.data.dataset import Data
from diffusion.data.labels import conditional, unconditional
from diffusion.data.torch_dataset import as_data
from diffusion.runs.calling import build
from diffusion.runs.config import OBJECT, Config
from diffusion.runs.pretrained import WRAPPERS, load_weights
from diffusion.runs.sizes import require_fits_in_memory
from diffusion.runs.trust import foreign_targets


@dataclass(frozen=True)
class Objects:
    """What a user gave from Python."""

    denoiser: nn.Module | None = None
    loss: Process | None = None
    data: Data | None = None

    def __post_init__(self) -> None:
        for name, kind, label in (("denoiser", nn.Module, "torch.nn.Module"), ("loss", Process, "diffusion.Process")):
            if not isinstance(value := getattr(self, name), kind | None):
                raise UserError(f"{name} must be a {label}; got a {type(value).__name__}.")

    def sections(self) -> Config:
        """What a run's config says in their place: enough to tell, on a resume, that they are the same."""
        sections: Config = {}
        if self.denoiser is not None:
            sections["model"] = {OBJECT: type(uncompiled(self.denoiser)).__name__}
        if self.data is not None:
            sections["data"] = {OBJECT: "Data"}
        if self.loss is not None:
            loss = self.loss.as_built()
            noise = [f"{level:.6g}" for level in loss.step_table().noise_level.tolist()]
            trained = {
                "objective": getattr(loss, "objective", None),
                "is_weighted": getattr(loss, "weighting", None) is not None,
            }
            rounded = {
                name: float(f"{one:.9g}") if isinstance(one, float) else one for name, one in loss.settings().items()
            }
            sections["family"] = loss.family
            sections["schedule"] = {OBJECT: type(loss).__name__, "steps": loss.steps, "noise_levels": digest(noise)}
            sections["loss"] = {
                OBJECT: type(loss).__name__,
                **trained,
                **{name: one for name, one in rounded.items() if not isinstance(one, list)},
            }
        return sections


def with_labels_if(is_conditional: bool, data: Data) -> Data:
    return conditional(data, data.classes) if is_conditional else unconditional(data)


def build_data(config: Config, stored_tokenizer: str | None = None) -> Data:
    """A run's stored tokenizer stands in for one from the hub, or for a file that is gone."""
    options, name = config["data"], config["data"].get("tokenizer")
    if stored_tokenizer and name not in (None, "bytes", "chars") and not Path(name).exists():
        options = options | {"tokenizer": stored_tokenizer}
    return with_labels_if(config["conditional"], as_data(build("data", options)))


def _build_loss(config: Config, facts: dict[str, Any]) -> Process:
    if config["schedule"]:  # a family may have none
        facts = facts | {"schedule": build("schedule", config["schedule"], **facts)}
    loss = build("loss", config["loss"], **facts)
    if not isinstance(loss, Process):
        raise UserError(f"loss._target_ must return a diffusion.Process; got {type(loss)}.")
    return loss


def build_model(config: Config, data: Data, given: Objects | None = None, copies: int = 1) -> tuple[nn.Module, Process]:
    """The denoiser and the loss, with fresh weights unless they are given. `data` needs no splits.

    The machine's memory must hold so many `copies` of the weights.
    """
    denoiser, loss = (None, None) if given is None else (given.denoiser, given.loss)
    facts = {"shape": data.shape, "levels": data.levels, "classes": len(data.classes), "end_token": data.end_token}
    with torch.random.fork_rng(devices=[]):  # loading a model leaves its caller's random numbers alone
        if loss is None:
            torch.default_generator.manual_seed(derive_seed(config["seed"], "loss"))
            loss = _build_loss(config, facts | {"vocab_size": data.levels})
        loss.require_suits(data.levels, data.is_text)
        if denoiser is None:
            make = partial(build, "model", config["model"], **facts | loss.denoiser_arguments())
            if not foreign_targets({"model": config["model"]}):  # others' code may not expect to be run twice
                require_fits_in_memory(make, config["model"], copies)
            torch.default_generator.manual_seed(derive_seed(config["seed"], "weights"))
            denoiser = make()
            if config["model"]["_target_"] in WRAPPERS and config["model"].get("base"):
                load_weights(config["model"]["base"], denoiser)  # which are not stored beside its adapters
    if not isinstance(denoiser, nn.Module):
        raise UserError(f"model._target_ must return a torch.nn.Module; got {type(denoiser)}.")
    loss.require_can_use(denoiser)
    if data.classes and not accepts(denoiser, "labels"):
        raise UserError(
            f"conditional=true needs a denoiser whose forward takes labels; {type(denoiser).__name__} does not."
        )
    padding = ["padding"] if data.is_text and accepts(denoiser, "padding") else []
    require_takes(denoiser, [*data.inputs, *(["labels"] if data.classes else []), *padding])
    return denoiser, loss

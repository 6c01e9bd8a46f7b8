"""This package's side of a comparison, built from the shipped configs as `train.py` builds it."""

from functools import partial
from typing import Any

import hydra
import torch
from omegaconf import OmegaConf

from diffusion.data.dataset import Data
from diffusion.runs.building import build_model
from diffusion.runs.config import Config
from diffusion.training.experiment import build_optimizer, build_settings
from diffusion.training.launchers import Place
from diffusion.training.learner import Learner
from diffusion.training.module import DiffusionModule
from diffusion.training.world import World


def config_of(*overrides: str) -> Config:
    with hydra.initialize_config_module("diffusion.configs", version_base="1.3"):
        config: Any = OmegaConf.to_container(hydra.compose("train", list(overrides)), resolve=True)
    del config["resume"], config["allow_code"], config["dry_run"]
    return config


def learner_of(config: Config, data: Data, device: torch.device) -> Learner:
    """Its step is training's own: clipping, the optimizer and the EMA are part of it."""
    denoiser, loss = build_model(config, data)
    module = DiffusionModule(denoiser, loss, partial(build_optimizer, config["optimizer"]))
    return Learner(module, World(Place(), device.type).fabric, build_settings(config), config["seed"])


def parameter_count(model: torch.nn.Module) -> int:
    return sum(parameter.numel() for parameter in model.parameters())


def require_same_size(ours: torch.nn.Module, theirs: torch.nn.Module) -> dict[str, int]:
    sizes = {"our_parameters": parameter_count(ours), "peer_parameters": parameter_count(theirs)}
    if abs(sizes["our_parameters"] / sizes["peer_parameters"] - 1) > 0.1:
        raise SystemExit(f"The networks differ in size by more than 10%: {sizes}")
    return sizes

"""From a resolved config to the objects that it names."""

import inspect
import sys
import typing
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import hydra.utils
import pydantic
import torch

from diffusion.cli.messages import did_you_mean
from diffusion.data.dataset import Data
from diffusion.denoiser import accepts
from diffusion.draws import derive_seed
from diffusion.errors import UserError, first_line, require_count
from diffusion.training.folder import SECTIONS, Config
from diffusion.training.module import DiffusionModule
from diffusion.training.run import Experiment
from diffusion.training.settings import TrainerSettings

_ANY_TYPES = pydantic.ConfigDict(arbitrary_types_allowed=True)


def _locate(section: str, node: Config) -> Callable[..., Any]:
    name = node.get("_target_")
    if not isinstance(name, str):
        raise UserError(f"{section} has no _target_. Choose one with {section}=NAME.")
    if not name.startswith("diffusion.") and str(Path.cwd()) not in sys.path:
        sys.path.insert(0, str(Path.cwd()))  # a console script does not look there
    try:
        return hydra.utils.get_object(name)
    except ImportError as error:
        raise UserError(f"Cannot import {section}._target_={name}: {first_line(error.__cause__ or error)}.") from error


def _checked(key: str, value: Any, annotation: Any) -> Any:
    if isinstance(value, dict) and "_target_" in value:
        return hydra.utils.instantiate(value, _convert_="all")
    try:
        return pydantic.TypeAdapter(tuple[annotation], config=_ANY_TYPES).validate_python((value,))[0]
    except pydantic.ValidationError as error:
        wishes = [problem["msg"].removeprefix("Input should be ") for problem in error.errors()]
        wanted = ", or ".join(
            dict.fromkeys(wish.partition(", unable")[0] for wish in wishes if "instance of" not in wish)
        )
        raise UserError(f"{key}={value!s:.80} is not valid: it should be {wanted or wishes[0]}.") from error
    except pydantic.PydanticUserError:
        return value  # an annotation that cannot be checked


def call(section: str, target: Callable[..., Any], options: Config, **facts: Any) -> Any:
    """Call `target` with the user's options, checked against its annotations, and with those facts that it names."""
    parameters = inspect.signature(target).parameters
    try:
        annotations = typing.get_type_hints(target.__init__ if inspect.isclass(target) else target, include_extras=True)
    except (NameError, TypeError):
        annotations = {}
    arguments = {name: fact for name, fact in facts.items() if name in parameters}
    for name, value in options.items():
        if name in arguments:
            raise UserError(f"{section}.{name} comes from the data or another section, and cannot be set here.")
        if not accepts(target, name):
            keys = [f"{section}.{known}" for known in parameters if known not in facts]
            raise UserError(f"Unknown key {section}.{name}.{did_you_mean(f'{section}.{name}', keys)}")
        arguments[name] = _checked(f"{section}.{name}", value, annotations.get(name, Any))
    try:
        inspect.signature(target).bind(**arguments)
    except TypeError as error:
        raise UserError(f"{section}: {error}. Set it with +{section}.NAME=VALUE.") from error
    try:
        return target(**arguments)
    except ValueError as error:
        if isinstance(error, UserError) and section == "data":  # these name a file or a key already
            raise
        raise UserError(f"{section}: {error}") from error


def build(section: str, node: Config, **facts: Any) -> Any:
    return call(section, _locate(section, node), {key: node[key] for key in node if key != "_target_"}, **facts)


def build_settings(config: Config) -> TrainerSettings:
    for key in config.keys() - {*SECTIONS, "family", "seed", "run_dir"}:
        raise UserError(f"Unknown key {key}.{did_you_mean(key, [*SECTIONS, 'seed', 'run_dir'])}")
    for section in SECTIONS:
        if not isinstance(config.get(section), dict):
            raise UserError(f"The config has no {section} section. Choose one with {section}=NAME.")
    require_count("seed", config["seed"], least=0)
    return call("trainer", TrainerSettings, config["trainer"])


def build_data(config: Config) -> Data:
    data = build("data", config["data"])
    if not isinstance(data, Data):
        raise UserError(f"data._target_ must return a diffusion.data.Data, as from_arrays does; got {type(data)}.")
    for name in data.splits.keys() - {"train"}:
        if len(data.splits[name]) < 2:
            raise UserError(f"The {name} data is too small: a standard error needs at least 2 examples. Add more.")
    return data


def _build_optimizer(node: Config, model: torch.nn.Module) -> torch.optim.Optimizer:
    return build("optimizer", node, model=model, params=model.parameters())


def build_experiment(config: Config) -> Experiment:
    settings, data = build_settings(config), build_data(config)
    facts: dict[str, Any] = {"shape": data.shape, "levels": data.levels}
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
    torch.manual_seed(derive_seed(config["seed"], "weights"))
    denoiser = build("model", config["model"], learn_variance=config["loss"].get("variance") == "learned", **facts)
    if not isinstance(denoiser, torch.nn.Module):
        raise UserError(f"model._target_ must return a torch.nn.Module; got {type(denoiser)}.")
    module = DiffusionModule(denoiser, loss, partial(_build_optimizer, config["optimizer"]))
    logger = build("logger", config["logger"]) if config["logger"] else None
    return Experiment(module, data, settings, logger, config["seed"], config)

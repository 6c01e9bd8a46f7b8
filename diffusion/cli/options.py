"""key=value arguments for every command but training. No Hydra here, so that a prompt is taken as it is typed."""

import os
import sys
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

import yaml

import diffusion
from diffusion.core.errors import UserError, did_you_mean

if TYPE_CHECKING:
    from diffusion.api.model import Model

Options = dict[str, str]
Keys = Mapping[str, str]  # each with its line of help

LOADING_KEYS: Keys = {
    "run": "a run's folder, a .ckpt file or an export",
    "pretrained": "or else a diffusers DDPM or a masked or causal language model, by hub name or folder",
    "checkpoint": "last (default) or best",
    "weights": "ema (default) or raw",
    "allow_code": "true lets the run name classes from outside this package",
}
CHAIN_KEYS: Keys = {
    "device": "auto (default), cpu, cuda, cuda:N or mps",
    "steps": "the chain's number of steps, if not the model's own; Gaussian: also continuous",
    "fitted": "a fit.json from diffusion-eval fit=true, or its folder",
    "schedule": "masked: linear, cosine or polynomial",
    "block_size": "masked: another size of block, for a causal language model or a model that was trained with blocks",
    "variance": "Gaussian: posterior, beta, or bayes for each value's own",
    "decoder": "Gaussian: gaussian or vdm",
    "decoder_variance": "Gaussian: a number, beta or posterior",
    "clip": "Gaussian: whether the predicted x_0 is clipped to [-1, 1]",
}
_TEXT_KEYS = ("path", "val_path", "test_path", "field", "prompt_field", "hub", "hub_config", "label_field")


def run_command(usage: str, keys: Keys, command: Callable[[Options], None]) -> None:
    arguments = sys.argv[1:]
    if not arguments or {"-h", "--help"} & set(arguments):
        print(usage.strip(), "", *(f"  {key:<18}{meaning}" for key, meaning in keys.items()), sep="\n")
        return
    from diffusion.cli.messages import reported_plainly  # it brings Hydra, which --help should not wait for

    with reported_plainly():
        options = _parse(arguments, keys)
        from diffusion.support.hardware import memory_explained

        with memory_explained("Give a smaller batch_size." if "batch_size" in keys else "Use a machine with more."):
            command(options)


def _parse(arguments: list[str], keys: Keys) -> Options:
    options = {}
    for argument in arguments:
        key, equals, value = argument.lstrip("+").partition("=")
        if not equals:
            raise UserError(f"Cannot read the argument {argument!r}. Write key=value, such as run=RUN; see --help.")
        if key not in keys and not (key.startswith("data.") and "data.path" in keys):
            raise UserError(f"Unknown key {key}.{did_you_mean(key, keys)} See them all with --help.")
        if not value and key != "prompt":
            raise UserError(f"{key} has no value. Give one, or leave it out.")
        options[key] = value
    return {key: value for key, value in options.items() if value != "null" or key in ("prompt", "template")}


def typed(options: Options, **annotations: Any) -> dict[str, Any]:
    """Those of the named options that were given, each as its type."""
    from diffusion.runs.calling import checked

    return {key: checked(key, options[key], kind) for key, kind in annotations.items() if key in options}


def data_options(options: Options) -> dict[str, Any]:
    given = {key.removeprefix("data."): value for key, value in options.items() if key.startswith("data.")}
    return {key: value if key in _TEXT_KEYS else yaml.safe_load(value) for key, value in given.items()}


def open_model(options: Options) -> "Model":
    if ("run" in options) == ("pretrained" in options):
        raise UserError("Give either run=RUN or pretrained=NAME.")
    loading = typed(options, checkpoint=str, weights=str, allow_code=bool)
    if "run" in options:
        return diffusion.load(options["run"], **loading, **typed(options, device=str))
    if loading:
        raise UserError(f"{next(iter(loading))} is for run=, and not for pretrained=. Leave it out.")
    return diffusion.load_pretrained(options["pretrained"], **typed(options, device=str))


def chain_changes(options: Options) -> dict[str, Any]:
    changes = typed(options, steps=int | Literal["continuous"], block_size=int, fitted=str, schedule=str)
    changes |= typed(options, variance=str, clip=bool, decoder=str, decoder_variance=str)
    is_number = changes.get("decoder_variance", "beta") not in ("beta", "posterior")
    return changes | (typed(options, decoder_variance=float) if is_number else {})


def output_folder(options: Options, stem: str) -> Path:
    """Checked before any long work. By default the next free one beside the model, or under runs/."""
    from diffusion.support.storage import require_new_folder

    if "out" in options:
        folder = Path(options["out"]).expanduser()
    else:
        run = Path(options.get("run", "")).expanduser()
        home, number = run if "run" in options and run.is_dir() else Path("runs"), 1
        while os.path.lexists(folder := home / f"{stem}-{number}"):
            number += 1
    require_new_folder(folder)
    return folder.absolute()

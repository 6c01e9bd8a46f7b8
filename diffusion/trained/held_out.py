"""The examples that a trained model is scored or fitted on: its run's own, or any others in the model's terms."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from diffusion.data.dataset import Data, spread_over
from diffusion.data.examples import restandardised
from diffusion.data.identity import example_hashes
from diffusion.data.labels import conditional, unconditional
from diffusion.data.text_source import measure_bytes_per_token
from diffusion.errors import UserError, require_choice, require_count
from diffusion.trained.assembly import build_data
from diffusion.trained.stored import Stored
from diffusion.trained.targets import build
from diffusion.training.folder import Config

# None is the run's own data. A path, or options of the data section, is read as the run's data was.
DataChoice = str | os.PathLike[str] | Mapping[str, Any] | Data | None
_ORIGIN_KEYS = ("path", "val_path", "test_path", "hub", "hub_config", "hub_splits")
_FILE_KEYS = ("field", "encoding", "channels_last", "flip")  # they describe the run's files, and not the model
_MODEL_KEYS = ("tokenizer", "vocab_size", "levels", "score_special")


@dataclass(frozen=True)
class HeldOut:
    data: Data  # whose only split is "test"
    indices: Sequence[int]
    split_name: str  # "all" for data that has no splits
    options: Config  # of the data section
    is_training_data: bool

    @cached_property
    def hashes(self) -> list[str]:
        return example_hashes(self.data.splits["test"], self.indices)


def choose_examples(
    stored: Stored, choice: DataChoice, split: str | None, limit: int | None, for_fitting: bool
) -> HeldOut:
    """Unless a split is named, scoring takes the last of train, val and test, and fitting the one before it."""
    if limit is not None:
        require_count("limit", limit)
    data, options, is_own = _read(stored, choice)
    if data.is_text:
        _require_takes_length(stored, data.shape[0])
    names = {name: name for name in data.splits} if len(data.splits) > 1 else {"all": "train"}
    ordered = [name for name in ("all", "train", "val", "test") if name in names]
    split = split or ordered[-2:][0 if for_fitting else -1]
    require_choice("split, for this data,", split, names)
    examples = data.splits[names[split]]
    indices, size = spread_over(examples, limit), data.bytes_per_token.get(names[split])
    if size and data.tokenizer and len(indices) < len(examples):
        size = measure_bytes_per_token(examples, indices, data.tokenizer)
    data = replace(data, splits={"test": examples}, bytes_per_token={"test": size} if size else {})
    is_trained_on = (is_own or data.fingerprint == stored.form.fingerprint) and split in ("train", "all")
    return HeldOut(data, indices, split, options, is_trained_on)


def _read(stored: Stored, choice: DataChoice) -> tuple[Data, Config, bool]:
    if isinstance(choice, Data):
        return _in_the_models_terms(choice, stored.form), {}, False
    given = {"path": os.fspath(choice)} if isinstance(choice, str | os.PathLike) else dict(choice or {})
    for key in given.keys() & set(_MODEL_KEYS):
        raise UserError(f"data.{key} belongs to the model, and cannot be changed. Leave it out.")
    tokenizer = stored.form.tokenizer.to_json() if stored.form.tokenizer else None
    if given.keys() & {"path", "hub"}:
        options = _options_for_other_data(stored) | given
        data = build("data", options | ({"tokenizer": tokenizer} if tokenizer else {}))
        return _in_the_models_terms(data, stored.form), options, False
    if "_target_" not in stored.config["data"]:
        raise UserError("A pretrained model has no data of its own. Give data.path=PATH.")
    options = stored.config["data"] | given
    try:
        data = build_data(stored.config | {"data": options}, tokenizer)
    except UserError as error:
        raise UserError(f"The run's own data cannot be read. {error} To score other data, give data.path=.") from error
    if not given and data.fingerprint != stored.form.fingerprint:
        raise UserError(
            f"The run's data ({options.get('path') or 'built in'}) has changed since it was trained, so its held-out "
            f"part is no longer known. Restore it, or name the data to score with data.path=."
        )
    _require_same_form(data, stored.form)
    return data, options, True


def _options_for_other_data(stored: Stored) -> Config:
    form, own = stored.form, stored.config["data"]
    target = f"diffusion.data.{'text' if form.is_text else 'images'}"
    inherited = own if own.get("_target_", target) == target else {}
    options = {key: value for key, value in inherited.items() if key not in (*_ORIGIN_KEYS, *_FILE_KEYS, "tokenizer")}
    if form.is_text:
        options |= {"length": form.shape[0], "vocab_size": None if form.tokenizer else form.levels}
        options |= {"field": own["field"]} if own.get("prompt_field") else {}
    else:
        options["levels"] = form.levels
    return options | {"_target_": target, "val_fraction": 0}


def _in_the_models_terms(data: Data, form: Data) -> Data:
    _require_same_form(data, form)
    if form.levels is None:
        data = restandardised(data, form.mean, form.scale)
    return conditional(data, form.classes) if form.classes else unconditional(data)


def _require_takes_length(stored: Stored, length: int) -> None:
    model, own = stored.config["model"], stored.form.shape[0]
    if model["_target_"].endswith("UNet") and length != own:
        raise UserError(f"A U-Net takes only the length that it was trained on: data.length={own}.")
    longest = model.get("longest") or (own if model.get("absolute_positions", True) else length)
    if length > longest:
        raise UserError(f"data.length must be at most {longest:,}, since the model has no further positions.")


def _require_same_form(data: Data, form: Data) -> None:
    def kind(one: Data) -> str:
        return "real values" if one.levels is None else f"{one.levels:,} {'tokens' if one.is_text else 'levels'}"

    if (data.levels, data.is_text) != (form.levels, form.is_text):
        raise UserError(f"The model is of {kind(form)}, but the data holds {kind(data)}. Save it as the model's was.")
    if not form.is_text and data.shape != form.shape:
        size = (
            f"data.size=[{form.shape[1]},{form.shape[2]}] resizes image files" if len(form.shape) == 3 else "Convert it"
        )
        raise UserError(
            f"The model takes examples of shape {form.shape}, but the data has {data.shape}. {size}; "
            f"the figure is then of the changed data."
        )

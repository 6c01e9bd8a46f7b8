"""Going on with the run that is in a folder: which settings it keeps, and which changes it refuses."""

import copy
import os
import warnings
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

from diffusion.core.errors import UserError
from diffusion.runs.checkpoint import Checkpoint
from diffusion.runs.config import OBJECT, SECTIONS, Config
from diffusion.runs.folder import RunFolder

# These leave what is learned as it is, but for rounding. The data may move, since its fingerprint must still match.
FREE_KEYS = (
    "run_dir",
    "logger",
    "callbacks",
    "choices",
    "trainer.max_steps",
    "trainer.max_time",
    "trainer.max_epochs",
    "trainer.patience",
    "trainer.keep_checkpoints",
    "trainer.profile",
    "trainer.accelerator",
    "trainer.devices",
    "trainer.accumulation",
    "trainer.device_batch_size",
    "trainer.shard",
    "trainer.precision",
    "trainer.workers",
    "trainer.compile",
    "trainer.log_every",
    "trainer.val_every",
    "trainer.checkpoint_every",
    "trainer.samples",
    "trainer.val_answers",
    "trainer.sample_steps",
    "trainer.quality_samples",
    "trainer.quality_network",
    "model.activation_checkpointing",
    "model.channels_last",
    "data.path",
    "data.val_path",
    "data.test_path",
)
_UNSET = "(not set)"
# What tells one choice of a group from another, for runs of format 1, which did not store their choices.
_MARKS = ("_target_", "objective", "weighting", "hub")


def _what(section: Config) -> Any:
    return section.get("_target_", section.get(OBJECT))


def differences(old: Any, new: Any, key: str = "", free: Collection[str] = FREE_KEYS) -> Iterator[str]:
    if key in free:
        return
    if isinstance(old, dict) and isinstance(new, dict) and _what(old) == _what(new):
        for name in old | new:
            yield from differences(old.get(name, _UNSET), new.get(name, _UNSET), f"{key}.{name}".lstrip("."), free)
    elif isinstance(old, dict) and isinstance(new, dict):
        yield f"{key}: {_what(old)} -> {_what(new)}"
    elif old != new:
        yield f"{key}: {old!s:.80} -> {new!s:.80}"


def _is_the_runs_choice(group: str, stored: Config, composed: Config) -> bool:
    if group in stored["choices"]:
        return stored["choices"][group] == composed["choices"][group]
    section = group if group in SECTIONS else "data"
    is_marked_alike = all(stored[section].get(mark) == composed[section].get(mark) for mark in _MARKS)
    return is_marked_alike and stored.get("family") == composed.get("family")


def _copy_typed(key: str, composed: Config, result: Config) -> None:
    section, _, rest = key.partition(".")
    name = rest.partition(".")[0]
    if section not in SECTIONS or not name:
        source, target, name = composed, result, section
    elif name not in result[section] and _what(result[section]) != _what(composed[section]):
        source, target, name = composed, result, section  # a key of another class than the run's
    else:
        source, target = composed[section], result[section]
    if name not in source:
        target.pop(name, None)
    elif not (isinstance(source[name], str) and target.get(name) == str(Path(source[name]).expanduser().absolute())):
        target[name] = source[name]  # unless it is the stored path, whose file has since gone


def continued(stored: Config, composed: Config, typed_keys: Collection[str]) -> Config:
    """The stored config with what was typed, so that a repeated command outlives a change of the defaults."""
    result = copy.deepcopy(stored) | {"run_dir": composed["run_dir"]}
    for group in composed["choices"].keys() & set(typed_keys):
        if not _is_the_runs_choice(group, stored, composed):
            if group not in SECTIONS:
                return composed  # another experiment, which is compared as a whole
            result[group], result["choices"][group] = composed[group], composed["choices"][group]
    for key in typed_keys:
        if key not in composed["choices"]:
            _copy_typed(key, composed, result)
    _keep_logs_private(result["logger"], composed["logger"])
    return result


def _keep_logs_private(stored: Config, own: Config) -> None:
    """The run may be somebody else's, so its config alone sends nothing anywhere."""
    if "mode" in stored:
        own = own if _what(own) == _what(stored) else {}
        mode = own.get("mode", "offline")
        is_asked_for = mode != "offline" or "WANDB_MODE" in os.environ
        if stored["mode"] == "online" and not is_asked_for:
            warnings.warn("The run goes on with wandb offline. Add logger.mode=online to upload.", stacklevel=1)
        stored.update(mode=mode if stored["mode"] == "online" or is_asked_for else stored["mode"])
    if "entity" in stored:
        stored["entity"] = own.get("entity")


def warn_of_kept_settings(config: Config, composed: Config) -> None:
    """An edit of a YAML file has no effect on an existing run, and that must not pass in silence."""
    kept = differences(config, composed, free=("run_dir", "logger", "choices", "pretrained", "init"))
    if not config["pretrained"] and (changes := [change for change in kept if _UNSET not in change]):
        warnings.warn(
            f"The run keeps its stored settings for keys that were not typed (stored -> config files): "
            f"{'; '.join(changes):.600}.",
            stacklevel=1,
        )


def require_same_chain(path: Path, stored: Config, sections: Config) -> None:
    """A loss object that is made again must be the one that was trained with, but for what it trains on."""
    free = ("loss.objective", "loss.is_weighted")
    changes = [one for name in ("schedule", "loss") for one in differences(stored[name], sections[name], name, free)]
    if OBJECT in stored["loss"] and changes:
        raise UserError(f"The loss is not the one that {path} was trained with: {'; '.join(changes)}.")


def require_same_config(folder: RunFolder, stored: Config, config: Config) -> None:
    if changes := list(differences(stored, config)):
        raise UserError(
            f"{folder.path} holds a run with other settings, and is left as it is:\n  "
            + "\n  ".join(changes)
            + "\nUndo these changes to go on with it, or choose another run_dir."
        )


def require_continuable(folder: RunFolder, checkpoint: Checkpoint, config: Config, fingerprint: str) -> None:
    require_same_config(folder, checkpoint["config"], config)
    if checkpoint["data"]["fingerprint"] != fingerprint:
        then, now = (source["data"].get("path") or "built in" for source in (checkpoint["config"], config))
        place = f"({now})" if then == now else f"(data.path: {then} -> {now})"
        raise UserError(
            f"The data {place} or its tokenizer has changed since {folder.path} was trained: its fingerprint was "
            f"{checkpoint['data']['fingerprint']} and is {fingerprint}. Restore it, or choose another run_dir."
        )

"""A run's config: resolved, in plain types, and with every key that this release reads."""

import copy
from importlib.resources import files
from pathlib import Path
from typing import Any

import yaml

from diffusion.core.errors import did_you_mean

Config = dict[str, Any]
SECTIONS = ("data", "schedule", "loss", "model", "optimizer", "trainer", "logger")
TOP_KEYS = ("seed", "conditional", "pretrained", "lora", "init", "callbacks")
OBJECT = "_object_"  # in place of _target_: the part was a Python object of this class, which is never imported
CONFIGS = Path(str(files("diffusion.configs")))

# Each key that an earlier release lacked, with the value that does what that release did.
_FILL_INS: Config = {
    "init": None,
    "lora": None,
    "callbacks": {},
    "choices": {},
    "trainer": {
        "max_time": None,
        "max_epochs": None,
        "patience": None,
        "keep_checkpoints": 0,
        "profile": False,
        "val_answers": 0,
        "val_draws": "index",
        "device_batch_size": None,
        "quality_samples": 0,
        "quality_network": "facebook/dinov2-small",
        "shard": False,
    },
}
_OF_U_NETS: Config = {"signals_as_images": True, "channels_last": False}
_FILL_INS_BY_TARGET: dict[str, Config] = {
    "diffusion.data.text": {"format": None, "split_by_name": None, "end_token": False},
    "diffusion.models.masked.Transformer": {"activation": "relu", "convolutions": [], "expansion": 4, "ngrams": 1},
    "diffusion.models.masked.UNet": _OF_U_NETS,
    "diffusion.models.gaussian.UNet": _OF_U_NETS
    | {"bayes_head": False, "bayes_correction": False, "fourier_features": [], "norm_groups": None}
    | {"edge_features": False, "middle_attention": True, "smooth_time": False},
    "diffusion.models.gaussian.Transformer": {"bayes_head": False},
    "diffusion.gaussian.GaussianLoss": {
        "decoder": None,
        "clip_in_training": True,
        "learn_ends": False,
        "follow_risk": False,
        "favour_coarse_noise": False,
    },
    "diffusion.training.muon": {"volumes": False},
    "diffusion.masked.MaskedLoss": {"block_size": None},
    "diffusion.data.images": dict.fromkeys(
        ("shape", "label_field", "columns", "one_per_file", "bits", "encoding", "split_by_name")
    ),
}


def filled_in(config: Config) -> Config:
    result = dict(config)
    for section in SECTIONS:
        if isinstance(node := result.get(section), dict):
            further = copy.deepcopy(_FILL_INS_BY_TARGET.get(str(node.get("_target_")), {}))
            result[section] = node | {name: one for name, one in further.items() if name not in node}
    for key, value in copy.deepcopy(_FILL_INS).items():
        if key not in SECTIONS:
            result.setdefault(key, value)
        elif isinstance(result.get(key), dict):
            result[key] = result[key] | {name: one for name, one in value.items() if name not in result[key]}
    return result


def shipped_keys() -> list[str]:
    keys = {"experiment"}
    for path in CONFIGS.rglob("*.yaml"):
        text = path.read_text(encoding="utf-8")
        content: Config = yaml.safe_load(text) or {}
        if path.parent != CONFIGS and "@package _global_" not in text:
            content = {path.relative_to(CONFIGS).parts[0]: content}
        for name, value in content.items():
            keys |= {name, *(f"{name}.{key}" for key in (value if isinstance(value, dict) else ()))}
    return sorted(key for key in keys if not key.startswith("hydra"))


def suggest_key(key: str, known: list[str]) -> str:
    """The same name in another section, or else the closest of `known`."""
    section, _, name = key.rpartition(".")
    elsewhere = [one for one in shipped_keys() if one.rpartition(".")[2] == name and one.rpartition(".")[0] != section]
    return f" Did you mean {' or '.join(elsewhere)}?" if elsewhere else did_you_mean(key, known)

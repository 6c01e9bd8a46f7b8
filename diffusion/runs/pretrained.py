"""Other people's models, by hub name or folder: what they are in our terms, or why they cannot be."""

import copy
import json
import warnings
from typing import Any

import torch

from diffusion.core.errors import UserError
from diffusion.data.dataset import Data
from diffusion.gaussian.diffusers_scheduler import PREDICTION_NAMES
from diffusion.runs.hub_files import Pretrained, model_json, network_config, refusal
from diffusion.runs.language_models import CAUSAL, MASKED, describe_language_model
from diffusion.support.libraries import loading, quiet_library

DIFFUSERS_UNET = "diffusion.models.pretrained.DiffusersUNet"
WRAPPERS = (DIFFUSERS_UNET, MASKED, CAUSAL)
_VARIANCES = {
    "fixed_small": "posterior",
    "fixed_small_log": "posterior",
    "fixed_large": "beta",
    "learned_range": "learned",
}
_SCHEDULERS = ("DDPMScheduler", "DDIMScheduler")
_REQUIRED_OF_SCHEDULER = {"thresholding": False, "rescale_betas_zero_snr": False}
_REQUIRED_OF_UNET = {"class_embed_type": None, "num_class_embeds": None}


def describe(name: str) -> Pretrained:
    config, _ = network_config(name)
    if "_class_name" not in config and "model_type" not in config:
        raise UserError(f"{name} is neither a diffusers nor a transformers model. For an export, use run={name}.")
    with loading(name):
        return _describe_ddpm(name, config) if "_class_name" in config else describe_language_model(name, config)


def _describe_ddpm(name: str, network: dict[str, Any]) -> Pretrained:
    pipeline, _ = model_json(name, "model_index.json") or ({}, "")
    if pipeline.get("_class_name", "DDPMPipeline") not in ("DDPMPipeline", "DDIMPipeline"):
        raise refusal(name, f"it is a {pipeline['_class_name']}, and not a DDPMPipeline on pixels")
    if network["_class_name"] != "UNet2DModel":
        raise refusal(name, f"its network is a {network['_class_name']}, and not a UNet2DModel")
    if (found := model_json(name, "scheduler_config.json", "scheduler/scheduler_config.json")) is None:
        raise UserError(f"{name} has no scheduler_config.json. Save the whole pipeline, or its scheduler beside it.")
    if (kind := found[0].get("_class_name")) not in _SCHEDULERS:
        raise refusal(name, f"its scheduler is a {kind}, and not a {' or '.join(_SCHEDULERS)}")

    diffusers = quiet_library("diffusers", name)
    scheduler = diffusers.DDPMScheduler.from_config(found[0])
    with torch.device("meta"):
        architecture = diffusers.UNet2DModel.from_config(network).config
    options = scheduler.config
    required = _REQUIRED_OF_SCHEDULER | ({"clip_sample_range": 1.0} if options.clip_sample else {})
    for given, wishes in ((options, required), (architecture, _REQUIRED_OF_UNET)):
        if unmet := [key for key, wish in wishes.items() if given[key] != wish]:
            raise refusal(name, f"it has {unmet[0]}={given[unmet[0]]}")
    for key, known in (("prediction_type", PREDICTION_NAMES), ("variance_type", _VARIANCES)):
        if options[key] not in known:
            raise refusal(name, f"its scheduler has {key}={options[key]}")
    if architecture.time_embedding_type == "fourier" or architecture.sample_size is None:
        raise refusal(name, "its network has time_embedding_type=fourier, or no sample_size")
    variance, channels, size = _VARIANCES[options.variance_type], architecture.in_channels, architecture.sample_size
    if architecture.out_channels != channels * (1 + (variance == "learned")):
        raise refusal(
            name, f"out_channels={architecture.out_channels} does not suit variance_type={options.variance_type}"
        )

    settings = json.loads(json.dumps({key: value for key, value in architecture.items() if not key.startswith("_")}))
    sections = {
        "family": "gaussian",
        "schedule": {"_target_": "diffusion.gaussian.GaussianSchedule", "betas": scheduler.betas.tolist()},
        "loss": {
            "_target_": "diffusion.gaussian.GaussianLoss",
            "prediction": PREDICTION_NAMES[options.prediction_type],
            "variance": variance,
            # The DDPM paper's σ_1² = β̃_2. diffusers itself adds no noise at the last step.
            "decoder_variance": None if variance == "learned" else "posterior",
            "clip": bool(options.clip_sample),
        },
        "model": {"_target_": DIFFUSERS_UNET, "architecture": settings, "steps": len(scheduler.betas)},
        "data": {},
    }
    return Pretrained(sections, Data({}, (channels, *((size, size) if isinstance(size, int) else size)), 256, ""))


def load_weights(name: str, denoiser: Any) -> None:
    """Into a wrapper that was built from `describe(name)`. Weights that the files lack are an error, never random."""
    config, subfolder = network_config(name)
    options: dict[str, Any]
    with loading(name):
        if "_class_name" in config:
            loader, options = quiet_library("diffusers", name).UNet2DModel, {"low_cpu_mem_usage": False}
        else:
            loader, options = denoiser.auto_class, {"trust_remote_code": False, "dtype": torch.float32}
            quiet_library("transformers", name)
            options["config"] = copy.deepcopy(denoiser.inner.config)  # which names no code
        network, report = loader.from_pretrained(name, subfolder=subfolder, output_loading_info=True, **options)
    if missing := sorted(report["missing_keys"]):
        raise refusal(name, f"its files lack {len(missing)} of the network's weights, such as {missing[0]}")
    if unused := sorted(report["unexpected_keys"]):
        warnings.warn(
            f"{name} has {len(unused)} weight(s) that its network has no place for: {', '.join(unused):.300}. They are "
            f"left out. Unless they belong to a head for another task, the bound is not that of the saved model.",
            stacklevel=2,
        )
    (denoiser.network.load_state_dict if "_class_name" in config else denoiser.load_pretrained)(network.state_dict())

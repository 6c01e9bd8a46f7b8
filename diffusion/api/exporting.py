"""Choosing an export's format."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from diffusion.core.errors import UserError, require_choice
from diffusion.core.process import Process
from diffusion.runs.blueprint import Blueprint
from diffusion.runs.diffusers_export import write_for_diffusers
from diffusion.runs.export import write_export
from diffusion.runs.transformers_export import write_for_transformers

_WRITERS = {"diffusion": write_export, "transformers": write_for_transformers, "diffusers": write_for_diffusers}


def export_model(folder: Path, denoiser: Any, loss: Process, blueprint: Blueprint, format: str, merge: bool) -> None:
    require_choice("format", format, _WRITERS)
    if merge:
        if not getattr(denoiser, "has_adapters", False):
            raise UserError("merge adds LoRA adapters into the weights, and this model has none. Leave it out.")
        model = {key: value for key, value in blueprint.config["model"].items() if key not in ("lora", "base")}
        denoiser, blueprint = (
            denoiser.merged(),
            replace(blueprint, config=blueprint.config | {"model": model, "lora": None}),
        )
    _WRITERS[format](folder, denoiser, loss, blueprint)

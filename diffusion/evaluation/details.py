"""What stands beside a score: the settings that repeat it, each example's row, and the caveats."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from diffusion import __version__
from diffusion.core.abilities import Columns
from diffusion.core.errors import UserError
from diffusion.core.process import Process
from diffusion.data.cache import digest
from diffusion.data.dataset import Data, Split
from diffusion.data.identity import content_fingerprint, example_hashes
from diffusion.data.labels import example_classes
from diffusion.data.names import example_ids
from diffusion.evaluation.estimate import Estimate
from diffusion.evaluation.fit import Fit
from diffusion.evaluation.held_out import WHOLE, HeldOut
from diffusion.evaluation.score import Table
from diffusion.runs.blueprint import Blueprint


def model_settings(blueprint: Blueprint, loss: Process, changes: dict[str, Any]) -> dict[str, Any]:
    settings = {"package_version": __version__, "torch_version": str(torch.__version__), "precision": "float32"}
    settings |= {key: value for key, value in blueprint.origin.items() if key != "selected_on"}
    schedule = {
        key: f"{len(value):,} values with the hash {digest(value)}"
        if isinstance(value, list) and len(value) > 20
        else value
        for key, value in blueprint.config["schedule"].items()
    }
    steps = loss.steps or "continuous"
    if changes.keys() & {"steps", "fitted"}:
        schedule = {"fitted" if "fitted" in changes else "evenly_spaced": steps, "from": schedule}
    described = {"family": blueprint.config["family"], "schedule": schedule, "steps": steps, "changes": changes}
    return settings | described | loss.settings()


def _set_options(chosen: HeldOut) -> dict[str, Any]:
    return {key: value for key, value in chosen.options.items() if value is not None}


def data_settings(blueprint: Blueprint, chosen: HeldOut) -> dict[str, Any]:
    data = chosen.data
    settings = {
        "data": _set_options(chosen),
        "data_fingerprint": content_fingerprint(data, "test", chosen.indices),
        "split": chosen.split_name,
        "shape": list(data.shape),
        "levels": data.levels,
        "conditional_on": list(data.conditions),
    }
    if data.is_text:
        settings |= {"length": data.shape[0], "includes_length": data.end_token is not None}
    if data.tokenizer is not None:
        settings["tokenizer"] = blueprint.config["data"].get("tokenizer") or "bytes"
        settings["tokenizer_hash"] = digest(data.tokenizer.to_json())
    return settings


def example_rows(data: Data, split: Split, indices: Sequence[int], columns: Tensor, further: Columns) -> Table:
    """Nats for each example, in the data's own units."""
    prior, steps, decoder, simple, dims = columns.T
    decoder = decoder + dims * data.log_scale
    nelbo = prior + steps + decoder
    numbers = {"dims": dims.long(), "bits_per_dim": nelbo / dims / math.log(2), "nelbo": nelbo}
    numbers |= {"prior": prior, "steps": steps, "decoder": decoder, "l_simple": simple / dims} | further
    table: dict[str, Sequence[Any]] = {"example": indices, "hash": example_hashes(split, indices)}
    table |= {name: column.tolist() for name, column in numbers.items()} | {"id": example_ids(split, indices)}
    table |= {"class": classes} if (classes := example_classes(split, indices)) else {}
    return [dict(zip(table, row, strict=True)) for row in zip(*table.values(), strict=True)]


def error_columns(estimate: Estimate) -> Columns:
    """One replicate shows no error."""
    if estimate.draw_errors is None:
        return {"nelbo_se": torch.full((len(estimate.columns),), math.nan)}
    return {"nelbo_se": estimate.draw_errors, "nelbo_se_draws": estimate.draw_errors}


def maps_in_units(data: Data, estimate: Estimate) -> NDArray | None:
    if estimate.maps is None:
        return None
    return estimate.maps.numpy() + (0 if data.scale is None else np.log(data.scale).astype(np.float32))


def fit_settings(chosen: HeldOut, passes: int, seed: int) -> dict[str, Any]:
    data = {"data": _set_options(chosen), "split": chosen.split_name, "source": chosen.source, "part": chosen.part}
    return data | {"limit": len(chosen.indices), "passes": passes, "seed": seed}


def fit_overlap_notes(fit: Fit | None, chosen: HeldOut) -> list[str]:
    """A few shared examples are the data's own copies. Many mean that it is the same data."""
    if fit is None:
        return []
    shared, parts = set(fit.examples) & set(chosen.hashes), {fit.settings["part"], chosen.part}
    is_same_source = chosen.source == fit.settings["source"] != "" and (len(parts) == 1 or WHOLE in parts)
    if is_same_source or len(shared) > len(set(fit.examples)) / 2:
        raise UserError(
            "The fit was made on the data that is to be scored, which would flatter the bound. "
            "Fit on other data, with fit.path= or fit.split=."
        )
    return [f"{len(shared):,} of the scored examples were also fitted on."] if shared else []


def caveats(blueprint: Blueprint, chosen: HeldOut) -> list[str]:
    data, notes = chosen.data, []
    if chosen.is_training_data:
        notes.append("The model was trained on these examples, or on most of them, so this is not a held-out figure.")
    if (selected_on := blueprint.origin.get("selected_on")) and selected_on == content_fingerprint(data, "test"):
        notes.append("This split also selected the weights (best.ckpt), which flatters the figure.")
    if data.bound_note:
        notes.append(data.bound_note)
    if data.tokenizer is not None and not data.bytes_per_token:
        notes.append("There is no bits/byte, since the tokens do not give the text back exactly.")
    if data.levels is None:
        notes.append("The figure is of a density in the data's own units, and is not comparable with true bits.")
    return notes

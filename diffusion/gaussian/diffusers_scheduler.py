"""A chain in the terms of diffusers' DDPMScheduler."""

import warnings
from typing import Any

from diffusion.gaussian.schedule import GaussianSchedule

PREDICTION_NAMES = {"epsilon": "epsilon", "sample": "x0", "v_prediction": "v"}  # theirs to ours
_VARIANCE_TYPES = {"posterior": "fixed_small", "beta": "fixed_large", "learned": "learned_range"}


def scheduler_config(schedule: GaussianSchedule, prediction: str, variance: str, clip: bool) -> dict[str, Any]:
    if variance not in _VARIANCE_TYPES:
        kind = "list of variances" if variance == "given" else f"variance={variance}"
        warnings.warn(f"diffusers takes no {kind}, so its scheduler will use the posterior's.", stacklevel=2)
    return {
        "_class_name": "DDPMScheduler",
        "num_train_timesteps": schedule.steps,
        "prediction_type": next(theirs for theirs, ours in PREDICTION_NAMES.items() if ours == prediction),
        "variance_type": _VARIANCE_TYPES.get(variance, "fixed_small"),
        "clip_sample": clip,
        "timestep_spacing": "trailing",  # so that fewer steps still start from pure noise
        "trained_betas": schedule.beta.tolist(),
    }

"""A better schedule, path or variances for a network that stays as it is, and the file that keeps them."""

import os
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import torch

from diffusion.errors import UserError, first_line
from diffusion.evaluation.curves import measure_count_curve, measure_decoder_variance, measure_gaussian_risk
from diffusion.evaluation.estimate import Scorer
from diffusion.gaussian.fitting import best_path, require_searchable
from diffusion.gaussian.loss import GaussianLoss
from diffusion.gaussian.variance import best_variances
from diffusion.masked.curve import require_fitted_steps
from diffusion.masked.loss import MaskedLoss
from diffusion.masked.schedule import MaskedSchedule
from diffusion.support.storage import read_json, require_readable_version, write_json

FORMAT_VERSION = 1


@dataclass(frozen=True)
class Fit:
    """What `Model.fit` found. `Model.using(fitted=...)` takes it, or the file that `save` writes."""

    weights_hash: str
    examples: list[str]  # the hashes of those that it was fitted on
    settings: dict[str, Any]  # its data and budget
    alphas: list[float] | None = None  # masked
    path: list[int] | None = None  # Gaussian: the steps that are kept, counted from 1
    variances: list[float] | None = None  # one for each of them
    clip: bool | None = None

    def save(self, file: str | os.PathLike[str]) -> None:
        write_json(Path(file), {"format_version": FORMAT_VERSION, **asdict(self)})

    def applied_to(self, loss: MaskedLoss | GaussianLoss) -> MaskedLoss | GaussianLoss:
        if isinstance(loss, MaskedLoss):
            return MaskedLoss(MaskedSchedule(self.alphas or []), loss.vocab_size, chunk_size=loss.chunk_size)
        return loss.changed(torch.tensor(self.path or [], dtype=torch.long) - 1, self.variances or [], clip=self.clip)


def read_fit(given: str | os.PathLike[str]) -> Fit:
    """From a fit.json, or the folder that has one."""
    file = Path(given).expanduser()
    file = file / "fit.json" if file.is_dir() else file
    content = read_json(file, "a fit")
    require_readable_version(file, content.pop("format_version", None), FORMAT_VERSION)
    try:
        return Fit(**content)
    except TypeError as error:
        raise UserError(f"{file} is not a fit.json of this package ({first_line(error)}).") from error


def require_fittable(loss: MaskedLoss | GaussianLoss, steps: int | None) -> None:
    if isinstance(loss, GaussianLoss):
        require_searchable(loss.schedule, loss.schedule.steps if steps is None else steps)
    elif steps is None:
        raise UserError("With many steps every masking schedule gives the same bound. Say how many, such as steps=16.")
    else:
        require_fitted_steps(steps)


def fitted_values(scorer: Scorer, loss: MaskedLoss | GaussianLoss, steps: int | None, passes: int) -> dict[str, Any]:
    if isinstance(loss, MaskedLoss):
        curve = measure_count_curve(scorer, loss.vocab_size, passes)
        return {"alphas": curve.best_schedule(steps or 1).alpha.tolist()}
    risk = measure_gaussian_risk(scorer, loss, passes)
    path = best_path(loss.schedule, risk, steps or loss.schedule.steps)
    variances = best_variances(loss.schedule.along(path), risk[path])
    if loss.levels is not None:
        variances[0] = measure_decoder_variance(scorer, loss, loss.levels)
    return {"path": (path + 1).tolist(), "variances": variances.tolist(), "clip": loss.clip}

"""A few quick samples at each validation, to see what a run has learned."""

import math
import warnings
from pathlib import Path

import torch

from diffusion.data.dataset import Data
from diffusion.denoiser import Denoiser
from diffusion.errors import UserError
from diffusion.gaussian.loss import GaussianLoss
from diffusion.masked.loss import MaskedLoss
from diffusion.sampling.files import as_one_text
from diffusion.sampling.generate import generate
from diffusion.sampling.pictures import overview, save_picture
from diffusion.sampling.request import SampleRequest
from diffusion.support.storage import write_text
from diffusion.training.settings import TrainerSettings

_VECTORS_FOR_ONE_IMAGE = 32  # a scatter needs more points than a grid has pictures


def write_preview(
    folder: Path,
    step: int,
    denoiser: Denoiser,
    loss: object,
    data: Data,
    settings: TrainerSettings,
    device: torch.device,
) -> Path | None:
    """The file, if there is one. The seed is fixed, so a run's previews show the same noise getting better."""
    if not settings.samples or not isinstance(loss, MaskedLoss | GaussianLoss):
        return None
    steps = min(settings.sample_steps, getattr(loss.schedule, "steps", settings.sample_steps))
    n = settings.samples * (_VECTORS_FOR_ONE_IMAGE if data.levels is None and math.prod(data.shape) <= 16 else 1)
    try:
        (batch,) = generate(denoiser, loss.in_steps(steps), data, device, SampleRequest(n), n, quiet=True)
    except UserError as error:
        warnings.warn(f"No samples at step {step}: {error}", stacklevel=1)
        return None
    file = folder / f"step-{step:08}.{'txt' if data.is_text else 'png'}"
    if not data.is_text:
        save_picture(file, overview(batch.values, data))
    else:
        texts = batch.values if data.tokenizer else [" ".join(map(str, row[row >= 0])) for row in batch.values]
        write_text(file, as_one_text(texts, data))
    return file

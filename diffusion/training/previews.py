"""Samples from a short chain at each validation: a few to look at, and more to measure."""

import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from diffusion.core.denoiser import accepts
from diffusion.core.errors import UserError
from diffusion.data.dataset import Data, some_conditions
from diffusion.data.kind import kind_of
from diffusion.evaluation.metrics import Metrics
from diffusion.sampling.generate import generate
from diffusion.sampling.picture_quality import PictureJudge
from diffusion.sampling.request import SampleRequest
from diffusion.support.hardware import exact_float32, inference_batch_size
from diffusion.training.learner import Learner


def _samples(learner: Learner, data: Data, n: int, batch_size: int) -> Iterator[Any]:
    """The seed is fixed, so a run's samples show the same noise getting better."""
    steps, process = learner.settings.sample_steps, learner.average.loss
    if accepts(process.using, "steps"):
        process = process.using(**{"steps": min(steps, process.steps or steps)})
    request = SampleRequest(n, conditions=some_conditions(data, data.splits["val"], n))
    for batch in generate(learner.average.denoiser, process, data, learner.device, request, batch_size, quiet=True):
        yield batch.values


@exact_float32()
def write_preview(stem: Path, learner: Learner, data: Data) -> Path | None:
    """The file, if there is one."""
    kind = kind_of(data)
    if not (n := learner.settings.samples * kind.preview_factor):
        return None
    try:
        (values,) = _samples(learner, data, n, n)
    except UserError as error:
        warnings.warn(f"No samples at step {learner.view.global_step}: {error}", stacklevel=1)
        return None
    return kind.show(stem, list(values))


@exact_float32()
def quality_metrics(judge: PictureJudge, learner: Learner, data: Data) -> Metrics:
    batch_size = inference_batch_size(data.shape, learner.module.loss, learner.device)
    try:
        return judge.metrics(_samples(learner, data, judge.n, batch_size), "val")
    except UserError as error:
        warnings.warn(f"No sample quality at step {learner.view.global_step}: {error}", stacklevel=1)
        return {}

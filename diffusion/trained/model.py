"""The object that `diffusion.load` returns."""

import os
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import nn

from diffusion.errors import UserError, require_choice, require_count
from diffusion.evaluation import gap
from diffusion.evaluation.curves import measure_count_curve, schedule_rows
from diffusion.evaluation.estimate import MAX_PASSES, Scorer, estimate, full_sum, passes_for
from diffusion.gaussian.loss import GaussianLoss
from diffusion.masked.loss import MaskedLoss
from diffusion.masked.schedule import NAMED_SCHEDULES
from diffusion.sampling.generate import Generated, generate
from diffusion.sampling.request import SampleRequest
from diffusion.trained import statement
from diffusion.trained.export import write_export
from diffusion.trained.fit import Fit, fitted_values, read_fit, require_fittable
from diffusion.trained.held_out import HeldOut, choose_examples
from diffusion.trained.reading import DataChoice
from diffusion.trained.score import Score
from diffusion.trained.stored import Stored
from diffusion.trained.targets import call
from diffusion.trained.weights import device_of, is_time_free, weights_hash
from diffusion.training.hardware import exact_float32, inference_batch_size


@dataclass(frozen=True)
class Model:
    """A network and the chain around it. docs/api.md lists what is public, and docs/likelihood.md what it means."""

    denoiser: nn.Module = field(repr=False)
    loss: MaskedLoss | GaussianLoss
    stored: Stored = field(repr=False)
    changes: dict[str, Any] = field(default_factory=dict)  # made by `using`
    fitted: Fit | None = field(default=None, repr=False)

    def using(
        self,
        *,
        steps: int | None = None,
        schedule: str | None = None,
        variance: str | None = None,
        decoder_variance: str | float | None = None,
        clip: bool | None = None,
        fitted: Fit | str | os.PathLike[str] | None = None,
    ) -> "Model":
        """The same network in another chain. That is another model, with its own bound and its own samples."""
        given = {"steps": steps, "schedule": schedule, "variance": variance, "decoder_variance": decoder_variance}
        changes = {name: value for name, value in (given | {"clip": clip}).items() if value is not None}
        if fitted is not None:
            return self._fitted(fitted, changes)
        loss = self.loss
        foreign = {"schedule"} if isinstance(loss, GaussianLoss) else {"variance", "decoder_variance", "clip"}
        for name in changes.keys() & foreign:
            raise UserError(f"{name} does not apply to a {self.stored.config['family']} model. Leave it out.")
        if isinstance(loss, GaussianLoss):
            loss = (loss if steps is None else loss.in_steps(steps)).changed(None, variance, decoder_variance, clip)
        elif schedule is not None:
            require_choice("schedule", schedule, NAMED_SCHEDULES)
            self._require_time_free("Another schedule")
            steps = getattr(loss.schedule, "steps", None) if steps is None else steps
            loss = MaskedLoss(NAMED_SCHEDULES[schedule](steps), loss.vocab_size, chunk_size=loss.chunk_size)
        elif steps is not None:
            loss = loss.in_steps(steps)
        return replace(self, loss=loss, changes=self.changes | changes)

    def _fitted(self, given: Fit | str | os.PathLike[str], changes: dict[str, Any]) -> "Model":
        for name in [*changes, *(self.changes.keys() & {"steps", "fitted"})]:
            raise UserError(f"A fit sets the whole chain, so it cannot be combined with {name}. Leave one out.")
        fit = given if isinstance(given, Fit) else read_fit(given)
        if fit.weights_hash != self.weights_hash:
            raise UserError("The fit was made for other weights. Use the same checkpoint, or fit again.")
        name = "fit.json" if isinstance(given, Fit) else str(Path(given).expanduser().absolute())
        return replace(self, loss=fit.applied_to(self.loss), changes={"fitted": name}, fitted=fit)

    def score(
        self,
        data: DataChoice = None,
        *,
        split: str | None = None,
        limit: int | None = None,
        passes: int | str = 10,
        target_error: float | None = None,
        exact: bool = False,
        paths: int | None = None,
        schedules: bool = False,
        seed: int = 0,
        batch_size: int | None = None,
    ) -> Score:
        """The bound and its terms on held-out data, by default the run's test split or else its validation split."""
        self.require_scorable(passes, target_error, exact, paths, schedules)
        loss, chosen = self.loss, self.examples(data, split, limit)
        scorer = self._scorer(chosen, seed, batch_size)
        notes = statement.caveats(self.stored, chosen) + statement.fit_overlap_notes(self.fitted, chosen)
        further: gap.Columns = {}
        with exact_float32():
            if exact and isinstance(loss, MaskedLoss):
                gap.require_short_examples(scorer, loss, self._is_time_free)
                further |= gap.exact_columns(scorer, loss, self._is_time_free)
            if paths and isinstance(loss, MaskedLoss):
                further |= gap.importance_weighted_columns(scorer, loss, paths)
            budget = passes if target_error is None else passes_for(scorer, loss, target_error)
            dims = int(np.prod(chosen.data.shape))
            result = full_sum(scorer, loss, dims) if isinstance(budget, str) else estimate(scorer, loss, budget)
            tables = {
                "examples": statement.example_rows(chosen, result, further),
                "risk_curve": result.profile.curve_rows(),
                "bits_by_step": result.profile.rows_by_step(),
                "bits_by_noise_level": result.profile.rows_by_noise_level(),
            }
            if schedules and isinstance(loss, MaskedLoss):
                tables["schedules"] = schedule_rows(measure_count_curve(scorer, loss.vocab_size, result.passes))
        if target_error is not None and (result.draws_error or 0) > target_error:
            notes.append(f"The error from the draws missed target_error={target_error}. Give more passes.")
        draws = {"limit": limit, "passes": result.passes, "full_sum": budget == "all", "paths": paths, "seed": seed}
        settings = self.settings() | statement.data_settings(self.stored, chosen) | draws
        return Score(
            result.metrics(chosen.data) | gap.gap_metrics(further, result.columns[:, 4]), settings, notes, tables
        )

    def require_scorable(
        self,
        passes: int | str,
        target_error: float | None,
        exact: bool = False,
        paths: int | None = None,
        schedules: bool = False,
    ) -> None:
        if passes != "all" and not (isinstance(passes, int) and 1 <= passes <= MAX_PASSES):
            raise UserError(f"passes must be 1 to {MAX_PASSES:,}, or all for the full sum; got {passes!r}.")
        if target_error is not None and (passes == "all" or not target_error > 0):
            raise UserError(f"target_error must be positive, and replaces passes; got {target_error}.")
        if paths is not None and not 1 <= paths <= MAX_PASSES:
            raise UserError(f"paths must be 1 to {MAX_PASSES:,}; got {paths}.")
        if isinstance(self.loss, GaussianLoss) and (exact or paths or schedules):
            raise UserError("exact, paths and schedules are for masked models, and this one is Gaussian.")
        if schedules:
            self._require_time_free("Reading every schedule's bound from one curve")

    def fit(
        self,
        data: DataChoice = None,
        *,
        steps: int | None = None,
        split: str | None = None,
        limit: int | None = 256,
        passes: int = 20,
        seed: int = 0,
        batch_size: int | None = None,
    ) -> Fit:
        """The best masking schedule of so many steps, or the best Gaussian variances and path.

        By default on the run's validation split if it also has a test split, and else on its training split.
        """
        require_count("fit.passes", passes)
        require_fittable(self.loss, steps)
        for name in self.changes.keys() & {"steps", "fitted"}:
            raise UserError(f"A fit starts from the model's own chain, and this one has {name} changed.")
        if isinstance(self.loss, MaskedLoss):
            self._require_time_free("Fitting a schedule")
        chosen = self.examples(data, split or self.examples(data, None, 1).other_split, limit)
        with exact_float32():
            values = fitted_values(self._scorer(chosen, seed, batch_size), self.loss, steps, passes)
        return Fit(self.weights_hash, chosen.hashes, statement.fit_settings(chosen, passes, seed), **values)

    def sample(self, n: int = 16, *, steps: int | None = None, **options: Any) -> list[str] | NDArray:
        """Strings, or an array of the data's own shape and values. docs/sampling.md lists the options."""
        if options.get("animation"):
            raise UserError("An animation is a file. Ask diffusion-sample for it.")
        batches = [batch.values for batch in self.using(steps=steps).generate(sample_request({"n": n, **options}))]
        return [text for batch in batches for text in batch] if self.stored.form.tokenizer else np.concatenate(batches)

    def generate(self, request: SampleRequest) -> Iterator[Generated]:
        batch_size = request.batch_size or inference_batch_size(self.stored.form.shape, self.loss, self.device)
        with exact_float32():
            yield from generate(self.denoiser, self.loss, self.stored.form, self.device, request, batch_size)

    def export(self, folder: str | os.PathLike[str]) -> None:
        """Write the weights as safetensors, with all else that `diffusion.load` needs."""
        if self.changes:
            raise UserError("An export holds the model as it was trained. Call using(...) after loading it.")
        write_export(Path(folder).expanduser(), self.denoiser, self.loss, self.stored)

    def examples(self, data: DataChoice, split: str | None, limit: int | None) -> HeldOut:
        return choose_examples(self.stored, data, split, limit)

    def settings(self) -> dict[str, Any]:
        settings = statement.model_settings(self.stored, self.loss, self.changes)
        settings |= {"device": self.device.type, "weights_hash": self.weights_hash}
        return settings | ({"fit": self.fitted.settings} if self.fitted else {})

    @property
    def device(self) -> torch.device:
        return device_of(self.denoiser)

    @property
    def weights_hash(self) -> str:
        """Never cached, since the caller may go on training `denoiser`."""
        return weights_hash(self.denoiser.state_dict())

    @cached_property
    def _is_time_free(self) -> bool:
        return is_time_free(self.denoiser, int(np.prod(self.stored.form.shape)), self.stored.form.levels or 0)

    def _require_time_free(self, purpose: str) -> None:
        if not self._is_time_free:
            raise UserError(f"{purpose} needs a denoiser that ignores t. Train with model.time_conditioning=false.")

    def _scorer(self, chosen: HeldOut, seed: int, batch_size: int | None) -> Scorer:
        if batch_size is None:
            batch_size = inference_batch_size(chosen.data.shape, self.loss, self.device)
        require_count("batch_size", batch_size)
        return Scorer(self.denoiser, chosen.data.splits["test"], chosen.indices, self.device, batch_size, seed)


def sample_request(options: dict[str, Any]) -> SampleRequest:
    return call("", SampleRequest, options)

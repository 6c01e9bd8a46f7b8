"""The object that `diffusion.load` returns."""

import math
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal

import numpy as np
import torch
from numpy.typing import NDArray
from torch import nn

from diffusion.api.exporting import export_model
from diffusion.core.abilities import Columns, ComparesSchedules, Fittable, HasLikelihood
from diffusion.core.batch import Batch
from diffusion.core.denoiser import accepts, require_time_free
from diffusion.core.errors import UserError, require_choice, require_count
from diffusion.core.process import Process
from diffusion.data.dataset import some_conditions
from diffusion.evaluation import details
from diffusion.evaluation.breakdown import class_rows
from diffusion.evaluation.estimate import MAX_PASSES, estimate, full_sum, passes_for
from diffusion.evaluation.fit import Fit, read_fit
from diffusion.evaluation.held_out import HeldOut, choose_examples
from diffusion.evaluation.metrics import Sums, gap_metrics
from diffusion.evaluation.model_data import DataChoice
from diffusion.evaluation.score import Score
from diffusion.evaluation.scorer import Scorer, ignores_time
from diffusion.runs.blueprint import Blueprint
from diffusion.runs.calling import call
from diffusion.runs.weights import Weights, device_of
from diffusion.sampling.generate import Generated, generate
from diffusion.sampling.picture_quality import DEFAULT_NETWORK, PictureJudge
from diffusion.sampling.request import SampleRequest
from diffusion.support.hardware import exact_float32, inference_batch_size


@dataclass(frozen=True)
class Model:
    """A network and the chain around it. docs/api.md lists what is public, and docs/likelihood.md what it means."""

    denoiser: nn.Module = field(repr=False)
    loss: Process
    blueprint: Blueprint = field(repr=False)
    changes: dict[str, Any] = field(default_factory=dict)  # made by `using`
    fitted: Fit | None = field(default=None, repr=False)

    def using(
        self,
        *,
        steps: int | Literal["continuous"] | None = None,
        schedule: str | None = None,
        variance: str | None = None,
        decoder_variance: str | float | None = None,
        clip: bool | None = None,
        fitted: Fit | str | os.PathLike[str] | None = None,
        **further: Any,
    ) -> "Model":
        """The same network in another chain. That is another model, with its own bound and its own samples."""
        given = {"steps": steps, "schedule": schedule, "variance": variance, "decoder_variance": decoder_variance}
        changes = {name: value for name, value in (given | {"clip": clip} | further).items() if value is not None}
        if fitted is not None:
            return self._fitted(fitted, changes)
        if unknown := [name for name in changes if not accepts(self.loss.using, name)]:
            raise self._unsuited(unknown[0])
        loss = self.loss.using(**changes)
        loss.require_can_use(self.denoiser)
        if schedule is not None:  # it changes what t means
            require_time_free(self.ignores_time(), "Another schedule")
        return replace(self, loss=loss, changes=self.changes | changes)

    def _fitted(self, given: Fit | str | os.PathLike[str], changes: dict[str, Any]) -> "Model":
        if others := [*changes, *(self.changes.keys() & {"steps", "fitted"})]:
            raise UserError(f"A fit sets the whole chain, so it cannot be combined with {others[0]}. Leave one out.")
        if not isinstance(self.loss, Fittable):
            raise self._unsuited("fitted")
        fit = given if isinstance(given, Fit) else read_fit(given)
        if fit.weights_hash != self.weights_hash:
            raise UserError("The fit was made for other weights. Use the same checkpoint, or fit again.")
        name = "fit.json" if isinstance(given, Fit) else str(Path(given).expanduser().absolute())
        return replace(self, loss=self.loss.with_fit(fit.chain), changes={"fitted": name}, fitted=fit)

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
        maps: bool = False,
        seed: int = 0,
        draws: str = "content",
        batch_size: int | None = None,
    ) -> Score:
        """The bound and its terms on held-out data, by default the run's test split or else its validation split."""
        self.require_scorable(passes, target_error, exact, paths, schedules)
        require_choice("draws", draws, ("content", "index"))
        loss, chosen = self.loss, self.examples(data, split, limit)
        scorer = replace(self._scorer(chosen, seed, batch_size), draws_by=draws)
        notes = details.caveats(self.blueprint, chosen) + details.fit_overlap_notes(self.fitted, chosen)
        further: Columns = {}
        with self.inference():
            scorer = replace(scorer, ignores_time=self.ignores_time(chosen)) if exact or paths else scorer
            if exact and isinstance(loss, HasLikelihood):
                further |= loss.exact_columns(scorer)
            if paths and isinstance(loss, HasLikelihood):
                further |= loss.importance_weighted_columns(scorer, paths)
            budget = passes if target_error is None else passes_for(scorer, loss, target_error)
            dims = math.prod(chosen.data.shape)
            if isinstance(budget, str):
                result = full_sum(scorer, loss, dims, maps)
            else:
                result = estimate(scorer, loss, budget, with_maps=maps)
            columns = details.error_columns(result) | further
            tables = {
                "examples": details.example_rows(chosen.data, scorer.split, chosen.indices, result.columns, columns),
                "risk_curve": result.profile.curve_rows(),
                "bits_by_step": result.profile.rows_by_step(),
                "bits_by_noise_level": result.profile.rows_by_noise_level(),
            }
            tables |= {"classes": rows} if (rows := class_rows(tables["examples"])) else {}
            if schedules and isinstance(loss, ComparesSchedules):
                tables["schedules"] = loss.schedule_rows(scorer, result.passes)
        if target_error is not None and (result.draws_error or 0) > target_error:
            notes.append(f"The error from the draws missed target_error={target_error}. Give more passes.")
        used = {"limit": limit, "passes": result.passes, "full_sum": budget == "all", "paths": paths, "seed": seed}
        settings = self.settings() | details.data_settings(self.blueprint, chosen) | used | {"draws": draws}
        metrics = result.metrics(chosen.data) | gap_metrics(further, Sums.of(result.columns).dims)
        return Score(metrics, settings, notes, tables, details.maps_in_units(chosen.data, result))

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
        if (exact or paths) and not isinstance(self.loss, HasLikelihood):
            raise self._unsuited("exact" if exact else "paths")
        if schedules:
            if not isinstance(self.loss, ComparesSchedules):
                raise self._unsuited("schedules")
            require_time_free(self.ignores_time(), "Reading every schedule's bound from one curve")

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
        if not isinstance(self.loss, Fittable):
            raise self._unsuited("fit")
        self.loss.require_fittable(steps)
        if changed := sorted(self.changes.keys() & {"steps", "fitted"}):
            raise UserError(f"A fit starts from the model's own chain, and this one has {changed[0]} changed.")
        chosen = self.examples(data, split or self.examples(data, None, 1).other_split, limit)
        scorer = replace(self._scorer(chosen, seed, batch_size), ignores_time=self.ignores_time(chosen))
        with self.inference():
            chain = self.loss.fit(scorer, steps, passes)
        return Fit(self.weights_hash, chosen.hashes, details.fit_settings(chosen, passes, seed), chain)

    def sample(self, n: int = 16, *, steps: int | None = None, **options: Any) -> list[str] | NDArray:
        """Strings, or an array of the data's own shape and values. docs/sampling.md lists the options."""
        if options.get("animation"):
            raise UserError("An animation is a file. Ask diffusion-sample for it.")
        request = self.sample_request({"n": n, **options})
        batches = [batch.values for batch in self.using(steps=steps).generate(request)]
        return (
            [text for batch in batches for text in batch] if self.blueprint.form.tokenizer else np.concatenate(batches)
        )

    def quality(
        self,
        data: DataChoice = None,
        *,
        n: int = 1000,
        network: str = DEFAULT_NETWORK,
        split: str | None = None,
        **options: Any,
    ) -> dict[str, Any]:
        """FID, KID, precision and recall of n samples against up to n held-out images. The options are `sample`'s."""
        request, chosen = self.sample_request({"n": n, **options}), self.examples(data, split, None)
        with self.inference():
            judge = PictureJudge(network, chosen.data, chosen.data.splits["test"], n, self.device)
            metrics = judge.metrics((batch.values for batch in self.generate(request)), "test")
        return metrics | {"quality_network": network, "quality_shortcuts": request.shortcuts(self.loss)}

    def answer(self, prompts: Sequence[str], **options: Any) -> list[str]:
        """What the model writes after each prompt. The options are those of `sample`."""
        if isinstance(prompts, str):
            raise UserError("prompts must be a list of texts.")
        texts = self.sample(len(prompts), prompts=list(prompts), **options)
        return [str(text)[len(prompt) :] for prompt, text in zip(prompts, texts, strict=True)]

    def sample_request(self, options: dict[str, Any]) -> SampleRequest:
        own = [name for name in options if not accepts(SampleRequest, name) and accepts(self.loss.sample, name)]
        request = call("", SampleRequest, {name: value for name, value in options.items() if name not in own})
        return replace(request, further={name: options[name] for name in own})

    def generate(self, request: SampleRequest) -> Iterator[Generated]:
        if self.blueprint.form.inputs and request.conditions is None:
            data = self.examples(None, None, 1).data
            request = replace(request, conditions=some_conditions(data, data.splits["test"], request.n))
        batch_size = request.batch_size or inference_batch_size(self.blueprint.form.shape, self.loss, self.device)
        with self.inference():
            yield from generate(self.denoiser, self.loss, self.blueprint.form, self.device, request, batch_size)

    def export(self, folder: str | os.PathLike[str], *, format: str = "diffusion", merge: bool = False) -> None:
        """Write the weights as safetensors, with all else that `diffusion.load` needs, or for another library.

        `merge` adds LoRA adapters into the weights, so that the export no longer needs their base.
        """
        if self.changes:
            raise UserError("An export holds the model as it was trained. Call using(...) after loading it.")
        export_model(Path(folder).expanduser(), self.denoiser, self.loss, self.blueprint, format, merge)

    def examples(self, data: DataChoice, split: str | None, limit: int | None) -> HeldOut:
        return choose_examples(self.blueprint, data, split, limit)

    def settings(self) -> dict[str, Any]:
        settings = details.model_settings(self.blueprint, self.loss, self.changes)
        settings |= {"device": self.device.type, "weights_hash": self.weights_hash}
        return settings | ({"fit": self.fitted.settings} if self.fitted else {})

    @property
    def device(self) -> torch.device:
        return device_of(self.denoiser)

    @property
    def weights_hash(self) -> str:
        """Never cached, since the caller may go on training `denoiser`."""
        return Weights.of(self.denoiser, self.loss).hash()

    @contextmanager
    def inference(self) -> Iterator[None]:
        """In exact float32 and without dropout. The modules may be the caller's, so their modes are put back."""
        modes = {module: module.training for part in (self.denoiser, self.loss) for module in part.modules()}
        self.denoiser.eval()
        self.loss.eval()
        try:
            with exact_float32():
                yield
        finally:
            for module, was_training in modes.items():
                module.training = was_training

    def _unsuited(self, option: str) -> UserError:
        return UserError(f"{option} does not apply to a {self.loss.family} model. Leave it out.")

    def ignores_time(self, chosen: HeldOut | None = None) -> bool:
        form = self.blueprint.form
        if chosen is not None or form.inputs:
            chosen = chosen or self.examples(None, None, 1)
            example = chosen.data.splits["test"].batch(np.arange(1))
        else:  # the run's data may be gone
            values = torch.arange(math.prod(form.shape)).view(1, *form.shape)
            example = Batch(values % form.levels if form.levels else values.float().sin())
        with self.inference():
            return ignores_time(self.loss, self.denoiser, example, self.device)

    def _scorer(self, chosen: HeldOut, seed: int, batch_size: int | None) -> Scorer:
        if batch_size is None:
            batch_size = inference_batch_size(chosen.data.shape, self.loss, self.device)
        require_count("batch_size", batch_size)
        return Scorer(self.denoiser, chosen.data.splits["test"], chosen.indices, self.device, batch_size, seed)

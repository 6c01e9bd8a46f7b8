"""The bound and L_simple of Gaussian diffusion, from one forward pass."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, Literal, Self

import torch
import torch.nn.functional as F
from torch import Tensor

from diffusion.core.abilities import Examples
from diffusion.core.denoiser import Denoiser, names
from diffusion.core.draws import Draws, draws_for
from diffusion.core.errors import UserError, require_choice, require_count
from diffusion.core.process import OnStep, Process
from diffusion.core.tensors import at_least_float32, each_to_device, time_grid
from diffusion.core.terms import LossTerms, StepTable
from diffusion.core.weighting import Weighting
from diffusion.gaussian import fitting
from diffusion.gaussian.continuous import ContinuousTime, continuous_terms
from diffusion.gaussian.decoder import require_on_grid
from diffusion.gaussian.diffusers_scheduler import scheduler_config
from diffusion.gaussian.finite import finite_terms
from diffusion.gaussian.noising import Noising, StepSampler, draw_noising
from diffusion.gaussian.prediction import PREDICTIONS, read_output, run_network
from diffusion.gaussian.sampler import GaussianSampler
from diffusion.gaussian.schedule import USUAL_STEPS, AnySchedule, ContinuousSchedule, GaussianSchedule, log_snr_schedule
from diffusion.gaussian.terms import summed
from diffusion.gaussian.variance import (
    Variance,
    base_variances,
    needs_steps,
    step_constants,
    step_weights,
    variances_along,
)


class GaussianLoss(Process):
    """nelbo = prior + Σ_{t=2..T} (w_t R_t + C_t) + decoder, and L_simple = mean_t R_t / d.

    In continuous time the sum is ½ ∫ R(λ) dλ. Variances belong to steps, so one that is not the posterior's turns
    such a schedule into 1,000 steps.

    variance: "posterior", "beta", all T values, "bayes" (each value's own, from a Bayes head) or "learned". A denoiser
        that learns it returns twice the size along dimension 1: its prediction, then the variance output.
    levels: how many values in [-1, 1] the data takes. None is the density decoder.
    objective: "elbo", "simple", or "hybrid": L_simple + hybrid_weight · bits/dim, whose second part reaches only
        the variance.
    prediction: "epsilon", "x0" or "v".
    decoder: "gaussian", or with levels "vdm", which is the default in continuous time.
    decoder_variance: the Gaussian decoder's σ_1², as a number, "beta" (β_1) or "posterior" (β̃_2).
    clip: whether x̂_0 is clipped to [-1, 1]. It is part of the model, but `clip_in_training` can spare training.
    weighting: a function of (t, log-SNR). With it, L_simple with these weights is trained in place of the objective.
    learn_ends, follow_risk: in continuous time, train the two ends, and draw t where training has measured the risk.
    favour_coarse_noise: in continuous time, training draws the finest noise less often, and weighs it up to match.
    """

    family = "gaussian"

    def __init__(
        self,
        schedule: AnySchedule,
        variance: str | Sequence[float] | Tensor = "posterior",
        levels: int | None = None,
        objective: str = "elbo",
        *,
        prediction: str = "epsilon",
        decoder: Literal["gaussian", "vdm"] | None = None,
        decoder_variance: str | float | None = None,
        clip: bool = False,
        clip_in_training: bool = True,
        hybrid_weight: float = 1e-3,
        weighting: Weighting | None = None,
        learn_ends: bool = False,
        follow_risk: bool = False,
        favour_coarse_noise: bool = False,
    ) -> None:
        super().__init__()
        if not isinstance(schedule, AnySchedule):
            raise UserError(f"The Gaussian loss needs a Gaussian schedule; got a {type(schedule).__name__}.")
        require_choice("objective", objective, ("elbo", "simple", "hybrid"))
        require_choice("prediction", prediction, PREDICTIONS)
        if levels is not None:
            require_count("levels", levels, least=2)
        self.levels, self.objective, self.weighting = levels, objective, weighting
        self.prediction, self.hybrid_weight = prediction, hybrid_weight
        self.clip, self.clip_in_training = clip, clip_in_training
        self.variance_name = variance if isinstance(variance, str) else "given"
        self.has_variance_output = self.learns_variance  # still so when `changed` sets the learned variance aside
        if objective == "hybrid" and not (self.learns_variance and hybrid_weight > 0):
            raise UserError(
                "The hybrid objective trains the variance: it needs variance='learned' and hybrid_weight > 0."
            )
        has_own_decoder = decoder_variance is not None or self.variance_name in ("learned", "given")
        prefers_vdm = schedule.steps is None and levels is not None and not has_own_decoder
        self._decode_with(decoder or ("vdm" if prefers_vdm else "gaussian"), decoder_variance)
        if isinstance(schedule, ContinuousSchedule) and needs_steps(variance, decoder_variance):
            schedule = log_snr_schedule(USUAL_STEPS, start=schedule.start, end=schedule.end)
        if learn_ends and (schedule.steps is not None or objective != "elbo" or weighting is not None):
            raise UserError(
                "learn_ends trains the ends of continuous time on the bound: it needs schedule.steps=null, "
                "loss=elbo and the posterior variance."
            )
        self.network_log_snr = schedule.log_snr
        if isinstance(schedule, ContinuousSchedule):
            self._use_time(ContinuousTime(schedule, learn_ends, follow_risk, favour_coarse_noise), decoder_variance)
        else:
            self._use_steps(schedule, base_variances(schedule, variance, decoder_variance))

    @property
    def learns_variance(self) -> bool:
        return self.variance_name == "learned"

    @property
    def schedule(self) -> AnySchedule:
        return self.chain if self.time is None else self.time.as_learned()

    def _decode_with(self, decoder: str, decoder_variance: str | float | None) -> None:
        require_choice("decoder", decoder, ("gaussian", "vdm"))
        if decoder == "vdm" and self.levels is None:
            raise UserError("decoder=vdm is for data with levels. Real values keep the Gaussian density.")
        if decoder == "vdm" and decoder_variance is not None:
            raise UserError("decoder=vdm has no variance to set. Leave decoder_variance unset.")
        self.decoder = decoder

    def _use_time(self, time: ContinuousTime, decoder_variance: str | float | None) -> None:
        self.time: ContinuousTime | None = time
        self.steps, self.variance_name = None, "posterior"
        self.clean_variance = None if isinstance(decoder_variance, str | None) else decoder_variance
        base_variances(time.schedule.with_steps(2), "posterior", decoder_variance)  # checks it

    def _use_steps(self, chain: GaussianSchedule, sigma2: Tensor) -> None:
        self.time, self.chain, self.steps, self.sigma2 = None, chain, chain.steps, sigma2
        self.weights, self.constant = step_weights(chain, sigma2), step_constants(chain, sigma2).sum().item()
        self.draw_noising: Callable[[torch.Size, Draws], Noising] = StepSampler(
            chain, self.weights, self.objective, self.decoder != "vdm"
        )

    def forward(
        self,
        denoiser: Denoiser,
        x: Tensor,
        generator: torch.Generator | None = None,
        *,
        draws: Draws | None = None,
        labels: Tensor | None = None,
        **conditions: Tensor,
    ) -> LossTerms:
        """Estimate every term for `x`, of shape (batch, ...)."""
        if x.ndim < 2 or not x.is_floating_point():
            raise UserError(f"x must hold floats in shape (batch, ...); got {x.dtype} in {tuple(x.shape)}.")
        if conditions.keys() & {"scored", "padding"}:
            raise UserError("Gaussian diffusion scores whole examples, so it takes neither scored nor padding.")
        x, draws = at_least_float32(x), draws_for(len(x), draws, generator)
        if self.levels is not None and x.is_cpu:  # elsewhere the check would wait for the device
            require_on_grid(x, self.levels)
        self.require_can_use(denoiser)
        conditions = each_to_device({**conditions, "labels": labels}, x.device)
        if self.time is None:
            return self.terms(denoiser, x, self.draw_noising(x.shape, draws), conditions)
        return summed(self, continuous_terms(self, self.time, denoiser, x, draws, conditions))

    def terms(self, denoiser: Denoiser, x: Tensor, noising: Noising, conditions: dict[str, Tensor]) -> LossTerms:
        """The estimates for one given step and noise in each row."""
        return summed(self, finite_terms(self, denoiser, x, noising, conditions))

    def noise_error(
        self,
        denoiser: Denoiser,
        x: Tensor,
        epsilon: Tensor,
        coefficients: Tensor,
        conditions: dict[str, Tensor],
        is_held_out: bool,
    ) -> tuple[Tensor, Tensor | None]:
        """ε - ε_θ and, if each value has its own variance, log(σ_θ²/σ²): both (batch, d)."""
        t, signal, noise, _ = coefficients
        x_t = (signal * x.flatten(1) + noise * epsilon).view(x.shape)
        clip = self.clip and (self.clip_in_training or is_held_out or not self.training)
        output = run_network(self, denoiser, x_t, t[:, 0], conditions)
        predicted, log_ratio = read_output(self, output, x_t, coefficients, clip)
        return epsilon - predicted, log_ratio

    def sample(
        self,
        denoiser: Denoiser,
        x: Tensor,
        free: Tensor,
        draws: Draws,
        conditions: dict[str, Tensor],
        on_step: OnStep,
        sampler: str = "ancestral",
        guidance: float = 1.0,
    ) -> Tensor:
        require_choice("sampler", sampler, ("ancestral", "ddim", "dpm"))
        run = GaussianSampler(self.in_steps(), sampler != "ancestral", guidance, second_order=sampler == "dpm")
        return run(denoiser, x, free, draws, conditions, on_step)

    def finish_step(self, summed_over_ranks: Callable[[Tensor], Tensor]) -> None:
        if self.time is not None:
            self.time.finish_step(summed_over_ranks)

    def as_built(self) -> Self:
        other = self.copy()
        other.time = self.time and ContinuousTime(self.time.schedule)
        return other

    def from_stored(self, values: Tensor) -> Tensor:
        """Integer levels are scaled to [-1, 1]. Floats are taken as they are."""
        if self.levels is None or values.is_floating_point():
            return values.float()
        return values.float() * 2 / (self.levels - 1) - 1

    def to_stored(self, x: Tensor) -> Tensor:
        """With levels, the decoder's bin."""
        return x if self.levels is None else ((x + 1) / 2 * (self.levels - 1)).round().clamp(0, self.levels - 1)

    def denoiser_arguments(self) -> dict[str, Any]:
        return {
            "learn_variance": self.has_variance_output,
            "log_snr": self.network_log_snr,
            "predicts": self.prediction,
        }

    def require_suits(self, levels: int | None, is_text: bool) -> None:
        if is_text:
            raise UserError("Gaussian diffusion cannot train on text. Use experiment=masked_text.")
        if levels != self.levels:
            raise UserError(f"The loss has levels={self.levels}, but the data has levels={levels}.")

    def require_can_use(self, denoiser: Denoiser) -> None:
        if self.variance_name == "bayes" and not (
            names(denoiser, "with_variance") and getattr(denoiser, "bayes", True)
        ):
            raise UserError(
                "variance=bayes needs a network with a Bayes head: model.bayes_head=true, on data with levels."
            )

    def using(
        self,
        steps: int | Literal["continuous"] | None = None,
        variance: str | None = None,
        decoder_variance: str | float | None = None,
        clip: bool | None = None,
        decoder: str | None = None,
    ) -> Self:
        other, wants_steps = self.copy(), needs_steps(variance or "posterior", decoder_variance)
        other.clip = self.clip if clip is None else clip
        other._decode_with(decoder or (self.decoder if decoder_variance is None else "gaussian"), decoder_variance)
        if steps == "continuous" and wants_steps:
            raise UserError("Variances belong to steps, and continuous time has none. Leave one of the two out.")
        if steps == "continuous" or (self.time is not None and steps is None and not wants_steps):
            kept = self.sigma2[0].item() if self.time is None else self.clean_variance
            time = self.time or ContinuousTime(self.chain.limit())
            other._use_time(time, kept if decoder_variance is None else decoder_variance)
            return other
        if self.time is None and steps is not None:
            other = other.changed(self.chain.even_path(steps))
        return other.in_steps(steps).changed(None, variance, decoder_variance)

    def in_steps(self, steps: int | None = None) -> Self:
        """Continuous time as a chain that can be run. One that has steps stays as it is."""
        if self.time is None:
            return self
        other, chain = self.copy(), self.time.as_learned().with_steps(USUAL_STEPS if steps is None else steps)
        other._use_steps(chain, base_variances(chain, "posterior", self.clean_variance))
        return other

    def changed(
        self,
        path: Tensor | None = None,
        variance: Variance | None = None,
        decoder_variance: str | float | None = None,
        clip: bool | None = None,
    ) -> Self:
        """Another chain of steps for the same network. The decoder stays as it is, unless a number is given for it."""
        other, chain = self.copy(), self.chain if path is None else self.chain.along(path)
        if variance is not None:
            other.variance_name = variance if isinstance(variance, str) else "given"
        elif self.variance_name != "given":
            variance = self.variance_name
        else:
            variance = self.sigma2 if path is None else variances_along(self.chain, self.sigma2, path)
        if other.learns_variance and not self.has_variance_output:
            raise UserError("variance=learned needs a network that was trained with it.")
        other.clip = self.clip if clip is None else clip
        sigma2 = base_variances(chain, variance, decoder_variance)
        if isinstance(variance, str) and decoder_variance is None:
            sigma2[0] = self.sigma2[0]
        other._use_steps(chain, sigma2)
        return other

    def drawing_from(self, proposal: Tensor) -> Self:
        other = self.copy()
        other.draw_noising = partial(draw_noising, proposal)
        return other

    def over_every_step(self, dims: int) -> tuple[Self, int]:
        if self.steps is None:
            return self, USUAL_STEPS  # strata of the integral
        return self.drawing_from(torch.full((self.steps,), 1 / self.steps, dtype=torch.float64)), self.steps

    def step_table(self) -> StepTable:
        """With a variance for each value, the weights are those of the posterior variance that it scales."""
        chain = self.schedule
        if isinstance(chain, ContinuousSchedule):
            t = time_grid(USUAL_STEPS)[1:]
            even = torch.full_like(t, 1 / USUAL_STEPS)
            return StepTable(t, "log_snr", chain.log_snr, even * abs(chain.start - chain.end) / 2, even)
        constant = F.pad(step_constants(chain, self.sigma2), (1, 0))
        uniform = torch.full_like(constant, 1 / chain.steps)
        return StepTable(chain.t, "log_snr", chain.log_snr, self.weights, uniform, constant)

    def settings(self) -> dict[str, Any]:
        finite = self.in_steps()
        ends = {"beta_range": finite.chain.beta[[0, -1]]} if self.steps else {}
        ends |= {"log_snr_range": finite.chain.log_snr[[0, -1]]}
        bins = "density" if self.levels is None else f"{self.levels} bins"
        decoder = {"decoder": bins, "decoder_variance": "learned" if self.learns_variance else finite.sigma2[0].item()}
        decoder = {"decoder": f"vdm, {bins}"} if self.decoder == "vdm" else decoder
        model = {"prediction": self.prediction, "variance": self.variance_name, **decoder, "clip": self.clip}
        return {name: pair.tolist() for name, pair in ends.items()} | model

    def require_fittable(self, steps: int | None) -> None:
        chain = self.in_steps().chain
        fitting.require_searchable(chain, chain.steps if steps is None else steps)

    def fit(self, examples: Examples, steps: int | None, passes: int) -> dict[str, Any]:
        finite = self.in_steps()
        return fitting.best_chain(finite, examples, steps or finite.chain.steps, passes)

    def with_fit(self, chain: dict[str, Any]) -> Self:
        path = torch.tensor(chain.get("path") or [], dtype=torch.long) - 1
        return self.in_steps().changed(path, chain.get("variances") or [], clip=chain.get("clip"))

    def export_files(self) -> dict[str, dict[str, Any]]:
        """Continuous time becomes the steps t = 1/1000, ..., 1, since diffusers has only such a grid."""
        start, end = self.network_log_snr[[0, -1]].tolist()
        chain = self.chain if self.time is None else log_snr_schedule(USUAL_STEPS, start=start, end=end)
        return {"scheduler_config.json": scheduler_config(chain, self.prediction, self.variance_name, self.clip)}

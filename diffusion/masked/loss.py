"""The bound and L_simple of masked diffusion, from one forward pass."""

import copy
from collections.abc import Callable

import torch
from torch import Tensor, nn

from diffusion.denoiser import Denoiser, accepts
from diffusion.draws import Draws, draws_for
from diffusion.errors import UserError, require_choice, require_count
from diffusion.masked.cross_entropy import default_chunk_size, masked_cross_entropy
from diffusion.masked.masking import EvenStepSampler, Masking, MaskSampler
from diffusion.masked.schedule import CONTINUOUS_SCHEDULES, AnySchedule, MaskedSchedule, with_steps
from diffusion.tensors import time_grid, to_device
from diffusion.terms import Drawn, LossTerms, StepTable


class MaskedLoss(nn.Module):
    """nelbo = Σ_j Σ_i (α_{j-1} - α_j) R_{j,i} and L_simple = Σ_j (1 - α_j) mean_i R_{j,i} / Σ_j (1 - α_j).

    Tokens are 0..V-1 and the mask is V. `objective` says which of the two is trained; both are always estimated.
    Logits are computed `chunk_size` masked positions at a time. `favour_few_masks` gives more rows to small
    numbers of masks, and weights them down: a row's bound is then noisier, and a batch's and its gradient less so.
    """

    def __init__(
        self,
        schedule: AnySchedule,
        vocab_size: int,
        objective: str = "elbo",
        *,
        chunk_size: int | None = None,
        favour_few_masks: bool = False,
    ) -> None:
        super().__init__()
        if not isinstance(schedule, (MaskedSchedule, *CONTINUOUS_SCHEDULES)):
            raise UserError(f"The masked loss needs a masked schedule; got a {type(schedule).__name__}.")
        require_count("vocab_size", vocab_size)
        require_choice("The masked loss's objective", objective, ("elbo", "simple"))
        if chunk_size is not None:
            require_count("chunk_size", chunk_size)
        self.schedule, self.vocab_size, self.objective, self.chunk_size = schedule, vocab_size, objective, chunk_size
        self.draw_masking: Callable[[Tensor, Draws], Masking] = MaskSampler(
            schedule, favour_few_masks and objective == "elbo"
        )

    def from_stored(self, values: Tensor) -> Tensor:
        """A data set's integers, of any shape, as (batch, L) tokens."""
        return values.flatten(1).long()

    def in_steps(self, steps: int) -> "MaskedLoss":
        return MaskedLoss(with_steps(self.schedule, steps), self.vocab_size, chunk_size=self.chunk_size)

    def step_table(self) -> StepTable:
        schedule = self.schedule if isinstance(self.schedule, MaskedSchedule) else with_steps(self.schedule, 1000)
        t, mask_rate = time_grid(schedule.steps)[1:], 1 - schedule.alpha[1:]
        return StepTable(t, "mask_rate", mask_rate, schedule.elbo_weights, schedule.simple_weights, torch.zeros_like(t))

    def over_every_step(self, dims: int) -> tuple["MaskedLoss", int]:
        if not isinstance(self.schedule, MaskedSchedule):
            return self, dims  # in the limit, the sum is over the number of masks
        even = copy.copy(self)
        even.draw_masking = EvenStepSampler(self.schedule)
        return even, self.schedule.steps

    def forward(
        self,
        denoiser: Denoiser,
        x: Tensor,
        generator: torch.Generator | None = None,
        *,
        draws: Draws | None = None,
        scored: Tensor | None = None,
        padding: Tensor | None = None,
        labels: Tensor | None = None,
    ) -> LossTerms:
        """Estimate every term for the tokens `x`, of shape (batch, L).

        `scored` is False at a fixed prompt, and `padding` is True where there is no token. Neither is masked or
        scored, so the bound is conditional on the prompt and the length. Keep both on the host, or the call waits
        for the device.
        """
        x, scored, conditions = self.prepare(denoiser, x, scored=scored, padding=padding, labels=labels)
        return self.terms(denoiser, x, self.draw_masking(scored, draws_for(len(x), draws, generator)), conditions)

    def prepare(
        self,
        denoiser: Denoiser,
        x: Tensor,
        scored: Tensor | None = None,
        padding: Tensor | None = None,
        labels: Tensor | None = None,
    ) -> tuple[Tensor, Tensor, dict[str, Tensor]]:
        """The checked tokens, the positions to score as a host tensor, and the denoiser's keywords."""
        if x.ndim != 2 or x.shape[1] == 0 or x.is_floating_point():
            raise UserError(f"x must hold integer tokens in shape (batch, L); got {x.dtype} in {tuple(x.shape)}.")
        x = x.long()
        scored = torch.ones(x.shape, dtype=torch.bool) if scored is None else _host_flags("scored", scored, x)
        conditions = {} if labels is None else {"labels": to_device(labels, x.device)}
        if padding is not None:
            padding = _host_flags("padding", padding, x)
            scored = scored & ~padding
            padding = to_device(padding, x.device)
            x = torch.where(padding, x.clamp(0, self.vocab_size - 1), x)  # any filler will do, such as -100
            if accepts(denoiser, "padding"):
                conditions["padding"] = padding
        if x.is_cpu:  # elsewhere the check would wait for the device
            _require_tokens_in_range(x, self.vocab_size)
        return x, scored, conditions

    def terms(self, denoiser: Denoiser, x: Tensor, masking: Masking, conditions: dict[str, Tensor]) -> LossTerms:
        """The estimates for one given masking."""
        t = to_device(masking.t, x.device, torch.float32)
        chunk_size = self.chunk_size or default_chunk_size(x.device)
        summed = masked_cross_entropy(denoiser, x, t, masking.mask, self.vocab_size, chunk_size, conditions).sum(1)

        counts = masking.mask.sum(1).clamp(min=1)
        weights = torch.stack([masking.elbo_weight * masking.dims, masking.simple_weight, torch.ones(len(x))]) / counts
        steps, simple, risk = to_device(weights, x.device, summed.dtype) * summed
        dims = to_device(masking.dims, x.device)
        trained = steps if self.objective == "elbo" else simple * dims
        objective = trained.sum() / max(int(masking.dims.sum()), 1)
        zero = torch.zeros_like(steps)  # the schedule's exact endpoints leave no prior or decoder term
        return LossTerms(objective, zero, steps, zero, simple, dims, Drawn(masking.t, risk.detach(), counts))


def _require_tokens_in_range(x: Tensor, vocab_size: int) -> None:
    outside = (x < 0) | (x >= vocab_size)
    if outside.any():
        row, position = outside.nonzero()[0].tolist()
        raise UserError(
            f"Token {int(x[row, position])} (row {row}, position {position}) is out of range: "
            f"with vocab_size={vocab_size}, tokens are 0 to {vocab_size - 1}."
        )


def _host_flags(name: str, flags: Tensor, x: Tensor) -> Tensor:
    if flags.dtype != torch.bool or flags.shape != x.shape:
        raise UserError(
            f"{name} must be a bool tensor of shape {tuple(x.shape)}; got {flags.dtype} in {tuple(flags.shape)}."
        )
    return flags.cpu()

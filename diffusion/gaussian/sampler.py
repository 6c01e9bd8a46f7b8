"""Sampling: the reverse chain with the bound's own variances, or a solver of the first or the second order."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from diffusion.core.denoiser import Denoiser, guided, without_labels
from diffusion.core.draws import Draws
from diffusion.core.errors import UserError
from diffusion.core.tensors import in_float64, to_device
from diffusion.gaussian.decoder import draw_level
from diffusion.gaussian.finite import clean_noise, coefficients
from diffusion.gaussian.prediction import read_output, run_network

if TYPE_CHECKING:
    from diffusion.gaussian.loss import GaussianLoss


@dataclass(frozen=True)
class GaussianSampler:
    """With the defaults it draws from exactly the model whose bound `loss` gives. Each option changes that."""

    loss: "GaussianLoss"
    ddim: bool = False  # no noise after x_T (Song et al., 2021)
    guidance: float = 1.0
    second_order: bool = False  # with ddim: DPM-Solver++(2M) (Lu et al., 2022), at one call a step too

    @torch.no_grad()
    def __call__(
        self,
        denoiser: Denoiser,
        x: Tensor,
        free: Tensor,
        draws: Draws,
        conditions: dict[str, Tensor],
        on_step: Callable[[Tensor, float], None] = lambda x_t, done: None,
    ) -> Tensor:
        """Fill in `x` where the host tensor `free` is set. The result is in float64, and not yet rounded to levels.

        Other values stay. They enter each step with that step's noise, which only approximates conditioning on them.
        """
        loss, schedule, noise = self.loss, self.loss.chain, draws.normal_stream(*x.shape[1:])
        device, x = x.device, in_float64(x)  # near either end of a schedule, float32 would cancel
        inpaints, free = not free.all(), to_device(free, x.device)

        def normal() -> Tensor:
            return to_device(next(noise), x.device).double()

        x_t = start = normal()
        earlier = None  # the x̂_0 of the step before
        for index in reversed(range(schedule.steps)):
            if inpaints:
                spread = schedule.one_minus_alpha_bar[index].sqrt().item() * (start if self.ddim else normal())
                x_t = torch.where(free, x_t, schedule.alpha_bar[index].sqrt().item() * x + spread)
            on_step(x_t, 1 - (index + 1) / schedule.steps)
            if index == 0 and loss.decoder == "vdm" and loss.levels and not self.ddim:
                y = x_t / math.sqrt(schedule.alpha[0])
                x_t = draw_level(y.nan_to_num(), torch.special.ndtr(normal()), clean_noise(loss), loss.levels) + 0 * y
            elif self.second_order:
                x_t, earlier = self._second_order_step(denoiser, x_t, index, conditions, device, earlier)
            else:
                mean, std = self.step(denoiser, x_t, index, conditions, device)
                x_t = mean if self.ddim else mean + std * normal()
        if not x_t.isfinite().all():
            raise UserError("The samples are not finite: the denoiser diverges. Try clip=true.")
        x_t = torch.where(free, x_t, x)
        on_step(x_t, 1.0)
        return x_t

    def step(
        self,
        denoiser: Denoiser,
        x_t: Tensor,
        index: int,
        conditions: dict[str, Tensor],
        device: torch.device | None = None,
    ) -> tuple[Tensor, Tensor | float]:
        """The mean and the standard deviation of the next state, from step index + 1. Step 1 is the decoder."""
        loss, schedule = self.loss, self.loss.chain
        epsilon, log_ratio = self._predict(denoiser, x_t, index, conditions, device or x_t.device)
        noise, root_alpha = math.sqrt(schedule.one_minus_alpha_bar[index]), math.sqrt(schedule.alpha[index])
        if self.ddim:
            next_noise = math.sqrt(schedule.one_minus_alpha_bar[index - 1]) if index else 0.0
            return (x_t - noise * epsilon) / root_alpha + next_noise * epsilon, 0.0
        mean, std = (x_t - schedule.beta[index].item() / noise * epsilon) / root_alpha, math.sqrt(loss.sigma2[index])
        return mean, std if log_ratio is None else std * torch.exp(log_ratio / 2).view_as(x_t)

    def _second_order_step(
        self,
        denoiser: Denoiser,
        x_t: Tensor,
        index: int,
        conditions: dict[str, Tensor],
        device: torch.device,
        earlier: Tensor | None,
    ) -> tuple[Tensor, Tensor]:
        """DDIM's step, with x̂_0 carried on in a straight line to the middle of the step. Also returns x̂_0."""
        schedule = self.loss.chain
        signal, noise, log_snr = schedule.alpha_bar.sqrt(), schedule.one_minus_alpha_bar.sqrt(), schedule.log_snr
        epsilon, _ = self._predict(denoiser, x_t, index, conditions, device)
        clean = middle = (x_t - noise[index].item() * epsilon) / signal[index].item()
        if index == 0:
            return clean, clean
        if earlier is not None:
            ahead, behind = (-log_snr[index - 1 : index + 2].diff()).tolist()
            middle = clean + (clean - earlier) * ahead / (2 * behind)
        kept = (noise[index - 1] / noise[index]).item()
        return kept * x_t + (signal[index - 1] - kept * signal[index]).item() * middle, clean

    def _predict(
        self, denoiser: Denoiser, x_t: Tensor, index: int, conditions: dict[str, Tensor], device: torch.device
    ) -> tuple[Tensor, Tensor | None]:
        at_step = coefficients(self.loss, torch.full((len(x_t),), index), x_t)
        inputs = x_t.float().to(device), at_step[0, :, 0].float().to(device)
        output = run_network(self.loss, denoiser, *inputs, conditions)
        if self.guidance != 1:
            size, plain = x_t.shape[1], run_network(self.loss, denoiser, *inputs, without_labels(conditions))
            output = torch.cat([guided(output[:, :size], plain[:, :size], self.guidance), output[:, size:]], dim=1)
        epsilon, log_ratio = read_output(self.loss, in_float64(output), x_t, at_step, self.loss.clip)
        return epsilon.view_as(x_t), log_ratio

"""The weights, their average and the optimizer, and one step of training them.

The loop is Lightning Fabric's and not `Trainer`'s, which on several devices waits for the device in every step and
communicates from inside its SIGTERM handler.
"""

from collections.abc import Sequence
from typing import Any

import torch
from lightning.fabric import Fabric
from lightning.pytorch import Callback
from torch import Tensor

from diffusion.core.batch import Batch
from diffusion.core.denoiser import uncompiled
from diffusion.core.draws import Draws, derive_seed
from diffusion.core.errors import UserError
from diffusion.runs.weights import Weights
from diffusion.support.hardware import uses_bfloat16
from diffusion.training.callbacks import Callbacks, TrainerView
from diffusion.training.ema import MovingAverage
from diffusion.training.module import DiffusionModule, StepInput
from diffusion.training.optimizer import learning_rate_factor, update_if_finite
from diffusion.training.settings import TrainerSettings


class Learner:
    def __init__(
        self,
        module: DiffusionModule,
        fabric: Fabric,
        settings: TrainerSettings,
        seed: int,
        callbacks: Sequence[Callback] = (),
    ) -> None:
        self.module, self.fabric, self.settings, self.seed = module, fabric, settings, seed
        self.device = fabric.device
        self.bfloat16 = uses_bfloat16(settings.precision, self.device)
        self.synchronised = fabric.setup_module(module.train())
        self.average = MovingAverage(module.denoiser, module.loss, settings.ema_decay)
        self.optimizer: torch.optim.Optimizer = module.configure_optimizers()
        self.peak_rates = [group["lr"] for group in self.optimizer.param_groups]
        self.view = TrainerView(module, self.average.denoiser, [self.optimizer], fabric.global_rank, fabric.world_size)
        self.callbacks = Callbacks(callbacks, self.view)
        if settings.compile and uncompiled(module.denoiser) is module.denoiser:
            module.denoiser = torch.compile(module.denoiser)  # type: ignore[assignment]

    def train_step(self, step: int, micro_batches: list[tuple[Batch, Draws]], time_share: float = 0.0) -> Tensor:
        """This rank's summed columns, then the gradient's norm and whether it was finite, all on the device."""
        columns, call, count = [], self.callbacks.call, len(micro_batches)
        for number, (batch, draws) in enumerate(micro_batches, 1):
            batch_index = step * count + number - 1
            self._seed_dropout(step, number)
            call("on_train_batch_start", batch, batch_index)
            with self.fabric.no_backward_sync(self.synchronised, enabled=number < count):
                # Fabric's own mixed precision would round the inputs too.
                with torch.autocast(self.device.type, torch.bfloat16, enabled=self.bfloat16):
                    output = self.synchronised.training_step(StepInput(batch, draws))
                call("on_before_backward", output["loss"])
                self.fabric.backward(output["loss"] * (len(draws) * self.fabric.world_size / self.settings.batch_size))
            call("on_after_backward")
            columns.append(output["columns"])
            if number == count:
                norm, finite = self._update(step, time_share)
            call("on_train_batch_end", output | {"loss": output["loss"].detach()}, batch, batch_index)
        return torch.cat([torch.stack(columns).sum(0), norm[None], finite[None]])

    def _update(self, step: int, time_share: float) -> tuple[Tensor, Tensor]:
        factor = learning_rate_factor(step, self.settings, time_share)
        for group, peak in zip(self.optimizer.param_groups, self.peak_rates, strict=True):
            group["lr"] = peak * factor
        self.callbacks.call("on_before_optimizer_step", self.optimizer)
        norm, finite = update_if_finite(self.optimizer, self.settings.clip_norm)
        self.module.loss.finish_step(lambda sums: self.fabric.all_reduce(sums, reduce_op="sum"))  # type: ignore[arg-type, return-value]
        self.average.update(step)
        self.view.global_step = step + 1
        return norm, finite

    @property
    def learning_rate(self) -> float:
        """Of the latest step."""
        return float(self.optimizer.param_groups[0]["lr"])

    def _seed_dropout(self, step: int, micro_batch: int) -> None:
        seed = derive_seed(self.seed, "dropout", step, self.fabric.global_rank, micro_batch)
        torch.default_generator.manual_seed(seed)
        if self.device.type == "cuda":
            torch.cuda.manual_seed(seed)

    @torch.no_grad()
    def is_sound(self, batch: Batch) -> bool:
        """Whether the weights are worth saving. Finite weights can already be too large to give a finite loss."""
        module = self.module.eval()
        (draws,) = Draws.for_examples(0, range(len(batch.x)), passes=1)
        terms = module.loss.on_batch(uncompiled(module.denoiser), batch, draws, self.device)
        module.train()
        return all(tensor.isfinite().all() for tensor in (terms.nelbo, *module.parameters()))

    def state_dict(self) -> dict[str, Any]:
        raw, averaged = Weights.of(self.module.denoiser, self.module.loss), Weights.of(*self.average.target)
        weights = {"denoiser": raw.denoiser, "loss": raw.loss, "ema": averaged.denoiser, "ema_loss": averaged.loss}
        return weights | {"optimizer": self.optimizer.state_dict(), "callbacks": self.callbacks.state_dict()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        optimizer = state["optimizer"]
        if "loss" not in state:  # format 1 had no group for the loss's parameters
            groups = optimizer["param_groups"]
            optimizer = optimizer | {
                "param_groups": groups + self.optimizer.state_dict()["param_groups"][len(groups) :]
            }
        self.callbacks.load_state_dict(state.get("callbacks", {}))
        try:
            Weights(state["denoiser"], state.get("loss", {})).load_into(self.module.denoiser, self.module.loss)
            Weights(state["ema"], state.get("ema_loss", {})).load_into(*self.average.target)
            self.optimizer.load_state_dict(optimizer)
        except (RuntimeError, ValueError) as error:
            raise UserError(
                f"The checkpoint does not fit the model. Has the model's code changed? "
                f"{' '.join(str(error).split()):.400}"
            ) from error

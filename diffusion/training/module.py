"""The one Lightning module, for both families."""

from collections.abc import Callable

import torch
from lightning.pytorch import LightningModule
from torch import Tensor, nn

from diffusion.data.dataset import Batch
from diffusion.denoiser import SparseDenoiser
from diffusion.draws import Draws
from diffusion.evaluation.metrics import as_columns
from diffusion.evaluation.score import batch_terms
from diffusion.terms import DiffusionLoss


class DiffusionModule(LightningModule):
    def __init__(
        self, denoiser: nn.Module, loss: DiffusionLoss, make_optimizer: Callable[[nn.Module], torch.optim.Optimizer]
    ) -> None:
        super().__init__()
        self.denoiser, self.loss, self.make_optimizer = denoiser, loss, make_optimizer

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return self.make_optimizer(self.denoiser)

    def compile_denoiser(self) -> None:
        """In place, so that the checkpoint's keys stay as they are."""
        self.denoiser.compile()
        if isinstance(self.denoiser, SparseDenoiser):
            self.denoiser.hidden_at = torch.compile(self.denoiser.hidden_at)  # type: ignore[method-assign]

    def training_step(self, batch: Batch, draws: Draws) -> dict[str, Tensor]:
        terms = batch_terms(self.loss, self.denoiser, batch, draws, self.device)
        # Per position, padded or not: then micro-batches and ranks add up to the global batch's gradient.
        objective = terms.objective * (terms.dims.sum() / batch.x.numel())
        # A non-finite loss can have a finite gradient. Spoil it, so that every rank skips this step.
        objective = objective * torch.where(objective.isfinite(), 1.0, torch.nan)
        return {"loss": objective, "columns": as_columns(terms).sum(0)}

"""What a run must remember, besides its weights, to go on exactly."""

from dataclasses import dataclass, field

import torch
from torch import Tensor

from diffusion.data.dataset import Data
from diffusion.evaluation.metrics import COLUMNS, Metrics, mean_metrics


@dataclass
class Progress:
    best: float = float("inf")  # the lowest validation bound so far
    seconds: float = 0.0
    is_logged: bool = True  # False if the run was stopped before it could log its last step
    skipped_steps: int = 0
    skipped_in_a_row: int = 0
    window: list[list[float]] = field(default_factory=list)  # each good step's columns and gradient norm

    def add(self, step: int, record: Tensor, log_every: int) -> None:
        """`record` has one row for each rank, as `Learner.train_step` returns it."""
        if (step - 1) % log_every == 0:
            self.window = []
        columns, (norm, finite) = record[:, : len(COLUMNS)].sum(0), record[0, len(COLUMNS) :].tolist()
        if finite:
            self.window.append([*columns.tolist(), norm])
        self.skipped_steps += not finite
        self.skipped_in_a_row = 0 if finite else self.skipped_in_a_row + 1

    def training_metrics(self, data: Data) -> Metrics:
        """Over the steps since the last multiple of log_every."""
        metrics: Metrics = {"train/skipped_steps": self.skipped_steps}
        if not self.window:
            return metrics
        window = torch.tensor(self.window, dtype=torch.float64)
        metrics["train/grad_norm"] = window[:, -1].mean().item()
        return mean_metrics(window[:, :-1].sum(0), "train", data) | metrics

"""The `trainer` section. configs/trainer/default.yaml has the defaults and says what each one means."""

import math
import os
import sys
from dataclasses import dataclass, replace
from typing import Annotated, Literal

from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt

from diffusion.core.errors import UserError

MAX_BATCH, MAX_WORKERS = 2**22, max(os.cpu_count() or 1, 32)
Finite = Annotated[float, Field(gt=0, allow_inf_nan=False)]


@dataclass(frozen=True)
class TrainerSettings:
    max_steps: PositiveInt | None
    max_time: Finite | None
    max_epochs: Finite | None
    patience: PositiveInt | None
    batch_size: Annotated[int, Field(gt=0, le=MAX_BATCH)]
    accumulation: PositiveInt
    device_batch_size: PositiveInt | None
    warmup_steps: NonNegativeInt
    decay: Literal["inverse_sqrt", "cosine", "linear", "constant"]
    clip_norm: PositiveFloat | None
    ema_decay: Annotated[float, Field(ge=0, lt=1)]
    label_dropout: Annotated[float, Field(ge=0, le=1)]
    log_every: PositiveInt
    val_every: PositiveInt
    val_passes: PositiveInt
    val_draws: Literal["content", "index"]
    val_answers: NonNegativeInt
    checkpoint_every: PositiveInt | None
    keep_checkpoints: NonNegativeInt
    samples: Annotated[int, Field(ge=0, le=MAX_BATCH)]
    sample_steps: Annotated[int, Field(ge=2)]
    quality_samples: NonNegativeInt
    quality_network: str
    accelerator: Literal["auto", "cpu", "cuda", "gpu", "mps"]
    devices: PositiveInt | Literal["auto"]
    precision: Literal["auto", "32-true", "bf16-mixed", "16-mixed", 32]
    workers: Annotated[int, Field(ge=0, le=MAX_WORKERS)]
    shard: bool
    compile: bool
    profile: bool

    def __post_init__(self) -> None:
        has_end = self.max_steps or self.max_time or self.max_epochs
        if not has_end and (not self.patience or self.decay in ("cosine", "linear")):
            raise UserError("The run needs an end. Set trainer.max_steps, max_time or max_epochs.")

    @property
    def last_step(self) -> int:
        return self.max_steps or sys.maxsize

    def micro_batches(self, ranks: int) -> int:
        """Of a step on each device: `accumulation`, or as many more as keep each within `device_batch_size`."""
        needed = math.ceil(self.batch_size / (ranks * (self.device_batch_size or self.batch_size)))
        return max(self.accumulation, min(needed, self.batch_size // ranks))

    def for_examples(self, count: int) -> "TrainerSettings":
        """With max_epochs turned into steps."""
        if self.max_epochs is None:
            return self
        return replace(self, max_steps=min(self.last_step, math.ceil(self.max_epochs * count / self.batch_size)))

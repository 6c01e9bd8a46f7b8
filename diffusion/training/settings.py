"""The `trainer` section. configs/trainer/default.yaml has the defaults and says what each one means."""

from dataclasses import dataclass
from typing import Annotated, Literal

from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt


@dataclass(frozen=True)
class TrainerSettings:
    max_steps: PositiveInt
    batch_size: PositiveInt
    accumulation: PositiveInt
    warmup_steps: NonNegativeInt
    decay: Literal["inverse_sqrt", "cosine", "linear", "constant"]
    clip_norm: PositiveFloat | None
    ema_decay: Annotated[float, Field(ge=0, lt=1)]
    label_dropout: Annotated[float, Field(ge=0, le=1)]
    log_every: PositiveInt
    val_every: PositiveInt
    val_passes: PositiveInt
    checkpoint_every: PositiveInt | None
    samples: NonNegativeInt
    sample_steps: Annotated[int, Field(ge=2)]
    accelerator: Literal["auto", "cpu", "cuda", "gpu"]
    devices: PositiveInt | Literal["auto"]
    precision: Literal["auto", "32-true", "bf16-mixed", 32]
    workers: NonNegativeInt
    compile: bool

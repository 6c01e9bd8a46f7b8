"""The bound on a set of examples, with its error split into the data's part and the draws'."""

import math
from dataclasses import dataclass, replace

from torch import Tensor

from diffusion.core.draws import derive_seed
from diffusion.core.errors import UserError
from diffusion.core.process import Process
from diffusion.data.dataset import Data
from diffusion.evaluation.metrics import Metrics, Sums, held_out_metrics
from diffusion.evaluation.profile import StepProfile
from diffusion.evaluation.scorer import Scorer

MAX_PASSES = 10_000
_PILOT_EXAMPLES = 64


@dataclass(frozen=True)
class Estimate:
    columns: Tensor  # (examples, columns)
    draw_errors: Tensor | None  # each example's standard error in nats
    maps: Tensor | None
    profile: StepProfile
    passes: int  # of all replicates together

    @property
    def draws_error(self) -> float | None:
        """In bits/dim: how much the figure moves with the seed."""
        errors = self.draw_errors
        return None if errors is None else (errors.norm() / Sums.of(self.columns).dims.sum()).item() / math.log(2)

    def metrics(self, data: Data) -> Metrics:
        """Under test/, where `data` must have its bytes per token."""
        metrics = held_out_metrics(self.columns, "test", data)
        if (draws := self.draws_error) is not None:
            metrics["test/bits_per_dim_se_draws"] = draws
            if (total := metrics.get("test/bits_per_dim_se")) is not None:
                metrics["test/bits_per_dim_se"] = max(total, draws)  # few examples can agree by chance
                metrics["test/bits_per_dim_se_data"] = math.sqrt(max(total**2 - draws**2, 0))
        return metrics


def estimate(scorer: Scorer, loss: Process, passes: int, label: str = "Scoring", with_maps: bool = False) -> Estimate:
    """Two replicates share the budget, unless it is one pass."""
    count = min(passes, 2)
    return Estimate(*scorer.replicates(loss, count, passes // count, label, with_maps), passes // count * count)


def full_sum(scorer: Scorer, loss: Process, dims: int, with_maps: bool = False) -> Estimate:
    """Every step once. That is one replicate, so its error is not split."""
    even, passes = loss.over_every_step(dims)
    return Estimate(*scorer.replicates(even, 1, passes, "Scoring every step", with_maps), passes)


def passes_for(scorer: Scorer, loss: Process, target: float) -> int:
    """A budget whose error from the draws is about `target` bits/dim.

    Pilot runs choose it, on draws of their own: stopping when the reported draws look good would bias the bound.
    """
    total = len(scorer.indices)
    some = [scorer.indices[n * total // _PILOT_EXAMPLES] for n in range(_PILOT_EXAMPLES)]
    pilot, passes = replace(scorer, indices=sorted(set(some)), seed=derive_seed(scorer.seed, "pilot")), 4
    while True:
        error = estimate(pilot, loss, passes, f"Trying {passes} passes").draws_error or 0.0
        excess = error * math.sqrt(len(pilot.indices) / total) / (0.8 * target)  # a margin for the pilot's own noise
        if excess <= 1:
            return passes
        # The error falls with the square root of the budget, and thanks to the strata at best with its power 1.5.
        if passes == MAX_PASSES or passes * excess ** (2 / 3) > MAX_PASSES:
            raise UserError(f"target_error={target} would take over {MAX_PASSES:,} passes an example. Raise it.")
        passes = min(2 * math.ceil(passes * min(max(excess**2, 1.25), 4) / 2), MAX_PASSES)

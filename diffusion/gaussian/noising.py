"""Drawing steps by importance, on the host, so that the estimate has little variance."""

from dataclasses import dataclass

import torch
from torch import Tensor

from diffusion.core.draws import Draws, invert_cdf
from diffusion.gaussian.schedule import GaussianSchedule

# With ε prediction the risk stops falling with ᾱ_t at about this size. Without it, the cosine schedule's
# last step, whose w_T is enormous, would be drawn too rarely for a run to see what it costs.
RISK_FLOOR = 1e-3


@dataclass(frozen=True)
class Noising:
    """One draw for each row."""

    index: Tensor  # (batch,): t - 1
    probability: Tensor  # (batch,): of drawing that step
    epsilon: Tensor  # in the shape of x
    is_held_out: bool = False


def step_proposal(schedule: GaussianSchedule, weights: Tensor, uniform_share: float, decoder_share: float) -> Tensor:
    """Step 1 gets `decoder_share`. The others mix a uniform part, which bounds L_simple's weights, with w_t ᾱ_t."""
    if schedule.steps == 1:
        return torch.ones(1, dtype=torch.float64)
    cost = (weights * (schedule.alpha_bar + RISK_FLOOR))[1:]
    later = uniform_share / len(cost) + (1 - uniform_share) * cost / cost.sum()
    return torch.cat([later.new_tensor([decoder_share]), (1 - decoder_share) * later])


def draw_noising(proposal: Tensor, shape: torch.Size, draws: Draws) -> Noising:
    index = invert_cdf(proposal.cumsum(0), draws.quantile)
    return Noising(index, proposal[index], draws.normal(*shape[1:]), draws.is_held_out)


def shares(objective: str, passes: int) -> tuple[float, float]:
    """Of the draws: those that are uniform in t, and those for a decoder that needs the network."""
    if passes > 1:  # the decoder gets whole strata of an example, so it has passes of its own
        return 0.25, max(passes // 6, 1) / passes
    return (0.15, 0.08) if objective == "elbo" else (0.85, 0.03)  # most go where the trained objective has its weight


class StepSampler:
    """Turns draws into steps and noise."""

    def __init__(self, schedule: GaussianSchedule, weights: Tensor, objective: str, decodes: bool = True) -> None:
        """`decodes` says whether the decoder needs the network."""
        self.schedule, self.weights, self.objective, self.decodes = schedule, weights, objective, decodes
        self.proposals: dict[int, Tensor] = {}

    def proposal(self, passes: int) -> Tensor:
        if passes not in self.proposals:
            (uniform, decoder), even = shares(self.objective, passes), 1 / self.schedule.steps
            decoder = even if not self.decodes else decoder if passes > 1 else max(decoder, even)
            self.proposals[passes] = step_proposal(self.schedule, self.weights, uniform, decoder)
        return self.proposals[passes]

    def __call__(self, shape: torch.Size, draws: Draws) -> Noising:
        return draw_noising(self.proposal(draws.passes), shape, draws)

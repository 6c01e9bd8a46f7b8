"""Drawing masks, on the host, so that the estimate has little variance.

Given that one position is masked at step j, the number of masks is k = 1 + Binomial(L - 1, 1 - α_j), on a uniform
subset. Drawing that way needs no 1/t weight and never wastes a row on an empty mask.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from diffusion.draws import Draws, invert_cdf
from diffusion.masked.schedule import AnySchedule, ContinuousSchedule, MaskedSchedule

MAX_SIMPLE_WEIGHT = 4.0
_TABLE_CELLS = 2**22  # how much of the (count, step) table is in memory at once


@dataclass(frozen=True)
class Masking:
    """One draw for each row. A weight times the row's mean cross-entropy is unbiased per dimension."""

    mask: Tensor  # (batch, L) bool
    t: Tensor  # (batch,), as are the rest
    elbo_weight: Tensor
    simple_weight: Tensor
    dims: Tensor


def step_proposal(schedule: MaskedSchedule) -> Tensor:
    """The bound's weights, mixed with just enough of L_simple's to keep L_simple's reweighting bounded.

    Linear and cosine schedules need none, so there the bound's estimate carries no weight at all.
    """
    elbo, simple = schedule.elbo_weights, schedule.simple_weights
    worst = (elbo / simple).min().item()
    share = (1 / MAX_SIMPLE_WEIGHT - worst) / (1 - worst) if worst < 1 / MAX_SIMPLE_WEIGHT else 0.0
    return (1 - share) * elbo + share * simple


class _StepDrawer:
    """Draws k at a given quantile of its marginal, then j given k."""

    def __init__(self, schedule: MaskedSchedule) -> None:
        self.schedule = schedule
        self.proposal = step_proposal(schedule)
        self.elbo_weight = schedule.elbo_weights / self.proposal
        self.simple_weight = schedule.simple_weights / self.proposal
        self.rows_at_once = max(1, _TABLE_CELLS // schedule.steps)
        self.count_cdfs: dict[int, Tensor] = {}

    def joint(self, counts: Tensor, lengths: Tensor) -> Tensor:
        """(rows, N): proposal_j · Binomial(k - 1; L - 1, 1 - α_j)."""
        alpha = self.schedule.alpha[1:]
        others, clean = (counts - 1).double()[:, None], (lengths - counts).double()[:, None]
        log_choose = torch.lgamma(others + clean + 1) - torch.lgamma(others + 1) - torch.lgamma(clean + 1)
        # At α_N = 0, the most negative float makes 0 · log α vanish where -inf would give NaN.
        log_alpha = alpha.log().nan_to_num()
        return self.proposal * torch.exp(log_choose + others * torch.log1p(-alpha) + clean * log_alpha)

    def counts(self, lengths: Tensor, quantile: Tensor) -> Tensor:
        counts = torch.empty_like(lengths)
        for length in lengths.unique().tolist():
            if length not in self.count_cdfs:
                parts = torch.arange(1, length + 1).split(self.rows_at_once)
                marginal = torch.cat([self.joint(part, torch.tensor(length)).sum(1) for part in parts])
                self.count_cdfs[length] = marginal.cumsum(0)
            rows = lengths == length
            counts[rows] = 1 + invert_cdf(self.count_cdfs[length], quantile[rows])
        return counts

    def step_indices(self, counts: Tensor, lengths: Tensor, uniform: Tensor) -> Tensor:
        """j - 1 for each row."""
        indices = []
        for rows in torch.arange(len(counts)).split(self.rows_at_once):
            cdf = self.joint(counts[rows], lengths[rows]).cumsum(1)
            indices.append(torch.searchsorted(cdf / cdf[:, -1:], uniform[rows, None], right=True)[:, 0])
        return torch.cat(indices)


class MaskSampler:
    """Turns draws into masks and importance weights, for a finite or a continuous schedule."""

    def __init__(self, schedule: AnySchedule) -> None:
        self.source: _StepDrawer | ContinuousSchedule = (
            _StepDrawer(schedule) if isinstance(schedule, MaskedSchedule) else schedule
        )

    def __call__(self, scored: Tensor, draws: Draws) -> Masking:
        """`scored` is (batch, L) bool: only those positions are masked."""
        dims = scored.sum(1)
        lengths = dims.clamp(min=1)  # a row with nothing to score gets a draw like any other, and no mask
        uniform = draws.uniform(1 + scored.shape[1])
        keys, order = uniform[:, 1:].masked_fill(~scored, 1.0).sort(1)
        source = self.source
        if isinstance(source, _StepDrawer):
            counts = source.counts(lengths, draws.quantile)
            index = source.step_indices(counts, lengths, uniform[:, 0])
            t = (index + 1).double() / source.schedule.steps
            elbo_weight, simple_weight = source.elbo_weight[index], source.simple_weight[index]
        else:
            # In the limit k is uniform, and the mask rate given k is the k-th smallest of L uniform numbers.
            counts = 1 + (draws.quantile * lengths).long()
            t = source.time(keys.gather(1, counts[:, None] - 1)[:, 0])
            elbo_weight, simple_weight = torch.ones_like(t), source.simple_over_elbo(t)
        lowest = torch.arange(scored.shape[1]) < counts[:, None]
        mask = torch.zeros_like(lowest).scatter(1, order, lowest) & scored
        return Masking(mask, t, elbo_weight, simple_weight, dims)

"""Measuring a risk curve for its own sake, with draws that cover all of it."""

import math
from collections.abc import Mapping

import torch
from torch import Tensor

from diffusion.data.dataset import batches
from diffusion.draws import Draws
from diffusion.evaluation.estimate import Scorer, estimate
from diffusion.evaluation.metrics import standard_error
from diffusion.evaluation.profile import Row
from diffusion.gaussian.fitting import best_decoder_variance, curve_proposal
from diffusion.gaussian.loss import GaussianLoss
from diffusion.gaussian.noising import Noising
from diffusion.masked.curve import CountCurve
from diffusion.masked.loss import MaskedLoss
from diffusion.masked.schedule import NAMED_SCHEDULES, AnySchedule, linear_schedule
from diffusion.tensors import to_device
from diffusion.terms import Drawn

TABLE_STEPS = (1, 2, 4, 8, 16, 32, 64, 128, 256)
_DECODER_VALUES = 2**20  # plenty for one number


def measure_count_curve(scorer: Scorer, vocab_size: int, passes: int) -> CountCurve:
    loss = MaskedLoss(linear_schedule(None), vocab_size)  # then k is uniform
    drawn: list[Drawn] = []
    (columns,) = scorer.replicates(loss, 1, passes, "Risk curve", lambda terms: drawn.append(terms.drawn))

    def by_example(values: list[Tensor]) -> Tensor:
        return torch.cat([torch.stack(values[n : n + passes], dim=1) for n in range(0, len(values), passes)]).cpu()

    lengths = columns[:, 4].long()
    counts, risks = by_example([one.noised for one in drawn]), by_example([one.risk.double() for one in drawn])
    return CountCurve(lengths[lengths > 0], counts[lengths > 0], risks[lengths > 0])


def schedule_rows(curve: CountCurve) -> list[Row]:
    """The bound of each named schedule at many N. "best" is chosen on this very curve, so it is a little flattered."""

    def row(name: str, steps: int | str, schedule: AnySchedule) -> Row:
        bits, dims = curve.nelbo(schedule) / math.log(2), curve.lengths.double()
        mean, error = (bits.sum() / dims.sum()).item(), standard_error(bits, dims)
        return {"steps": steps, "schedule": name, "bits_per_dim": mean, "bits_per_dim_se": error}

    rows = []
    for steps in TABLE_STEPS:
        schedules: Mapping[str, AnySchedule] = {name: make(steps) for name, make in NAMED_SCHEDULES.items()}
        rows += [row(name, steps, one) for name, one in {**schedules, "best": curve.best_schedule(steps)}.items()]
    return [*rows, row("any", "continuous", linear_schedule(None))]


def measure_gaussian_risk(scorer: Scorer, loss: GaussianLoss, passes: int) -> Tensor:
    """R_t / d at every step."""
    return estimate(scorer, loss.drawing_from(curve_proposal(loss.schedule)), passes, "Risk curve").profile.risk()


@torch.no_grad()
def measure_decoder_variance(scorer: Scorer, loss: GaussianLoss, levels: int) -> float:
    """The best σ_1² of a binned decoder, from one more pass over the first examples."""
    values, means = [], []
    for chosen, batch in batches(scorer.split, scorer.indices, scorer.batch_size):
        x = loss.from_stored(to_device(batch.x, scorer.device))
        (draws,) = Draws.for_examples(scorer.seed, chosen, passes=1, replicate=2)
        noising = Noising(torch.zeros(len(x), dtype=torch.long), torch.ones(len(x)), draws.normal(*x.shape[1:]))
        conditions = {name: to_device(value, x.device) for name, value in batch.keywords.items()}
        error, _ = loss.noise_error(scorer.denoiser, x, noising, conditions)
        values.append(x.flatten().cpu())
        means.append(loss.decoder_mean(x.flatten(1), error).flatten().cpu())
        if sum(map(len, values)) >= _DECODER_VALUES:
            break
    return best_decoder_variance(torch.cat(values)[:_DECODER_VALUES], torch.cat(means)[:_DECODER_VALUES], levels)

"""Scoring a held-out split during a run, with the ranks sharing its examples."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from diffusion.core.draws import Draws
from diffusion.data.dataset import Data, Split, batches, spread_over
from diffusion.data.identity import draw_keys
from diffusion.evaluation.breakdown import extremes
from diffusion.evaluation.details import example_rows
from diffusion.evaluation.metrics import COLUMNS, Metrics
from diffusion.evaluation.profile import StepProfile
from diffusion.evaluation.scorer import held_out_passes, mean_columns
from diffusion.runs.folder import RunFolder
from diffusion.sampling.answers import exact_match_metrics, has_answers, held_out_matches
from diffusion.support.hardware import exact_float32, inference_batch_size
from diffusion.support.storage import write_csv, write_json
from diffusion.training.learner import Learner
from diffusion.training.world import World


def validation_batch_size(learner: Learner, shape: tuple[int, ...], ranks: int) -> int:
    """Without gradients, a few micro-batches of small examples fit where one did."""
    micro_batch = math.ceil(learner.settings.batch_size / (learner.settings.micro_batches(ranks) * ranks))
    return max(micro_batch, min(8 * micro_batch, inference_batch_size(shape, learner.module.loss, learner.device)))


@exact_float32()
def score_split(
    learner: Learner, split: Split, shape: tuple[int, ...], world: World, should_stop: Callable[[], object]
) -> tuple[Tensor, StepProfile]:
    """The EMA weights in float32, on noise that is the same for every run. A stop leaves examples out."""
    settings, average = learner.settings, learner.average
    mine = range(len(split) * world.rank // world.ranks, len(split) * (world.rank + 1) // world.ranks)
    keys = draw_keys(split, range(mine.stop), settings.val_draws)  # from the start, to number copies on all ranks
    columns, profile = [torch.empty(0, len(COLUMNS), dtype=torch.float64)], StepProfile(average.loss.step_table())
    for indices, batch in batches(split, mine, validation_batch_size(learner, shape, world.ranks)):
        every_draw = Draws.for_examples(0, [keys[index] for index in indices], settings.val_passes)
        passes = held_out_passes(average.loss, average.denoiser, batch, every_draw, learner.device)
        profile.add(passes)
        columns.append(mean_columns(passes))
        if should_stop():
            break
    profile.sums = torch.stack(world.gather(profile.sums)).sum(0)
    return torch.cat(world.gather(torch.cat(columns))), profile


def write_examples(folder: RunFolder, data: Data, columns: Tensor) -> None:
    """Reports pair runs by these rows, and show the best and the worst."""
    split = data.splits["val"]
    rows = example_rows(data, split, range(len(split)), columns, {})
    write_csv(folder.examples, rows)
    write_json(folder.extremes, extremes(data, split, rows))


@exact_float32()
def answer_metrics(learner: Learner, data: Data, name: str, world: World) -> Metrics:
    if not (learner.settings.val_answers and has_answers(data)):
        return {}
    split, average = data.splits[name], learner.average
    mine = spread_over(split, learner.settings.val_answers)[world.rank :: world.ranks]
    size = validation_batch_size(learner, data.shape, world.ranks)
    matches = held_out_matches(average.denoiser, average.loss, data, split, mine, size, learner.device)
    return exact_match_metrics([one for some in world.gather(matches) for one in some], name)

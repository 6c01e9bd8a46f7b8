"""FID, KID, precision and recall of sampled pictures against held-out ones."""

import warnings
from collections.abc import Iterable
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn

from diffusion.core.errors import UserError, import_extra, require_count
from diffusion.data.dataset import Data, Split, batches, spread_over
from diffusion.sampling.feature_networks import feature_network
from diffusion.support.progress import progress_bar

DEFAULT_NETWORK = "facebook/dinov2-small"
NEIGHBOURS = 3  # as in Kynkäänniemi et al., 2019
_BATCH, _SUBSET, _SUBSETS = 32, 1000, 100  # the last two are KID's usual ones


class _AlreadyFeatures(nn.Identity):
    def __init__(self, count: int) -> None:
        super().__init__()
        self.num_features = count


def share_inside(points: Tensor, others: Tensor) -> float:
    """Of the points, those within some other's distance to its third neighbour. torchmetrics does not have this."""
    radii = [torch.cdist(some, others).kthvalue(NEIGHBOURS + 1).values for some in others.split(_SUBSET)]
    inside = [(torch.cdist(some, others) <= torch.cat(radii)).any(1) for some in points.split(_SUBSET)]
    return torch.cat(inside).double().mean().item()


def distances(real: Tensor, sampled: Tensor) -> dict[str, float]:
    """Between two sets of features, in float64."""
    fid, kid = (import_extra(f"torchmetrics.image.{name}", "quality", "Sample quality") for name in ("fid", "kid"))
    size, network = min(len(real), len(sampled), _SUBSET), _AlreadyFeatures(real.shape[1])
    subsets = 1 if len(real) == len(sampled) == size else _SUBSETS
    with warnings.catch_warnings(action="ignore"):  # that KID keeps all features in memory
        frechet, kernel = fid.FrechetInceptionDistance(network), kid.KernelInceptionDistance(network, subsets, size)
    for metric in (frechet, kernel):
        metric.update(real, real=True)
        metric.update(sampled, real=False)
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        figures = {"fid": frechet.compute().item(), "kid": kernel.compute()[0].item()}
    return figures | {"precision": share_inside(sampled, real), "recall": share_inside(real, sampled)}


class PictureJudge:
    """Compares n samples with up to n evenly spaced examples of `split`."""

    def __init__(self, network: str, form: Data, split: Split, n: int, device: torch.device) -> None:
        if form.levels is None or len(form.shape) != 3 or form.shape[0] not in (1, 3):
            raise UserError("Sample quality is measured on grey or RGB pictures with levels, and this data is not.")
        require_count("The number of samples for their quality", n, least=NEIGHBOURS + 1)
        require_count("The number of held-out examples for the samples' quality", len(split), least=NEIGHBOURS + 1)
        self.white, self.split, self.n, self.device = form.levels - 1, split, n, device
        self.network = feature_network(network, device)

    @torch.no_grad()
    def _features(self, pictures: Any) -> Tensor:
        parts = (torch.as_tensor(pictures).float() / self.white).split(_BATCH)
        return torch.cat([self.network(part.to(self.device)).cpu().double() for part in parts])

    @cached_property
    def real(self) -> Tensor:
        indices, features = spread_over(self.split, self.n), []
        with progress_bar("Features of held-out pictures", len(indices), "picture") as bar:
            for some, batch in batches(self.split, indices, _BATCH):
                features.append(self._features(batch.x))
                bar.update(len(some))
        return torch.cat(features)

    def metrics(self, samples: Iterable[Any], prefix: str) -> dict[str, float]:
        """`samples` yields batches in the data's own values."""
        sampled = torch.cat([self._features(batch) for batch in samples])
        counts = {"quality_samples": len(sampled), "quality_examples": len(self.real)}
        return {f"{prefix}/{name}": value for name, value in (distances(self.real, sampled) | counts).items()}

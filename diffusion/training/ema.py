"""An exponential moving average of the weights."""

import copy

from torch import nn
from torch.optim.swa_utils import get_ema_multi_avg_fn


class MovingAverage:
    """A second model, so that the trained weights are never swapped out."""

    def __init__(self, source: nn.Module, decay: float) -> None:
        self.source, self.decay = source, decay
        self.model = copy.deepcopy(source).requires_grad_(False).eval()
        self.averages, self.weights = list(self.model.parameters()), list(source.parameters())

    def update(self, step: int) -> None:
        """The decay warms up, so that a short run is not an average with its random start."""
        get_ema_multi_avg_fn(min(self.decay, (1 + step) / (10 + step)))(self.averages, self.weights, step)
        for ours, theirs in zip(self.model.buffers(), self.source.buffers(), strict=True):
            ours.copy_(theirs)  # averaging would corrupt constant tables

"""Sampling from the masked transformer block after block, with the clean tokens' keys and values kept."""

from typing import TYPE_CHECKING

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .attention import Memory, at_last_tokens
from .convolution import convolved, reach_of, without_padding
from .ngrams import NOTHING, windows
from .transformer import Sight

if TYPE_CHECKING:
    from .masked import Transformer


class Continuation:
    def __init__(self, network: "Transformer", is_shifted: bool, labels: Tensor | None) -> None:
        self.network, self.is_shifted, self.labels = network, is_shifted, labels
        self.cache: dict[int, tuple[Tensor, Tensor]] = {}
        self.recent: dict[int, Tensor] = {}  # each convolution's inputs at a row's last clean tokens
        self.recent_tokens: Tensor | None = None  # as many as an n-gram reaches back
        self.memory: Memory | None = None
        self.last: Tensor | None = None  # each row's state at its last clean token

    def append(self, tokens: Tensor, lengths: Tensor) -> None:
        if self.memory is None:
            self.memory = Memory(len(tokens), tokens.device)
            if self.is_shifted:
                tokens, lengths = F.pad(tokens, (1, 0), value=self.network.mask), lengths + 1
        if tokens.shape[1]:
            hidden = self._run(tokens, torch.zeros(len(tokens), device=tokens.device), lengths, is_clean=True)
            self.last = at_last_tokens(hidden, lengths, self.last)

    def logits(self, z: Tensor, t: Tensor, lengths: Tensor) -> Tensor:
        hidden = self.last if self.is_shifted else self._run(z, t, lengths, is_clean=False)
        return self.network.head(self.network.norm(hidden))

    def _run(self, tokens: Tensor, t: Tensor, lengths: Tensor, is_clean: bool) -> Tensor:
        assert self.memory is not None
        backbone, (positions, visible) = self.network.backbone, self.memory.next(tokens.shape[1], lengths, is_clean)

        def attend(q: Tensor, k: Tensor, v: Tensor, layer: int) -> Tensor:
            if layer in self.cache:
                k, v = (torch.cat(pair, dim=2) for pair in zip(self.cache[layer], (k, v), strict=True))
            if is_clean:
                self.cache[layer] = k, v
            return F.scaled_dot_product_attention(q, k, v, attn_mask=visible)

        def convolve(values: Tensor, along: nn.Conv2d, layer: int) -> Tensor:
            reach, (rows, length, width) = reach_of(along), values.shape
            ends = lengths.to(values.device)[:, None]
            values = without_padding(values, torch.arange(length, device=values.device) >= ends)
            values = torch.cat([self.recent.get(layer, values.new_zeros(rows, reach, width)), values], dim=1)
            if is_clean:
                places = ends + torch.arange(reach, device=values.device)
                self.recent[layer] = values.take_along_dim(places[..., None], dim=1)
            return convolved(values, along, is_causal=is_clean)[:, reach:]

        condition = backbone.conditions(t[:, None], self.labels, torch.tensor([not is_clean], device=t.device))
        x = self.network.embedded(tokens, self._windows(tokens, lengths, is_clean))
        return backbone.run(x, positions, condition, Sight(attend, convolve))

    def _windows(self, tokens: Tensor, lengths: Tensor, is_clean: bool) -> Tensor:
        reach = self.network.ngrams - 1
        before = tokens.new_full((len(tokens), reach), NOTHING) if self.recent_tokens is None else self.recent_tokens
        tokens = torch.cat([before, tokens], dim=1)
        if is_clean:
            places = lengths.to(tokens.device)[:, None] + torch.arange(reach, device=tokens.device)
            self.recent_tokens = tokens.gather(1, places)
        return windows(tokens, None, reach + 1)[:, reach:]

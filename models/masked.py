"""Denoisers for tokens: (batch, L) with the mask as id V, to logits (batch, L, V).

With `hidden_at`, which indexes the flattened (batch, L), they return the last hidden state there, and
`output_layer()` turns it into logits. The loss uses that to skip the positions that it does not score.
"""

import math
from collections.abc import Sequence
from typing import Literal

import torch
import torch.nn.functional as F
from einops import rearrange
from torch import Tensor, nn

from .attention import causally, in_two_halves
from .continuation import Continuation
from .convolution import from_the_left, over_two_halves
from .layers import require_positive, zeroed
from .ngrams import NgramEmbedding, windows, windows_of_two_halves
from .transformer import Sight, TransformerBackbone
from .unet import UNetBackbone, convolution, grid_shape

__all__ = ["Transformer", "UNet"]


class Transformer(nn.Module):
    """For whole sequences and for blocks. `shape` is one example's; its tokens are read in flattened order.

    `convolutions` has a kernel size for each of the first layers, where a gated convolution then takes the place of
    attention. The last layer always attends. `expansion` is the width of each MLP, as a multiple of `width`.
    With `ngrams` above 1, each token is also embedded together with those before it, up to so many in all.
    """

    def __init__(
        self,
        shape: Sequence[int],
        vocab_size: int,
        *,
        classes: int = 0,
        width: int = 144,
        depth: int = 3,
        heads: int = 4,
        dropout: float = 0.0,
        time_conditioning: bool = False,
        absolute_positions: bool = True,
        activation: Literal["relu", "squared_relu"] = "relu",
        convolutions: Sequence[int] = (),
        expansion: int = 4,
        ngrams: int = 1,
        activation_checkpointing: bool = False,
    ) -> None:
        super().__init__()
        require_positive(ngrams=ngrams)
        self.classes, self.mask, self.ngrams = classes, vocab_size, ngrams
        length = math.prod(shape) if absolute_positions else None
        self.backbone = TransformerBackbone(
            length,
            width,
            depth,
            heads,
            dropout,
            time_conditioning,
            classes,
            activation_checkpointing,
            activation,
            convolutions,
            expansion,
        )
        self.embedding = nn.Embedding(vocab_size + 1, width)
        nn.init.normal_(self.embedding.weight, std=0.25)  # small enough for the first updates to move it
        self.norm, self.head = nn.LayerNorm(width), nn.Linear(width, vocab_size)
        self.ngram_embedding = NgramEmbedding(ngrams, width) if ngrams > 1 else None

    def forward(
        self,
        z: Tensor,
        t: Tensor,
        padding: Tensor | None = None,
        labels: Tensor | None = None,
        *,
        clean: Tensor | None = None,
        blocks: Tensor | None = None,
        hidden_at: Tensor | None = None,
    ) -> Tensor:
        """With `clean`, it is a block model, and `t` is (batch, L). Without `blocks`, each position is a block."""
        hidden = self.hidden_at(z, t, hidden_at, padding, labels, clean, blocks)
        return self.head(hidden) if hidden_at is None else hidden

    def hidden_at(
        self,
        z: Tensor,
        t: Tensor,
        positions: Tensor | None,
        padding: Tensor | None = None,
        labels: Tensor | None = None,
        clean: Tensor | None = None,
        blocks: Tensor | None = None,
    ) -> Tensor:
        backbone = self.backbone
        if clean is None:
            return self.norm(
                backbone(self.embedded(z, windows(z, padding, self.ngrams)), t, labels, padding, positions)
            )
        place = torch.arange(z.shape[1], device=z.device)[None]
        if self.is_shifted(blocks is None):
            tokens = F.pad(clean[:, :-1], (1, 0), value=self.mask)
            padding = None if padding is None else F.pad(padding[:, :-1], (1, 0))
            sight, recent = Sight(causally(padding), from_the_left(padding)), windows(tokens, padding, self.ngrams)
            condition = backbone.conditions(t[:, :1], labels)
        else:
            tokens, blocks = torch.cat([clean, z], dim=1), place.expand_as(z) if blocks is None else blocks
            attend = in_two_halves(blocks, padding, len(backbone.blocks), backbone.head_width)
            sight = Sight(attend, over_two_halves(blocks, padding))
            recent = windows_of_two_halves(clean, z, blocks, padding, self.ngrams)
            is_noisy = torch.arange(2 * z.shape[1], device=z.device) >= z.shape[1]
            place, condition = place.repeat(1, 2), backbone.conditions(t.repeat(1, 2), labels, is_noisy)
        return self.norm(backbone.run(self.embedded(tokens, recent), place, condition, sight, positions))

    def embedded(self, tokens: Tensor, recent: Tensor) -> Tensor:
        x = self.embedding(tokens)
        return x if self.ngram_embedding is None else x + self.ngram_embedding(recent)

    def is_shifted(self, is_autoregressive: bool) -> bool:
        """Then one causal pass predicts each next token, and the mask stands before the first."""
        return is_autoregressive and self.backbone.conditioning.time is None

    def continuation(self, is_autoregressive: bool, labels: Tensor | None = None) -> Continuation:
        return Continuation(self, self.is_shifted(is_autoregressive), labels)

    def output_layer(self) -> nn.Linear:
        return self.head


class UNet(nn.Module):
    """A U-Net on pixels as tokens, which are flattened from `shape` = (channels, ...)."""

    def __init__(
        self,
        shape: Sequence[int],
        vocab_size: int,
        *,
        classes: int = 0,
        width: int = 32,
        multipliers: Sequence[int] = (1, 2),
        blocks: int = 1,
        attention_levels: Sequence[int] = (),
        dropout: float = 0.0,
        time_conditioning: bool = False,
        signals_as_images: bool = True,
        channels_last: bool = False,
        activation_checkpointing: bool = False,
    ) -> None:
        super().__init__()
        self.classes = classes
        self.shape, self.symbols = grid_shape(shape, signals_as_images), vocab_size + 1
        channels, *sizes = self.shape
        layout = width, multipliers, blocks, attention_levels, dropout, time_conditioning, classes
        self.backbone = UNetBackbone(*layout, activation_checkpointing, len(sizes), channels_last=channels_last)
        self.embedding = nn.Embedding(channels * self.symbols, width)  # each channel has its own symbols
        self.positions = nn.Parameter(torch.randn(width, *sizes) * 0.5)
        self.to_channels = convolution(len(sizes))(self.backbone.out_channels, channels * width, 1)
        self.head = zeroed(nn.Linear(width, vocab_size))

    def forward(self, z: Tensor, t: Tensor, labels: Tensor | None = None, *, hidden_at: Tensor | None = None) -> Tensor:
        return self.head(self._hidden(z, t, labels)) if hidden_at is None else self.hidden_at(z, t, hidden_at, labels)

    def hidden_at(self, z: Tensor, t: Tensor, positions: Tensor, labels: Tensor | None = None) -> Tensor:
        return self._hidden(z, t, labels).flatten(0, 1)[positions]

    def output_layer(self) -> nn.Linear:
        return self.head

    def _hidden(self, z: Tensor, t: Tensor, labels: Tensor | None = None) -> Tensor:
        channels = self.shape[0]
        offsets = self.symbols * torch.arange(channels, device=z.device).view(-1, *[1] * (len(self.shape) - 1))
        pixels = self.embedding(z.reshape(-1, *self.shape) + offsets).sum(1)
        features = self.backbone(pixels.movedim(-1, 1).contiguous() + self.positions, t, labels)
        return rearrange(F.silu(self.to_channels(features)).flatten(2), "b (c d) l -> b (c l) d", c=channels)

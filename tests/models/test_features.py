import itertools

import pytest
import torch
from diffusion.models.features import NoiseFeatures
from diffusion.models.ngrams import NgramEmbedding, windows

from tests.support import randomised


def test_an_ngram_embedding_depends_on_its_own_tokens_and_no_others():
    embedding, tokens = randomised(NgramEmbedding(3, 4)), torch.arange(8).repeat(2, 1)
    tokens[1, 2] = 7
    first, second = embedding(windows(tokens, None, 3))
    assert (first != second).any(1).nonzero().flatten().tolist() == [2, 3, 4]


def test_the_trigrams_of_an_alphabet_are_told_apart():
    every = torch.tensor(list(itertools.product(range(27), repeat=3)))
    found = randomised(NgramEmbedding(3, 4))(every[:, None])
    assert len(found.unique(dim=0)) > 0.99 * len(every)


@pytest.mark.parametrize("axis", [0, 1, 2])
def test_an_edge_shows_along_its_own_axis_and_nowhere_else(axis):
    volume = torch.zeros(4, 4, 4).index_fill(axis, torch.tensor([2, 3]), -0.5)
    features = NoiseFeatures(1, 256, torch.tensor([10.0, -10.0]), edge_axes=3)
    channels = features(volume[None, None], torch.tensor([0.5]))[0]
    signed, size = channels[-6:].unflatten(0, (3, 2)).unbind(1)
    expected = torch.zeros(3, 4, 4, 4, dtype=torch.bool)
    expected[axis].index_fill_(axis, torch.tensor([1]), True)
    assert len(channels) == features.out_channels and (signed < 0).equal(expected) and size.equal(-signed)

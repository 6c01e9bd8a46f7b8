import torch
import torch.nn.functional as F

from benchmarks.variance import spread, usual_masked_estimate
from diffusion.masked import MaskedLoss, linear_schedule
from tests.support import generator


def test_variance_is_a_third_of_evenly_spaced_t_with_inverse_weights():
    vocab, noise = 17, generator()
    transition = (1.5 * torch.randn(vocab, vocab, generator=noise)).softmax(1)
    tokens = [torch.randint(vocab, (32,), generator=noise)]
    for _ in range(63):
        tokens.append(torch.multinomial(transition[tokens[-1]], 1, generator=noise)[:, 0])
    x = torch.stack(tokens, dim=1)
    after, before = (F.pad(table.log(), (0, 0, 0, 1)) for table in (transition, transition.T))

    def from_neighbours(z, t):
        z = F.pad(z, (1, 1), value=vocab)
        return after[z[:, :-2]] + before[z[:, 2:]]

    loss = MaskedLoss(linear_schedule(), vocab)
    our_mean, ours = spread(lambda noise: loss(from_neighbours, x, noise).nelbo, 64, 2000)
    usual_mean, usual = spread(lambda noise: usual_masked_estimate(loss, from_neighbours, x, noise), 64, 2000)
    assert abs(our_mean - usual_mean) < 4 * ((ours + usual) / 2000) ** 0.5
    assert usual / ours >= 3

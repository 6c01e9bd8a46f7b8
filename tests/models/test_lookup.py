import pytest
import torch
from diffusion.models.masked import Transformer

from diffusion.masked import MaskedLoss, linear_schedule
from tests.support import generator, randomised


@pytest.mark.parametrize("depth", [1, 2])
@pytest.mark.parametrize("options", [{}, {"absolute_positions": False}, {"activation_checkpointing": True}], ids=str)
def test_the_lookup_gives_the_loss_and_gradients_of_the_plain_projection(depth, options):
    model, results = randomised(Transformer((20,), 7, width=16, depth=depth, **options)), []
    x, padding = torch.randint(7, (6, 16), generator=generator()), torch.arange(16).expand(6, -1) >= 13
    projected_rows = []
    model.backbone.blocks[0].qkv.register_forward_hook(lambda _, inputs, out: projected_rows.append(out.shape[:-1]))
    for is_training in (True, False):
        terms = MaskedLoss(linear_schedule(), 7)(model.train(is_training), x, generator(), padding=padding)
        results.append((terms.nelbo, torch.autograd.grad(terms.objective, list(model.parameters()))))
    torch.testing.assert_close(*results, atol=1e-5, rtol=1e-4)
    assert projected_rows[0] == () and projected_rows[-1] == (6, 16)  # training projects only the norm's bias

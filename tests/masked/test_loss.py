import pytest
import torch
from diffusion.models.masked import Transformer, UNet

from diffusion import UserError
from diffusion.masked import MaskedLoss, MaskedSchedule, cosine_schedule, linear_schedule, polynomial_schedule
from tests.support import generator, randomised

TOKENS = torch.randint(7, (5, 16), generator=generator())


def uniform(z, t):
    return torch.zeros(*z.shape, 7)


@pytest.mark.parametrize("timed", [False, True])
@pytest.mark.parametrize("network", [Transformer, UNet])
def test_sparse_head_gives_the_loss_and_gradients_of_full_logits(network, timed):
    model, results = randomised(network((1, 4, 4), 7, width=16, time_conditioning=timed)), []
    for denoiser in (model, lambda z, t: model(z, t)):
        terms = MaskedLoss(linear_schedule(), 7, chunk_size=8)(denoiser, TOKENS, generator())
        results.append((terms.nelbo, terms.simple, torch.autograd.grad(terms.objective, list(model.parameters()))))
    torch.testing.assert_close(*results, atol=1e-5, rtol=1e-4)


def test_logits_are_computed_in_fixed_chunks_at_masked_positions_only():
    model, sizes, masks = Transformer((16,), 7, width=16), [], []
    model.norm.register_forward_hook(lambda _, inputs, output: sizes.append(len(output)))
    model.embedding.register_forward_hook(lambda _, inputs, output: masks.append(int((inputs[0] == 7).sum())))
    MaskedLoss(linear_schedule(), 7, chunk_size=8)(model, TOKENS, generator())
    assert sizes[0] % 8 == 0 and masks[0] <= sizes[0] < masks[0] + 8

    model.head.register_forward_hook(lambda _, inputs, output: sizes.append(len(output)))
    with torch.no_grad():
        MaskedLoss(linear_schedule(), 7, chunk_size=8)(model, TOKENS, generator())
    assert sizes[2:] == [8] * (sizes[0] // 8)


def test_padding_is_invisible_whatever_fills_it():
    model, padding = randomised(Transformer((16,), 7, width=16)), torch.arange(16).expand(5, -1) >= 11
    loss = MaskedLoss(linear_schedule(), 7)
    first, second = (loss(model, TOKENS.masked_fill(padding, fill), generator(), padding=padding) for fill in (-100, 5))
    torch.testing.assert_close(first.nelbo, second.nelbo)
    assert first.dims.tolist() == [11] * 5


@pytest.mark.parametrize("empty_rows", [2, 5])
def test_rows_with_nothing_to_score_cost_nothing(empty_rows):
    padding = (torch.arange(5) < empty_rows)[:, None].expand(-1, 16)
    model = randomised(Transformer((16,), 7, width=16))
    terms = MaskedLoss(linear_schedule(), 7)(model, TOKENS, generator(), padding=padding)
    terms.objective.backward()
    assert not terms.nelbo[:empty_rows].any() and not terms.dims[:empty_rows].any()
    assert all(parameter.grad.isfinite().all() for parameter in model.parameters())


def test_labels_reach_the_denoiser():
    seen = []
    MaskedLoss(linear_schedule(), 7)(
        lambda z, t, labels: seen.append(labels) or uniform(z, t), TOKENS, labels=TOKENS[:, 0]
    )
    assert seen[0].equal(TOKENS[:, 0])


def test_arithmetic_is_float32_under_autocast_and_tables_survive_a_cast():
    model, loss = randomised(Transformer((16,), 7, width=16)), MaskedLoss(cosine_schedule(), 7).bfloat16()
    exact = loss(model, TOKENS, generator())
    with torch.autocast("cpu", torch.bfloat16):
        mixed = loss(model, TOKENS, generator())
    assert mixed.nelbo.dtype == mixed.objective.dtype == torch.float32
    assert loss.schedule.alpha.dtype == torch.float64
    torch.testing.assert_close(mixed.nelbo, exact.nelbo, rtol=0.03, atol=0)


def test_named_schedules_have_their_formulas():
    t = torch.arange(5, dtype=torch.float64) / 4
    torch.testing.assert_close(linear_schedule(4).alpha, 1 - t)
    torch.testing.assert_close(cosine_schedule(4).alpha, torch.cos(torch.pi * t / 2))
    torch.testing.assert_close(polynomial_schedule(4, 0.5).alpha, 1 - t.sqrt())


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda: MaskedSchedule([1, 0.3, 0.5, 0]), r"strictly decreasing.*alphas\[2\] = 0.5"),
        (lambda: MaskedSchedule([1, 0.5, 0.5, 0]), "strictly decreasing"),
        (lambda: MaskedSchedule([1, 0.5, 1e-9]), "end at exactly 0"),
        (lambda: MaskedSchedule([0.999, 0.5, 0]), "start at exactly 1"),
        (lambda: MaskedSchedule([1, float("nan"), 0]), "finite"),
        (lambda: MaskedSchedule([]), "non-empty"),
        (lambda: MaskedSchedule("linear"), "list of numbers"),
        (lambda: linear_schedule(0), "at least 1"),
        (lambda: linear_schedule(10**12), "at most"),
        (lambda: polynomial_schedule(power=0), "positive"),
        (lambda: polynomial_schedule(power=9), "rounds to nothing"),
        (lambda: MaskedLoss(linear_schedule(), 7, "hybrid"), "elbo, simple"),
        (
            lambda: MaskedLoss(linear_schedule(), 7)(uniform, torch.tensor([[1, 7]])),
            "Token 7 .row 0, position 1. is out",
        ),
        (lambda: MaskedLoss(linear_schedule(), 7)(uniform, torch.tensor([[-1, 2]])), "Token -1"),
        (lambda: MaskedLoss(linear_schedule(), 7)(uniform, TOKENS.float()), "integer tokens"),
        (lambda: MaskedLoss(linear_schedule(), 7)(uniform, TOKENS[:0]), "empty"),
        (lambda: MaskedLoss(linear_schedule(), 7)(uniform, TOKENS, padding=TOKENS), "bool tensor"),
        (
            lambda: MaskedLoss(linear_schedule(), 7)(lambda z, t: torch.zeros(5, 16, 8), TOKENS),
            "no column for the mask",
        ),
    ],
)
def test_mistakes_are_named(mistake, message):
    with pytest.raises(UserError, match=message):
        mistake()

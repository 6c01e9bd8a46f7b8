"""Tiny masked models, and their likelihoods by enumeration, straight from the two chains' definitions."""

import functools
import itertools
import math

import torch


class TableDenoiser:
    def __init__(self, case):
        self.bias, self.slope, self.coupling = (
            torch.tensor(case[name], dtype=torch.float64) for name in ("bias", "slope", "coupling")
        )

    def __call__(self, z, t):
        return self.bias + self.slope * t[:, None, None] + self.coupling[torch.arange(z.shape[1]), z].sum(1)


def random_case(seed, vocab_size, length, alphas):
    noise = torch.Generator().manual_seed(seed)
    shapes = {"bias": (length,), "slope": (length,), "coupling": (length, vocab_size + 1, length)}
    tables = {name: torch.randn(*shape, vocab_size, generator=noise).tolist() for name, shape in shapes.items()}
    return {"vocab_size": vocab_size, "length": length, "alphas": alphas, **tables}


class Enumeration:
    def __init__(self, case):
        self.alpha, self.mask = case["alphas"], case["vocab_size"]
        self.steps, denoiser = len(self.alpha) - 1, TableDenoiser(case)

        @functools.cache
        def predict(z, j):
            return (
                denoiser(torch.tensor([z]), torch.tensor([j / self.steps], dtype=torch.float64))[0].softmax(-1).tolist()
            )

        self.predict = predict

    def paths(self, x, free):
        """(q(path | x), p(path)) of every forward path. A path is the step at which each free token is masked."""
        alpha = self.alpha
        for times in itertools.product(range(1, self.steps + 1), repeat=len(free)):
            masked_at = dict(zip(free, times, strict=True))
            q = p = 1.0
            for j in range(1, self.steps + 1):
                z = tuple(self.mask if masked_at.get(i, math.inf) <= j else token for i, token in enumerate(x))
                for i, time in masked_at.items():
                    if time > j:
                        q *= alpha[j] / alpha[j - 1]
                    elif time == j:
                        q *= 1 - alpha[j] / alpha[j - 1]
                        p *= (alpha[j - 1] - alpha[j]) / (1 - alpha[j]) * self.predict(z, j)[i][x[i]]
                    else:
                        p *= (1 - alpha[j - 1]) / (1 - alpha[j])
            yield q, p

    def likelihoods(self, x, free=None):
        paths = list(self.paths(x, range(len(x)) if free is None else free))
        evidence = sum(p for _, p in paths)
        return {
            "nelbo": sum(q * math.log(q / p) for q, p in paths),
            "nll": -math.log(evidence),
            "kl_gap": sum(q * math.log(q / (p / evidence)) for q, p in paths),
        }

    def plain_language_model_loss(self, x):
        """j uniform, tokens masked independently: expected summed cross-entropy over the expected number of masks."""
        total = masks = 0.0
        for j, flags in itertools.product(range(1, self.steps + 1), itertools.product([False, True], repeat=len(x))):
            chance = math.prod(1 - self.alpha[j] if flag else self.alpha[j] for flag in flags)
            z = tuple(self.mask if flag else token for flag, token in zip(flags, x, strict=True))
            total -= chance * sum(math.log(self.predict(z, j)[i][x[i]]) for i, flag in enumerate(flags) if flag)
            masks += chance * sum(flags)
        return total / masks


def time_free(case):
    return case | {"slope": (0 * torch.tensor(case["slope"])).tolist()}

"""How often an example's score lies within 1.96 `nelbo_se` of its score from a great many passes.

python benchmarks/example_errors.py RUN [EXAMPLES]
"""

import sys

import numpy as np

import diffusion

PASSES, MANY, SEEDS = (10, 40, 100), 1000, 3


def main(run: str, examples: str = "100") -> None:
    model = diffusion.load(run)

    def scores(passes: int, seed: int) -> np.ndarray:
        rows = model.score(limit=int(examples), passes=passes, seed=seed).tables["examples"]
        return np.array([[row[name] for row in rows] for name in ("nelbo", "nelbo_se")])

    reference, _ = scores(MANY, SEEDS)
    for passes in PASSES:
        nats, errors = np.stack([scores(passes, seed) for seed in range(SEEDS)], axis=1)
        misses = nats - reference
        covered, size = (abs(misses) < 1.96 * errors).mean(), np.sqrt((errors**2).mean() / (misses**2).mean())
        print(f"{passes} passes: {covered:.0%} of {misses.size} covered; the errors' RMS is {size:.2f} of the misses'")


if __name__ == "__main__":
    main(*sys.argv[1:])

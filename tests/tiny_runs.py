"""The runs that the tests of evaluation, sampling, export and reports share."""

import json

import numpy as np

from tests.commands import TINY, train

TEXT = "".join(f"line {n} says {'ab' * (n % 5)} and {n * n % 7}.\n" for n in range(120))
_LEARNS = ["trainer.max_steps=12", "trainer.val_every=6", "optimizer.lr=0.02"]
_TEXT = ["experiment=masked_text", "model.depth=1", "model.heads=2", "data.path={root}/text.txt"]
_GAUSSIAN = ["experiment=gaussian_digits", "schedule.steps=20", "model.multipliers=[1]"]
_PAIRS = ["data.path={root}/pairs.jsonl", "data.prompt_field=question", "data.field=answer"]
RECIPES = {
    "masked": ["experiment=masked_digits", "model.depth=1"],
    "gaussian": _GAUSSIAN,
    "continuous": [*_GAUSSIAN, "schedule.steps=null"],
    "learned": [*_GAUSSIAN, "loss=hybrid", "loss.prediction=x0"],
    "masked_classes": ["experiment=masked_digits", "model.depth=1", "conditional=true"],
    "gaussian_classes": [*_GAUSSIAN, "conditional=true"],
    "text": [*_TEXT, "data.length=24", "data.tokenizer=chars"],
    "timed": [*_TEXT, "data.length=6", "model.time_conditioning=true"],
    "pairs": [*_TEXT, *_PAIRS],
    "padded_pairs": [*_TEXT, *_PAIRS, "data.end_token=false"],
    "autoregressive": [*_TEXT, "data.length=24", "loss.block_size=1"],
    "blocks": [*_TEXT, "data.layout=lines", "loss.block_size=3"],
    "vectors": [
        "experiment=gaussian_images",
        "model=transformer",
        "model.depth=1",
        "schedule.steps=20",
        "data.path={root}/vectors.npy",
    ],
}


class TinyRuns:
    def __init__(self, root):
        self.root = root
        (root / "text.txt").write_text(TEXT)
        pairs = [{"question": f"{n}+{n}=", "answer": f"{2 * n}"} for n in range(80)]
        (root / "pairs.jsonl").write_text("\n".join(map(json.dumps, pairs)))
        np.save(root / "vectors.npy", np.random.default_rng(0).normal([100, -3], [20, 0.1], (200, 2)))

    def __getitem__(self, name):
        run = self.root / name
        if not run.exists():
            train(*TINY, *_LEARNS, *(part.format(root=self.root) for part in RECIPES[name]), f"run_dir={run}")
        return run

"""How often a classifier of real digits recognises a conditional model's samples as their class.

    python benchmarks/recognition.py RUN...

Each RUN is masked_digits or gaussian_digits with conditional=true. The samples are exact ones, with no guidance.
"""

import sys

import numpy as np
from sklearn.svm import SVC

import diffusion
from diffusion.data import digits

SAMPLES = 300


def main(runs: list[str]) -> None:
    splits = digits().splits
    train, val = (splits[name].batch(np.arange(len(splits[name]))) for name in ("train", "val"))
    classifier = SVC(gamma=0.001).fit(train.x.flatten(1), train.labels)
    print(f"real held-out digits: {classifier.score(val.x.flatten(1), val.labels):.1%}")
    for run in runs:
        samples = diffusion.load(run).sample(SAMPLES).reshape(SAMPLES, -1)
        print(f"{run}: {classifier.score(samples, np.arange(SAMPLES) % 10):.1%}", flush=True)


if __name__ == "__main__":
    main(sys.argv[1:])

"""Today's defaults against those of an earlier commit, at shares of its training time.

    git clone . EARLIER && git -C EARLIER checkout d71e2ca
    python benchmarks/release.py EARLIER OUT experiment=masked_text data.path=tinyshakespeare.txt --shares 0.5 1

Each side runs its own code and its own train.py. Their steps are timed in turns, and today's side gets as many as fit
in each share. One evaluator scores both, paired by example. Run again with the same OUT, it reuses the runs.
"""

import argparse
import os
import subprocess
import sys
from pathlib import Path

from timing import interleaved

import diffusion
from diffusion.runs.folder import RunFolder

# For both commits. It runs in the commit's benchmarks folder, whose ours.py builds a learner as train.py does.
STEPS = """
import sys, torch
from ours import config_of, learner_of
from diffusion.data.stream import TrainingStream
from {building} import build_data
config = config_of(*sys.argv[1:])
learner = learner_of(config, data := build_data(config), torch.device("cuda" if torch.cuda.is_available() else "cpu"))
stream = TrainingStream(data.splits["train"], 0, config["trainer"]["batch_size"])
for step, _ in enumerate(sys.stdin):
    print(learner.train_step(step, stream[step]).sum().item(), flush=True)
"""
QUIET = ("logger=csv", "trainer.samples=0", "trainer.val_every=1000000", "trainer.val_passes=1")


class Commit:
    def __init__(self, folder: Path, environment: dict[str, str]) -> None:
        self.folder, self.environment = folder.absolute(), os.environ | environment

    def train(self, run: Path, overrides: list[str]) -> diffusion.Model:
        if not RunFolder(run).summary.exists():
            command = [sys.executable, "-P", self.folder / "train.py", *overrides, *QUIET, f"run_dir={run}"]
            subprocess.run(command, env=self.environment, check=True, stdout=subprocess.DEVNULL)
        return diffusion.load(run)

    def steps(self, overrides: list[str]) -> subprocess.Popen[str]:
        building = "runs.building" if (self.folder / "diffusion" / "runs").exists() else "trained.assembly"
        command = [sys.executable, "-c", STEPS.format(building=f"diffusion.{building}"), *overrides]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        return subprocess.Popen(command, cwd=self.folder / "benchmarks", env=self.environment, **pipes)


def installed(clone: Path, out: Path) -> Commit:
    if not (site := out / "site").exists():
        options = "--quiet", "--no-deps", "--no-build-isolation", "--no-index", "--target", site
        subprocess.run([sys.executable, "-m", "pip", "install", *options, clone.absolute()], check=True)
    if not (site / "diffusion").exists():  # today's package would stand in for it unnoticed
        sys.exit(f"Installing {clone} left no package in {site}. Delete that folder, and try again.")
    return Commit(clone, {"PYTHONPATH": str(site), "ELBO_DIFFUSION_CACHE": str(out / "cache")})


def step_ratio(earlier: Commit, today: Commit, overrides: list[str]) -> float:
    def step(process: subprocess.Popen[str]) -> float:
        print(file=process.stdin, flush=True)
        return float(process.stdout.readline())

    with earlier.steps(overrides) as theirs, today.steps(overrides) as ours:
        seconds = interleaved({"earlier": lambda: step(theirs), "today": lambda: step(ours)}, rounds=60)
    print(f"A step: {seconds['earlier']:.3f} s then, {seconds['today']:.3f} s today", flush=True)
    return seconds["earlier"] / seconds["today"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("earlier", type=Path)
    parser.add_argument("out", type=Path)
    parser.add_argument("overrides", nargs="+", help="for both sides, with absolute paths")
    parser.add_argument("--shares", type=float, nargs="+", default=[0.5, 1.0])
    parser.add_argument("--limit", type=int, default=1000, help="held-out examples")
    options = parser.parse_args()

    out, today = options.out.absolute(), Commit(Path(__file__).parent.parent, {})
    earlier = installed(options.earlier, out)
    theirs = earlier.train(out / "earlier", options.overrides).score(limit=options.limit)
    ratio, steps = step_ratio(earlier, today, options.overrides), theirs.settings["step"]
    print(f"Then, {steps:,} steps: {theirs.metrics['test/bits_per_dim']:.3f} on the {theirs.settings['split']} split")
    for share in options.shares:
        limit = f"trainer.max_steps={int(share * steps * ratio)}"
        ours = today.train(out / f"today-{share}", [*options.overrides, limit]).score(limit=options.limit)
        difference, error = ours.difference(theirs).values()
        print(
            f"Today, {ours.settings['step']:,} steps in {ours.settings['step'] / ratio / steps:.2f} of its time: "
            f"{ours.metrics['test/bits_per_dim']:.3f}, {difference:+.3f} ± {error:.3f}",
            flush=True,
        )


if __name__ == "__main__":
    main()

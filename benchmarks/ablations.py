"""What each default is worth: the held-out bound after a short run without it.

python benchmarks/ablations.py tinyshakespeare.txt FASHION_MNIST_FOLDER
"""

import sys
from collections.abc import Callable, Sequence

import torch
from ours import config_of, learner_of
from peer_runs import held_out_bound
from torch import nn

from diffusion.data.stream import TrainingStream
from diffusion.runs.building import build_data
from diffusion.support.hardware import pick_device

Change = Callable[[nn.Module], None]
COMMON = ["", "seed=1", *(f"optimizer=adamw optimizer.lr={rate}" for rate in (0.001, 0.003, 0.01))]


def heads_that_start_uniform(denoiser: nn.Module) -> None:
    for block in denoiser.backbone.blocks:
        if block.convolution is None:
            block.qkv.bias.zero_()


def unit_embeddings(denoiser: nn.Module) -> None:
    denoiser.embedding.reset_parameters()


def random_output_layers(denoiser: nn.Module) -> None:
    for layer in denoiser.modules():
        if isinstance(layer, nn.Linear | nn.Conv2d) and not layer.weight.any():
            layer.reset_parameters()


def bound_after(steps: int, overrides: list[str], change: Change | None) -> float:
    config, device = config_of(f"trainer.max_steps={steps}", *overrides), pick_device()
    data = build_data(config)
    learner = learner_of(config, data, device)
    if change is not None:
        torch.manual_seed(0)
        with torch.no_grad():
            change(learner.module.denoiser)
        learner.average.denoiser.load_state_dict(learner.module.denoiser.state_dict())
    stream = TrainingStream(data.splits["train"], config["seed"], config["trainer"]["batch_size"])
    for step in range(steps):
        learner.train_step(step, stream[step])
    return held_out_bound(learner.average.loss, learner.average.denoiser, data, device)


def compare(experiment: str, path: str, steps: int, variants: Sequence[str | Change]) -> None:
    print(f"{experiment}, bits/dim after {steps} steps")
    for variant in variants:
        keys, change = (variant, None) if isinstance(variant, str) else ("", variant)
        bound = bound_after(steps, [f"experiment={experiment}", f"data.path='{path}'", *keys.split()], change)
        print(f"  {change.__name__ if change else keys or 'the defaults':<40}{bound:.3f}", flush=True)


def main(text: str, images: str) -> None:
    masked = ["loss.favour_few_masks=false", heads_that_start_uniform, unit_embeddings]
    compare("masked_text", text, 400, [*COMMON, *masked])
    gaussian = ["model.noise_features=false", "schedule=linear", random_output_layers]
    compare("gaussian_images", images, 200, [*COMMON, *gaussian])


if __name__ == "__main__":
    if len(sys.argv) != 3:
        sys.exit(__doc__)
    main(*sys.argv[1:])

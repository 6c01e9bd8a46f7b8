"""Time, arithmetic and memory. Contenders take turns, so that a noisy machine slows them alike."""

import multiprocessing
import re
import statistics
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch
from torch.utils.flop_counter import FlopCounterMode

from diffusion.training.hardware import uses_bfloat16

Step = Callable[[], object]


def now() -> float:
    if torch.cuda.is_available():
        torch.cuda.synchronize()
    return time.perf_counter()


def interleaved(steps: Mapping[str, Step], rounds: int, warm_up: int = 2) -> dict[str, float]:
    """Each one's median seconds."""
    times: dict[str, list[float]] = {name: [] for name in steps}
    for _ in range(warm_up + rounds):
        for name, step in steps.items():
            began = now()
            step()
            times[name].append(now() - began)
    return {name: statistics.median(seconds[warm_up:]) for name, seconds in times.items()}


def flops(step: Step) -> int:
    """Of the matrix products and convolutions."""
    with FlopCounterMode(display=False) as counter:
        step()
    return counter.get_total_flops()


def peak_flops_per_second(device: torch.device) -> float:
    size, dtype = 1536 if device.type == "cpu" else 8192, torch.bfloat16 if uses_bfloat16("auto", device) else None
    left, right = torch.randn(2, size, size, device=device, dtype=dtype)
    return 2 * size**3 / min(interleaved({"product": lambda: left @ right}, 3)["product"] for _ in range(3))


def _resident(field: str) -> int:
    return 1024 * int(re.findall(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[0])


def _peak_of(make_step: Callable[..., Step], arguments: tuple[Any, ...]) -> int:
    before, step = _resident("VmRSS"), make_step(*arguments)
    for _ in range(3):
        step()
    return torch.cuda.max_memory_allocated() if torch.cuda.is_available() else _resident("VmHWM") - before


def peak_megabytes(make_step: Callable[..., Step], *arguments: Any) -> float:
    """Weights, optimizer and activations, in a process of its own. Linux only."""
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        return pool.apply(_peak_of, (make_step, arguments)) / 1e6

"""Throughput and the time remaining. They stay out of metrics.csv, which is the same for every repeat of a run."""

import time

from diffusion.evaluation.metrics import Metrics

SPEED_COLUMNS = ("speed/steps_per_second", "speed/examples_per_second", "speed/seconds_remaining")


class Speedometer:
    def __init__(self, step: int, max_steps: int, batch_size: int) -> None:
        self.max_steps, self.batch_size = max_steps, batch_size
        self.first = self.previous = step, time.perf_counter()

    def read(self, step: int) -> Metrics:
        """The rate since the last reading. The time remaining is from the whole run's, so it counts validation."""
        now, (last_step, then) = time.perf_counter(), self.previous
        self.previous = step, now
        if step == last_step:
            return {}
        rate, overall = (step - last_step) / (now - then), (step - self.first[0]) / (now - self.first[1])
        return dict(zip(SPEED_COLUMNS, (rate, rate * self.batch_size, (self.max_steps - step) / overall), strict=True))

"""Logging to Weights & Biases: offline unless asked, and never with a prompt."""

import html
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from diffusion.core.errors import UserError, first_line
from diffusion.evaluation.metrics import Metrics


@dataclass(frozen=True)
class WandbLogger:
    mode: Literal["offline", "online", "disabled"] = "offline"
    project: str = "elbo-diffusion"
    entity: str | None = None
    name: str | None = None
    group: str | None = None
    tags: tuple[str, ...] = ()

    @contextmanager
    def open(
        self, folder: Path, run_id: str, config: dict[str, Any]
    ) -> Iterator[Callable[[Metrics, Path | None], None]]:
        """A function that logs one row. The run is finished on leaving, so each job of a sweep has its own."""
        is_online = self.mode == "online"
        if not is_online:
            os.environ.setdefault("WANDB_ERROR_REPORTING", "false")  # offline means that nothing is sent
        import wandb  # slow, so only when it is used

        try:
            if is_online and not wandb.login(prompt=False, verify=False):
                raise UserError("logger.mode=online needs a key. Run `wandb login`, or use logger.mode=offline.")
            place: dict[str, Any] = {"project": self.project, "entity": self.entity, "id": run_id}
            run = wandb.init(
                mode=self.mode,
                **({} if "WANDB_SWEEP_ID" in os.environ else place),  # an agent has chosen them
                name=self.name or f"{folder.parent.name}/{folder.name}",
                group=self.group,
                tags=self.tags,
                resume="allow",  # offline too, or syncing a later part would replace the history of the first
                dir=folder,
                config=config,
                settings=wandb.Settings(console="off", silent=not is_online),
            )
        except wandb.Error as error:
            raise UserError(
                f"wandb did not start: {first_line(error)}. Use logger.mode=offline or logger=csv."
            ) from error

        def log(row: Metrics, samples: Path | None) -> None:
            media: dict[str, Any] = {}
            if samples is not None and samples.suffix == ".png":
                media["samples"] = wandb.Image(str(samples))
            elif samples is not None:
                media["samples"] = wandb.Html(f"<pre>{html.escape(samples.read_text(encoding='utf-8'))}</pre>")
            run.log(row | media, step=int(row["step"]), commit=True)

        exit_code = 1
        try:
            yield log
            exit_code = 0
        finally:
            run.finish(exit_code)

"""A run's folder: its files, and the lock that keeps a second run out."""

import os
import re
import shlex
import sys
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import yaml
from filelock import FileLock, Timeout

from diffusion.core.errors import UserError, first_line
from diffusion.runs.config import OBJECT, SECTIONS, Config, filled_in
from diffusion.runs.trust import as_plain_data, foreign_targets
from diffusion.support.storage import read_bytes, read_json, write_errors_explained, write_json, write_text

_MAX_CONFIG = 2**22  # bytes


class RunFolder:
    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(os.path.abspath(Path(path).expanduser()))  # noqa: PTH100 (links stay as the user wrote them)
        self.config = self.path / "config.yaml"
        self.metrics = self.path / "metrics.csv"
        self.speed = self.path / "speed.csv"
        self.summary = self.path / "summary.json"
        self.tokenizer = self.path / "tokenizer.json"
        self.identity = self.path / "run_id.txt"
        self.facts = self.path / "facts.json"  # what reports need, so that they open no checkpoint
        self.data = self.path / "data.json"  # what was read, and how
        self.risk_curve = self.path / "risk_curve.csv"
        self.examples = self.path / "val_examples.csv"  # of the last validation
        self.extremes = self.path / "val_extremes.json"  # its best and worst examples
        self.samples = self.path / "samples"
        self.report = self.path / "report.html"
        self.failure = self.path / "failure.json"  # of a sweep's job
        self.last = self.path / "checkpoints" / "last.ckpt"
        self.best = self.path / "checkpoints" / "best.ckpt"

    @contextmanager
    def locked(self) -> Iterator[None]:
        """The system releases the lock when its process dies, so a killed run leaves none behind."""
        lock = FileLock(self.path / ".lock")
        with write_errors_explained(self.path):
            self.path.mkdir(parents=True, exist_ok=True)
            try:
                lock.acquire(timeout=1)
            except Timeout:
                raise UserError(
                    f"Another run is using {self.path}. Stop it first, or choose another run_dir."
                ) from None
        try:
            yield
        finally:
            lock.release()

    def holds_a_run(self) -> bool:
        return any(path.exists() for path in (self.config, self.metrics, self.summary, self.last, self.best))

    def is_sweep(self) -> bool:
        return (self.path / "multirun.yaml").exists()

    def read_config(self) -> Config:
        """As plain YAML: nothing in it is interpolated or imported."""
        try:
            config = yaml.safe_load(read_bytes(self.config, _MAX_CONFIG))
        except (OSError, ValueError, RecursionError, yaml.YAMLError) as error:
            reason = error.strerror if isinstance(error, OSError) else first_line(error)
            raise UserError(f"{self.path} is not a run folder: its config.yaml cannot be read ({reason}).") from error
        if not isinstance(config, dict) or not all(isinstance(config.get(section), dict) for section in SECTIONS):
            raise UserError(f"{self.path} is not a run folder: its config.yaml is not one of this package's.")
        return filled_in(as_plain_data(config, self.config))

    def write_config(self, config: Config) -> None:
        write_text(self.config, yaml.safe_dump(config, sort_keys=False, allow_unicode=True))

    def run_id(self) -> str:
        """wandb knows the run by it. A folder that is not where it was trained may be a copy, and gets a new one."""
        if asked := os.environ.get("WANDB_RUN_ID"):
            is_job = RunFolder(self.path.parent).is_sweep()  # its siblings see the same variable
            chosen = f"{asked}-{self.path.name}" if is_job else asked
        else:
            chosen = self._stored_id() or uuid.uuid4().hex[:12]
        write_text(self.identity, chosen + "\n")
        return chosen

    def _stored_id(self) -> str | None:
        with suppress(OSError, UserError):
            is_at_home = os.path.realpath(str(self.read_config().get("run_dir"))) == os.path.realpath(self.path)
            found = re.fullmatch(rb"\s*([\w-]+)\s*", read_bytes(self.identity, 128))  # wandb makes a path of it
            if found and is_at_home and not self.identity.is_symlink():
                return found[1].decode()
        return None

    def read_summary(self) -> dict[str, float] | None:
        try:
            return read_json(self.summary, "a summary")
        except UserError:
            return None

    def write_summary(self, metrics: dict[str, float]) -> None:
        write_json(self.summary, metrics)

    def earlier_checkpoint(self, step: int) -> Path:
        return self.last.with_name(f"step-{step:08}.ckpt")

    def earlier_checkpoints(self) -> list[Path]:
        """The oldest first."""
        return sorted(self.last.parent.glob("step-*[0-9].ckpt"), key=lambda path: (len(path.name), path.name))

    def resume_command(self, config: Config) -> str:
        if any(OBJECT in config[section] for section in SECTIONS):
            return f"repeat the call of diffusion.train, with run_dir={str(self.path)!r}"
        script = sys.argv[0]
        program = f"python {shlex.quote(script)}" if Path(script).name == "train.py" else "diffusion-train"
        return f"{program} {shlex.quote(f'resume={self.path}')}" + (
            " allow_code=true" if foreign_targets(config) else ""
        )

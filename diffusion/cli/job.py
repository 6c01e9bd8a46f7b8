"""One Hydra job: a single run, or one of a sweep's."""

from contextlib import suppress
from pathlib import Path

from hydra.core.hydra_config import HydraConfig
from hydra.types import RunMode
from omegaconf import DictConfig

from diffusion.api.job import Job
from diffusion.cli.messages import show_plain_warnings
from diffusion.core.errors import UserError
from diffusion.runs.folder import RunFolder
from diffusion.support.storage import write_json
from diffusion.training.experiment import Given
from diffusion.training.launchers import Place
from diffusion.training.signals import Stopped


def _warn_on_rank_0(place: Place) -> None:
    show_plain_warnings(visible=place.rank == 0)


def run_job(cfg: DictConfig) -> float:
    """Returns the validation bound in bits/dim, for sweepers to minimise."""
    hydra = HydraConfig.get()
    is_sweep, output_dir = hydra.mode == RunMode.MULTIRUN, Path(hydra.runtime.output_dir)
    if is_sweep or output_dir != Path.cwd():
        folder = RunFolder(output_dir)
    elif cfg.resume or cfg.run_dir:
        folder = RunFolder(str(cfg.resume or cfg.run_dir))
    else:
        raise UserError("run_dir is empty. Name a folder, or leave the key out.")
    job = Job.from_hydra(cfg, hydra.overrides.task, hydra.runtime.choices, folder)
    try:
        job.settle({})
        metrics, _ = job.run(Given(), _warn_on_rank_0)
    except Exception as error:
        if is_sweep and not folder.summary.exists():  # for the sweep's table; a finished run is left as it is
            message = str(error) if isinstance(error, UserError) else f"{type(error).__name__}: {error}"
            with suppress(UserError, TypeError):
                write_json(folder.failure, {"message": message, "config": job.config})
        raise
    except Stopped as stopped:
        raise stopped.as_exit() from None
    return metrics["val/bits_per_dim"]

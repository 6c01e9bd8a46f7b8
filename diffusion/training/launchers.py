"""This process's place among the ranks, as torchrun or srun has set it."""

import os
from dataclasses import dataclass

from lightning.fabric.plugins.environments import SLURMEnvironment, TorchElasticEnvironment

from diffusion.core.errors import UserError


@dataclass(frozen=True)
class Place:
    rank: int = 0
    ranks: int = 1
    local_rank: int = 0
    local_ranks: int = 1
    address: str = "127.0.0.1"
    port: int = 0


def _number(name: str, default: int = 0) -> int:
    return int(os.environ.get(name, default))


def _under_srun() -> Place:
    """From the step's variables. Lightning's reader goes by the job's, and refuses a plain `srun -n 8`."""
    ranks, nodes = _number("SLURM_STEP_NUM_TASKS"), _number("SLURM_STEP_NUM_NODES", 1)
    spread = os.environ.get("SLURM_STEP_TASKS_PER_NODE", "")  # such as 4(x2), or 5,3
    if ranks % nodes or len({part.partition("(")[0] for part in spread.split(",")}) > 1:
        raise UserError(
            f"srun has spread {ranks} tasks unevenly over {nodes} nodes. Give each the same with --ntasks-per-node."
        )
    hosts = os.environ.get("SLURM_STEP_NODELIST") or os.environ.get("SLURM_NODELIST", "127.0.0.1")
    address = os.environ.get("MASTER_ADDR") or SLURMEnvironment.resolve_root_node_address(hosts)
    port = _number("MASTER_PORT", 15_000 + (_number("SLURM_JOB_ID") + 101 * _number("SLURM_STEP_ID")) % 10_000)
    return Place(_number("SLURM_PROCID"), ranks, _number("SLURM_LOCALID"), ranks // nodes, address, port)


def place_from_launcher() -> Place | None:
    """Set if a launcher has started one process a device. torchrun may itself run under srun, so it comes first."""
    if TorchElasticEnvironment.detect():
        counts = map(_number, ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE"))
        rank, ranks, local_rank, local_ranks = counts
        return Place(rank, ranks, local_rank, local_ranks, os.environ["MASTER_ADDR"], _number("MASTER_PORT"))
    return _under_srun() if _number("SLURM_STEP_NUM_TASKS") > 1 else None  # sbatch alone sets no step

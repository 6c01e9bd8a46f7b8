"""Starting one process for each device of this machine, and watching over them."""

import multiprocessing
import os
import signal
import socket
import traceback
from collections.abc import Callable
from multiprocessing.connection import Connection, wait
from multiprocessing.context import SpawnContext
from typing import Any

import torch

from diffusion.core.errors import UserError
from diffusion.support.parallel import die_with_parent
from diffusion.training.launchers import Place
from diffusion.training.signals import Stopped, StopRequest


def _run_rank(job: Callable[[Place], Any], place: Place, threads: int, results: Connection) -> None:
    die_with_parent()
    torch.set_num_threads(threads)
    try:
        results.send(job(place))
    except (UserError, Stopped) as error:
        results.send(error)
    except Exception:
        results.send(RuntimeError(f"Rank {place.rank} failed.\n{traceback.format_exc()}"))


def _process_context() -> SpawnContext:
    return multiprocessing.get_context("spawn")  # CUDA does not survive a fork


def _free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def run_on_devices(job: Callable[[Place], Any], devices: int) -> Any:
    """Rank 0's result. If any rank fails, the others are ended and its error is raised here, once."""
    context, port = _process_context(), _free_port()
    threads = torch.get_num_threads() if "OMP_NUM_THREADS" in os.environ else max(torch.get_num_threads() // devices, 1)
    processes, pipes = [], []
    # The ranks inherit this, so Ctrl-C reaches them only once they can act on it.
    on_interrupt = signal.signal(signal.SIGINT, signal.SIG_IGN)
    for rank in range(devices):
        receiver, sender = context.Pipe(duplex=False)
        place = Place(rank, devices, rank, devices, port=port)
        processes.append(context.Process(target=_run_rank, args=(job, place, threads, sender)))
        processes[-1].start()
        sender.close()
        pipes.append(receiver)
    signal.signal(signal.SIGINT, on_interrupt)

    def pass_on() -> None:
        for process in processes:
            process.terminate()

    outcomes: dict[int, Any] = {}
    try:
        with StopRequest(pass_on) as stop:
            while len(outcomes) < devices:
                # Time out to look at exit codes: a dead rank's loader workers keep its pipe open.
                ready = wait([pipe for rank, pipe in enumerate(pipes) if rank not in outcomes], timeout=0.5)
                for rank, (process, pipe) in enumerate(zip(processes, pipes, strict=True)):
                    if rank not in outcomes and (pipe in ready or not process.is_alive()):
                        outcomes[rank] = _outcome(rank, pipe, stop.signal_number)
            for process in processes:
                process.join(timeout=30)
    finally:
        for process in processes:
            process.join(timeout=2)  # time to close the logs, if it is ending anyway
            process.kill()
            process.join()
    if isinstance(outcomes[0], Stopped):
        raise Stopped(outcomes[0].message, stop.signal_number or outcomes[0].signal_number)
    return outcomes[0]


def _outcome(rank: int, pipe: Connection, signal_number: int) -> object:
    """What the rank sent. Raises at once where the other ranks would be left waiting for it."""
    try:
        if not pipe.poll():
            raise EOFError
        outcome = pipe.recv()
    except EOFError:
        if signal_number:
            raise Stopped("Stopped before training began.", signal_number) from None
        raise UserError(f"Rank {rank} was killed, perhaps for lack of memory. The last checkpoint is intact.") from None
    if isinstance(outcome, Exception):
        raise outcome
    return outcome

"""One message, and no traceback, for a user's mistake."""

import io
import logging
import os
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager

from tqdm import tqdm

from diffusion.api.hydra_errors import as_user_errors
from diffusion.core.errors import UserError, printable


def show_plain_warnings(visible: bool = True) -> None:
    shown = set[str]()  # a command may read the same data several times

    def show(message: Warning | str, *_: object, **__: object) -> None:
        if visible and str(message) not in shown:
            shown.add(str(message))
            tqdm.write(printable(f"warning: {message}"), file=sys.stderr)

    warnings.showwarning = show
    for library in ("lightning.fabric", "lightning.pytorch"):
        logging.getLogger(library).setLevel(logging.WARNING)
    logging.getLogger("hydra.utils").setLevel(logging.CRITICAL)  # it logs what it also raises
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")  # a terminal that lacks ± must not end a run


@contextmanager
def reported_plainly() -> Iterator[None]:
    os.environ["HYDRA_FULL_ERROR"] = "1"  # so that errors reach this handler, and a real bug keeps its traceback
    show_plain_warnings()
    try:
        with as_user_errors():
            yield
    except UserError as error:
        sys.exit(printable(f"error: {error}"))
    except BrokenPipeError:  # as under `| head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(141)
    except KeyboardInterrupt:
        print("Interrupted. What was saved before is intact.", file=sys.stderr)
        sys.exit(130)

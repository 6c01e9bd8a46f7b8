"""Writing files so that a kill or a full disk leaves the old version whole."""

import csv
import errno
import io
import json
import math
import os
import re
import stat
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO

from diffusion.core.errors import UserError, first_line


@contextmanager
def write_errors_explained(path: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, RuntimeError) as error:
        # torch.save answers a failed write with an error of its own.
        cause = error if isinstance(error, OSError) else error.__context__
        if not isinstance(cause, OSError):
            raise
        is_full = cause.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
        fix = "Free some space and run the same command" if is_full else "Choose another run_dir, or out"
        raise UserError(f"Cannot write {path}: {cause.strerror}. What was saved before is intact. {fix}.") from error


@contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """A sibling file, which takes the place of `path` only once it is whole and on the disk."""
    partial = path.with_name(f".{path.name}.partial")
    try:
        with write_errors_explained(path):
            path.parent.mkdir(parents=True, exist_ok=True)
            partial.unlink(missing_ok=True)  # it may be a link that somebody planted
            with partial.open("xb") as file:
                yield file
                file.flush()
                os.fsync(file.fileno())
            partial.replace(path)
    finally:
        with suppress(OSError):
            partial.unlink()


def write_text(path: Path, text: str) -> None:
    with replacing(path) as file:
        file.write(text.encode(errors="backslashreplace"))


def write_json(path: Path, content: Mapping[str, Any]) -> None:
    """JSON has no NaN or infinity, so such entries are left out."""
    finite = {name: value for name, value in content.items() if not isinstance(value, float) or math.isfinite(value)}
    write_text(path, json.dumps(finite, indent=2, ensure_ascii=False) + "\n")


def as_cell(value: Any) -> Any:
    """A spreadsheet would run text that begins like a formula. After an apostrophe it stays text."""
    is_formula = isinstance(value, str) and value.lstrip().startswith(("=", "+", "-", "@"))
    return f"'{value}" if is_formula and not re.fullmatch(r"[-+]?\d+\.?\d*(e[-+]?\d+)?", value) else value


def write_csv(path: Path, rows: Sequence[Mapping[str, Any]]) -> None:
    text, names = io.StringIO(), list(dict.fromkeys(name for row in rows for name in row))
    writer = csv.writer(text, lineterminator="\n")
    writer.writerows([as_cell(cell) for cell in cells] for cells in [names, *(map(row.get, names) for row in rows)])
    write_text(path, text.getvalue())


def read_bytes(path: Path, limit: int = 2**30) -> bytes:
    """Of a file in a run's folder, which may be a pipe or a link to a device that never ends."""
    status = path.stat()
    if not stat.S_ISREG(status.st_mode) or status.st_size > limit:
        raise OSError(errno.EINVAL, f"it is not a plain file of at most {limit:,} bytes")
    return path.read_bytes()


def read_json(path: Path, what: str) -> dict[str, Any]:
    try:
        content = json.loads(read_bytes(path))
    except (OSError, ValueError, RecursionError) as error:
        reason = error.strerror if isinstance(error, OSError) else first_line(error)
        raise UserError(f"Cannot read {path} as {what}: {reason}.") from error
    if not isinstance(content, dict):
        raise UserError(f"Cannot read {path} as {what}: it holds no JSON object.")
    return content


def read_csv(path: Path) -> list[dict[str, str]]:
    """Nothing if there is no such file. A last row that is still being written, or was cut by a kill, is left out."""
    try:
        text = read_bytes(path).decode("utf-8-sig", errors="replace") if path.exists() else ""
        rows = list(csv.DictReader(io.StringIO(text.lstrip(), newline=None)))
    except (OSError, csv.Error) as error:
        raise UserError(f"Cannot read {path}: {getattr(error, 'strerror', None) or first_line(error)}.") from error
    if rows and not text.endswith("\n") and None in rows[-1].values():
        rows.pop()
    return [row for row in rows if any(row.values())]


def require_readable_version(path: Path, version: object, newest: int) -> None:
    if not isinstance(version, int):
        raise UserError(f"{path} has no format version, so it was not written by this package.")
    if version > newest:
        raise UserError(
            f"{path} has format version {version}, and this release reads up to {newest}. Upgrade elbo-diffusion."
        )


def require_new_folder(folder: Path) -> None:
    """Results are never mixed with older ones, or written over them."""
    with write_errors_explained(folder):
        if folder.exists() and not (folder.is_dir() and all(path.name.startswith(".") for path in folder.iterdir())):
            raise UserError(f"{folder} exists and is not an empty folder. Choose another out=, or remove it.")
        nearest = next(path for path in (folder.absolute(), *folder.absolute().parents) if path.exists())
        if not (nearest.is_dir() and os.access(nearest, os.W_OK)):
            raise UserError(f"Cannot write in {nearest}. Choose another out=.")

"""FASTA and FASTQ, through Biopython's parsers."""

import io
import itertools
from collections.abc import Iterator
from typing import TextIO

from diffusion.core.errors import UserError, first_line, import_extra
from diffusion.data.tokens.pieces import MAX_LINE


def read_sequences(stream: TextIO, label: str, format: str) -> Iterator[tuple[int, str, str]]:
    """Each one's number, the first word of its header, and the sequence without its qualities."""
    purpose = f"Reading {label} as {format.upper()}"
    lines = (f"{line.strip()}\n" for line in iter(lambda: stream.readline(MAX_LINE), "") if line.strip())
    if format == "fasta":
        lines = (line for line in lines if not line.startswith((";", "#")))  # comments
        parser = import_extra("Bio.SeqIO.FastaIO", "bio", purpose).SimpleFastaParser
    else:
        parser = import_extra("Bio.SeqIO.QualityIO", "bio", purpose).FastqGeneralIterator
    start = next(lines, "")
    if start and start[0] != (">" if format == "fasta" else "@"):
        raise UserError(f"{label} does not begin as {format.upper()} does. For plain text, set data.format=text.")
    try:
        for number, (header, sequence, *_) in enumerate(parser(_LineStream(itertools.chain([start], lines))), 1):
            yield number, header.strip().partition(" ")[0], sequence
    except (UserError, UnicodeError):
        raise
    except ValueError as error:
        raise UserError(f"{label} is not valid {format.upper()}: {first_line(error)}.") from error


class _LineStream(io.TextIOBase):
    """Lines as the open file that Biopython's parsers expect."""

    def __init__(self, lines: Iterator[str]) -> None:
        self.lines = lines

    def read(self, size: int | None = -1) -> str:
        return "" if size == 0 else "".join(self.lines)

    def readline(self, size: int = -1) -> str:  # type: ignore[override]
        return next(self.lines, "")

"""Reading each format of text. What is slow to parse is left in blocks, which the tokenizing processes take apart."""

import io
import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, TextIO

import numpy as np

from diffusion.core.errors import UserError
from diffusion.data import tables
from diffusion.data.arrays.stored import StoredArray, npy_array, raw_array
from diffusion.data.decoding import open_text, stored_position
from diffusion.data.hub import Table, parquet_table
from diffusion.data.tokens.formats import ID_FORMATS
from diffusion.data.tokens.pieces import (
    CHAT_FIELDS,
    ID_FIELDS,
    IDS_FIELD,
    MAX_LINE,
    Fields,
    Piece,
    cut,
    parse_json,
    without_nul,
)
from diffusion.data.tokens.sequences import read_sequences

MAX_JSON = 2**30  # characters of a file that is one JSON value, and so is read whole
RECORD_FORMATS = ("jsonl", "json", "csv", "raw_tsv", "parquet", "hub")
_BLOCK = 2**18
_TITLE_ROWS = 20
Advance = Callable[[int], object]  # reports progress: a data set's rows, or the bytes of a file as it is stored


class Source(NamedTuple):
    content: Path | Table | str  # a string is the text itself
    format: str
    only: tuple[str, tuple[str, ...]] | None = None  # a split column, and its values for this split

    @property
    def label(self) -> str:
        content = self.content
        return (
            content.label
            if isinstance(content, Table)
            else str(content)
            if isinstance(content, Path)
            else "the built-in text"
        )

    @property
    def work(self) -> int:
        return self.content.stat().st_size if isinstance(self.content, Path) else len(self.content)

    def includes(self, record: Any) -> bool:
        return self.only is None or (isinstance(record, dict) and str(record.get(self.only[0])).strip() in self.only[1])


class Lines(NamedTuple):
    """Whole lines of a file, not yet taken apart."""

    text: str
    source: Source
    first: int

    def numbered(self) -> Iterator[tuple[int, str]]:
        """Those that are not blank. Joined files keep their byte order marks."""
        lines = (line.lstrip("\ufeff").rstrip() for line in self.text.split("\n"))
        return ((number, line) for number, line in enumerate(lines, self.first) if line)


class Record(NamedTuple):
    content: Any
    source: str
    line: int


Chunk = Lines | Record | Piece


def id_array(source: Source) -> StoredArray:
    path = Path(source.label)
    array = npy_array(path) if source.format == "npy" else raw_array(path, np.dtype(source.format).newbyteorder("<"))
    if array.dtype.kind not in "iu" or len(array.shape) > 2:
        raise UserError(f"{path} must hold integer token ids in 1 or 2 dimensions; got {array.dtype} in {array.shape}.")
    return array


@dataclass(frozen=True)
class TextReader:
    fields: Fields
    encoding: str | None

    def chunks(self, source: Source, advance: Advance) -> Iterator[Chunk]:
        if source.format in ID_FORMATS:
            yield from self._ids(source, advance)
        elif source.format in RECORD_FORMATS and source.format != "jsonl":
            yield from (record for record in self.records(source, advance) if source.includes(record.content))
        else:
            with self._opened(source, advance) as (stream, report):
                for chunk in self._from_text(stream, source):
                    yield chunk
                    report()

    def pieces(self, chunk: Chunk) -> tuple[list[Piece], int]:
        """And the number of records that had nothing to score."""
        if isinstance(chunk, Piece):
            return [chunk], 0
        if isinstance(chunk, Lines) and chunk.source.format == "text":
            label = chunk.source.label
            pieces = [Piece(text, label, number) for number, text in chunk.numbered()]
            return [without_nul(piece) for piece in pieces] if "\0" in chunk.text else pieces, 0
        found = [self.fields.pieces(*record) for record in (_parsed(chunk) if isinstance(chunk, Lines) else [chunk])]
        return [piece for pieces in found for piece in pieces], sum(not pieces for pieces in found)

    def records(self, source: Source, advance: Advance = id, columns: list[str] | None = None) -> Iterator[Record]:
        if source.format in ("parquet", "hub"):
            yield from self._table_records(source, advance, columns)
            return
        with self._opened(source, advance) as (stream, report):
            records: Iterator[Record]
            if source.format == "jsonl":
                records = (record for lines in _line_blocks(stream, source) for record in _parsed(lines))
            else:
                records = self._json_records(stream, source) if source.format == "json" else self._rows(stream, source)
            for number, record in enumerate(records):
                yield record
                if number % 1024 == 0:
                    report()

    @contextmanager
    def _opened(self, source: Source, advance: Advance) -> Iterator[tuple[TextIO, Callable[[], None]]]:
        """A stream, and a function that reports how far it has been read."""
        if not isinstance(source.content, Path):
            yield io.StringIO(str(source.content)), lambda: None
            return
        with open_text(source.content, self.encoding) as stream:
            reported = 0

            def report() -> None:
                nonlocal reported
                advance(stored_position(stream) - reported)
                reported = stored_position(stream)

            yield stream, report
            report()

    def _from_text(self, stream: TextIO, source: Source) -> Iterator[Chunk]:
        if source.format in ("fasta", "fastq"):
            yield from (
                Record({"id": name, self.fields.field: text}, source.label, n)
                for n, name, text in read_sequences(stream, source.label, source.format)
            )
        elif source.format == "jsonl" or self.fields.by_line:
            yield from _line_blocks(stream, source)
        else:
            line, label = 1, source.label
            for number, block in enumerate(cut(stream)):
                yield without_nul(Piece(block, label, line, starts_document=number == 0, spans_lines=True))
                line += block.count("\n")

    def _ids(self, source: Source, advance: Advance) -> Iterator[Piece]:
        """A 1-D array is a stream, and a 2-D array has one example a row."""
        array, done = id_array(source), 0
        if self.fields.by_line and len(array.shape) == 1:
            raise UserError(f"{source.label} is one stream of token ids, with no lines. Set data.layout=packed.")
        for chunk in array.chunks():
            for number, ids in enumerate(chunk if chunk.ndim == 2 else [chunk], done):
                yield Piece("", source.label, number, starts_document=False, spans_lines=chunk.ndim == 1, ids=ids)
            advance(source.work * len(chunk) // array.shape[0])
            done += len(chunk)

    def _table_records(self, source: Source, advance: Advance, columns: list[str] | None) -> Iterator[Record]:
        table = source.content if isinstance(source.content, Table) else parquet_table(Path(source.label))
        if columns is None:
            needed = [name for name in (self.fields.field, self.fields.prompt_field) if name]
            if missing := [name for name in needed if name not in table.columns]:
                raise UserError(
                    f"{table.label} has no column '{missing[0]}'. Set data.field to one of: {', '.join(table.columns)}."
                )
            columns = [*needed, "attention_mask", *ID_FIELDS, *(source.only or ())[:1]]
        for number, row in enumerate(table.rows([name for name in table.columns if name in columns or not columns]), 1):
            yield Record(row, table.label, number)
            advance(source.work * number // len(table) - source.work * (number - 1) // len(table))

    def _json_records(self, stream: TextIO, source: Source) -> Iterator[Record]:
        """A list of records or of texts, alone or as the only list in an object. A record's "line" is its number."""
        blocks = list(itertools.islice(iter(lambda: stream.read(2**20), ""), MAX_JSON // 2**20 + 1))
        if len(blocks) > MAX_JSON // 2**20:
            raise UserError(f"{source.label} is one JSON value of over {MAX_JSON:,} characters. Save it as JSON lines.")
        content = parse_json("".join(blocks), source.label, 1)
        lists = (
            {name: one for name, one in content.items() if isinstance(one, list)} if isinstance(content, dict) else {}
        )
        if isinstance(content, dict) and (
            self.fields.field in content or lists.keys() & {*CHAT_FIELDS, IDS_FIELD} or not lists
        ):
            content = [content]
        elif len(lists) == 1:
            (content,) = lists.values()
        elif lists:  # such as train and test
            content = [
                _as_record(one, self.fields.field, {"split": name}) for name, group in lists.items() for one in group
            ]
        for number, one in enumerate(content if isinstance(content, list) else [content], 1):
            yield Record(_as_record(one, self.fields.field, {}), source.label, number)

    def _rows(self, stream: TextIO, source: Source) -> Iterator[Record]:
        """The header is the first row that has the field in it."""
        path, wanted = Path(source.label), [name for name in (self.fields.field, self.fields.prompt_field) if name]

        def header_of(rows: Iterable[tables.Row]) -> list[str] | None:
            first_rows = (cells for _, cells in itertools.islice(rows, _TITLE_ROWS))
            return next((cells for cells in first_rows if tables.column_called(wanted[0], cells) is not None), None)

        def merit(rows: list[tables.Row], _: str) -> float:
            return len(header_of(rows) or ()) or max((len(cells) for _, cells in rows[:1]), default=0) / 1e6

        _, rows = tables.read_rows(stream, path, merit, source.format == "raw_tsv")
        rows, looked_at = itertools.tee(rows)
        _, first = next(looked_at, (1, []))
        del looked_at
        if (header := header_of(rows)) is None:
            raise UserError(
                f"{path} has no column '{wanted[0]}'. Set data.field to one of: {', '.join(first):.300}. "
                f"If the file has no header and each line is text, set data.format=text."
            )
        header = [cell.strip() for cell in header]
        for name in wanted:
            if (column := tables.column_called(name, header)) is not None:
                header[column] = name
        if twice := [name for name in wanted if header.count(name) > 1]:
            raise UserError(f"{path} has two columns called '{twice[0]}'. Rename one.")
        for row in rows:
            cells = tables.fitted(row, len(header), path)
            yield Record({name: cell.strip() for name, cell in zip(header, cells, strict=True)}, source.label, row[0])


def _as_record(one: Any, field: str, further: Mapping[str, str]) -> Any:
    record = {field: one} if isinstance(one, str) else one
    return {**further, **record} if isinstance(record, dict) else record


def _parsed(lines: Lines) -> Iterator[Record]:
    label = lines.source.label
    records = (Record(parse_json(text, label, number), label, number) for number, text in lines.numbered())
    return (record for record in records if lines.source.includes(record.content))


def _line_blocks(stream: TextIO, source: Source) -> Iterator[Lines]:
    first = 1
    while text := stream.read(_BLOCK):
        rest = stream.readline(MAX_LINE)
        if len(rest) == MAX_LINE:
            line = first + text.count("\n")
            raise UserError(f"{source.label}, line {line} has over {MAX_LINE:,} characters. Split it into lines.")
        yield Lines(text + rest, source, first)
        first += text.count("\n") + rest.count("\n")

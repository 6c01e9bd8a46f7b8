"""Tables of numbers or of pixels, a row an example: CSV, TSV, Parquet, and data sets of the hub."""

import itertools
import math
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from diffusion.core.errors import UserError
from diffusion.data import tables
from diffusion.data.account import Findings
from diffusion.data.arrays.array_labels import as_classes
from diffusion.data.arrays.options import ArrayOptions
from diffusion.data.arrays.readers import ArrayFile
from diffusion.data.arrays.stored import raw_array
from diffusion.data.arrays.table_layout import Layout, csv_merit, layout_of, split_header
from diffusion.data.decoding import open_text
from diffusion.data.hub import Table
from diffusion.data.journal import Journal, State
from diffusion.data.names import NO_NUMBER
from diffusion.data.split_names import assign_names

_TASK_CELLS, _MOST_SPLIT_VALUES = 2**17, 20
Rows = list[tuple[int, list[Any]]]
Groups = dict[str, tuple[NDArray, list[str], list[str | int]]]


@dataclass(frozen=True)
class _Parser:
    name: str
    layout: Layout
    has_decimal_commas: bool

    def _numbers(self, cell: Any) -> Any:
        if isinstance(cell, str):
            return float(cell.replace(",", ".") if self.has_decimal_commas else cell)
        return np.ravel(np.asarray(math.nan if cell is None else cell, float))

    def _refusal(self, line: int, cells: list[Any]) -> UserError:
        for column in self.layout.values:
            try:
                is_number = bool(np.isfinite(self._numbers(cells[column])).all())
            except (ValueError, TypeError):
                is_number = False
            if not is_number:
                return UserError(
                    f"{self.name}, line {line}: "
                    f"column '{self.layout.names[column]}' holds {cells[column]!r:.40}, which is "
                    f"not a finite number. Fix the row, name the column in data.label_field, or choose data.columns."
                )
        return UserError(f"{self.name}, line {line} has another number of values than the rows before it.")

    def __call__(self, rows: Rows) -> Groups:
        """The values, the labels, and the ids or else the lines, by what the split column says."""
        groups: dict[str, tuple[list[NDArray], list[str], list[str | int]]] = {}
        layout, width = self.layout, None
        for line, cells in rows:
            try:
                found = [self._numbers(cells[column]) for column in layout.values]
                values = np.array(found) if isinstance(cells[layout.values[0]], str) else np.hstack(found)
            except (ValueError, TypeError):
                raise self._refusal(line, cells) from None
            if not np.isfinite(values).all() or len(values) != (width := width or len(values)):
                raise self._refusal(line, cells)
            examples, labels, ids = groups.setdefault(
                "train" if layout.split is None else str(cells[layout.split]).strip(), ([], [], [])
            )
            examples.append(values)
            labels += [] if layout.label is None else [str(cells[layout.label]).strip()]
            ids.append(line if layout.id is None else str(cells[layout.id]).strip() or line)
        return {split: (np.stack(examples), labels, ids) for split, (examples, labels, ids) in groups.items()}


@contextmanager
def _opened(source: Path | Table, options: ArrayOptions, findings: Findings) -> Iterator[tuple[_Parser, Iterator[Any]]]:
    if isinstance(source, Table):
        layout = layout_of(source.columns, len(source.columns), source.label, options, findings)
        yield (
            _Parser(source.label, layout, False),
            enumerate((list(row.values()) for row in source.rows(source.columns)), 1),
        )
        return
    with open_text(source, options.encoding) as stream:
        delimiter, rows = tables.read_rows(stream, source, csv_merit)
        head = list(itertools.islice(rows, 50))
        header, body, width = split_header(head, source)
        has_commas = delimiter != "," and any(
            re.fullmatch(r"\s*[-+]?\d*,\d+\S*\s*", cell) for _, cells in body for cell in cells
        )
        if has_commas:
            findings.note("A comma in a number is taken for its decimal point.")
        parser = _Parser(str(source), layout_of(header, width, str(source), options, findings), delimiter != ",")
        yield parser, ((row[0], tables.fitted(row, width, source)) for row in itertools.chain(body, rows))


def _classes(labels: list[str], name: str, findings: Findings) -> NDArray | None:
    if not labels or {"", "None"} & set(labels):
        return None
    try:
        classes = as_classes(np.array([float(label.replace(",", ".")) for label in labels]))
    except ValueError:
        return np.array(labels)
    if classes is None:
        findings.note(f"The labels of {name} are not used, since they are not whole numbers or names.")
    return classes


def read_table(
    source: Path | Table, key: str, journal: Journal, options: ArrayOptions, findings: Findings
) -> tuple[list[ArrayFile], tuple[str, ...]]:
    """One array for each value of its split column. They lie in the journal as `key` and a number, in float64.

    Also returns the names of the columns of values.
    """

    def add(state: State, groups: Groups) -> None:
        for value, (examples, labels, ids) in groups.items():
            number = list(state["labels"]).index(value) if value in state["labels"] else len(state["labels"])
            if number == _MOST_SPLIT_VALUES:
                raise UserError(
                    f"The split column of {parser.name} has too many values. Leave it out with data.columns."
                )
            if state.setdefault("width", examples.shape[1]) != examples.shape[1]:
                raise UserError(f"The rows of {parser.name} do not all have the same number of values.")
            state["labels"].setdefault(value, []).extend(labels)
            state["ids"].setdefault(value, []).extend(ids)
            state["is_whole"] &= bool(((examples == np.round(examples)) & (examples >= 0) & (examples < 256)).all())
            journal.writer(f"{key}-{number}", np.float64).write(examples)

    with _opened(source, options, findings) as (parser, rows):
        count = 256 if isinstance(source, Table) else max(_TASK_CELLS // len(parser.layout.names), 1)
        tasks = iter(lambda: list(itertools.islice(rows, count)), [])
        state = journal.run(key, {"labels": {}, "ids": {}, "is_whole": True}, tasks, parser, add)
    if not state["labels"]:
        raise UserError(f"{parser.name} has no rows.")
    splits, suspicion = assign_names(state["labels"], f"the split column of {parser.name}", options.split_by_name)
    findings.suspect(suspicion)
    if parser.layout.split is not None:
        findings.note(
            f"The rows go by their split column: {', '.join(f'{value} to {split}' for value, split in splits.items())}."
        )
    arrays = []
    for number, (value, labels) in enumerate(state["labels"].items()):
        journal.writer(f"{key}-{number}", np.float64)  # a resumed preparation has not opened it yet
        array = replace(
            raw_array(journal.path_of(f"{key}-{number}"), np.dtype(np.float64), (state["width"],)), name=parser.name
        )
        names = [(one, NO_NUMBER) if isinstance(one, str) else (parser.name, one) for one in state["ids"][value]]
        classes = _classes(labels, parser.name, findings)
        arrays.append(ArrayFile(array, classes, splits[value], holds_whole_numbers=state["is_whole"], names=names))
    return arrays, tuple(parser.layout.names[column] for column in parser.layout.values)

"""Finding the table in a grid of cells: its separator, its header, and its blank margins."""

import csv
import io
import itertools
import warnings
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from avu.errors import AvuWarning, InputError
from avu.tables.limits import MAX_PARAMETERS, MAX_ROWS, check_limit
from avu.tables.table import Table, as_text, text_column, unique_names

Record = tuple[int, Sequence[Any]]

# Commas and spaces also occur inside cells, so the other separators get the first chance.
_SEPARATORS = "\t;|, "
_SAMPLE = 200


def split_text(text: str, source: str) -> Iterator[Record]:
    """The non-blank records of delimited text, each with its line number."""
    head = text[:500_000]
    separator = max(_SEPARATORS, key=lambda candidate: _regularity(head, candidate))
    reader = _reader(text, separator)
    line = 1
    try:
        for cells in reader:
            if "".join(cells).strip():
                yield line, cells
            line = reader.line_num + 1
    except csv.Error as error:
        raise InputError(
            f"line {line} of {source} cannot be read ({error}); check its quotes"
        ) from error


def _reader(text: str, separator: str) -> Any:
    return csv.reader(io.StringIO(text, newline=""), delimiter=separator, skipinitialspace=True)


def _regularity(text: str, separator: str) -> tuple[bool, bool, int]:
    """Ranks a separator by whether it cuts the last lines alike, and a header with them."""
    try:
        records = [
            cells for cells in itertools.islice(_reader(text, separator), _SAMPLE) if any(cells)
        ]
    except csv.Error:
        return False, False, 0
    widths = [len(cells) for cells in records]
    width = _usual(widths) if widths else 0
    split = [other for other in widths if other > 1]
    regular = width > 1 and widths.count(width) >= min(2, len(widths))
    return regular and separator != " ", regular, len(split) if separator != " " else 0


def _usual(counts: Sequence[int]) -> int:
    """The commonest count, and the largest of those that tie."""
    return max(Counter(counts).items(), key=lambda item: (item[1], item[0]))[0]


def tabulate(records: Iterable[Record], source: str, unit: str) -> Table:
    """Skip title rows and empty columns. A row of the wrong width is an error, never dropped."""
    rows = list(itertools.islice(records, MAX_ROWS + _SAMPLE))
    if not rows:
        raise InputError(f"{source} is empty")
    filled = [sum(as_text(cell) != "" for cell in cells) for _, cells in rows[:_SAMPLE]]
    # One name may be blank, as above a frame's index.
    enough = min(max(_usual(filled[len(filled) // 2 :]) - 1, 2), max(filled))
    start = next(i for i, count in enumerate(filled) if count >= enough)
    (header_line, header), body = rows[start], rows[start + 1 :]
    if start:
        message = f"the header of {source} is on {unit} {header_line}; what is above it is a title"
        warnings.warn(message, AvuWarning, stacklevel=2)
    names = [as_text(cell) for cell in header]
    while not names[-1]:
        names.pop()
    check_limit(len(names), 8 * MAX_PARAMETERS, "columns", "keep only the columns to fit")
    check_limit(len(body), MAX_ROWS, "rows or more", "fit a part of the table")
    for line, cells in body:
        if len(cells) < len(names) or any(map(as_text, cells[len(names) :])):
            raise InputError(
                f"{unit} {line} of {source} has {len(cells)} cells, but the header on {unit} "
                f"{header_line} has {len(names)}; repair or remove that row"
            )
    columns = [(name, text_column([cells[i] for _, cells in body])) for i, name in enumerate(names)]
    columns = [(name, cells) for name, cells in columns if name or any(cells)]
    unique_names([name for name, _ in columns])
    return Table(dict(columns), np.array([line for line, _ in body], int), f"{unit} # of {source}")

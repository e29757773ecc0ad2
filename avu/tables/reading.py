"""The one place where frames and files become tables. A file is known by its first bytes."""

import csv
import gzip
import io
import itertools
import os
import re
import warnings
import zipfile
import zlib
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from avu.errors import AvuWarning, InputError
from avu.tables.numbers import looks_numeric, missing_cells, with_its_decimal
from avu.tables.table import (
    MAX_FILE_BYTES,
    MAX_PARAMETERS,
    MAX_ROWS,
    Column,
    Reread,
    Table,
    as_text,
    cell_column,
    check_limit,
    each_part,
    if_damaged,
    joined,
    read_columns,
    read_frame,
    text_column,
    unique_names,
    whole,
)

# A line's or a row's number, and its cells.
Record = tuple[int, Sequence[Any]]
# How many lines show the separator and the header. Chosen by hand.
_SAMPLE = 200
_QUOTED_CELL = re.compile(r'(?<![^\s;|,])"(?:[^"]|"")*+"(?![^\s;|,])')
_WHOLE = re.compile(r"0|-?[1-9][0-9]{0,17}")
_PARQUET, _NPY = b"PAR1", b"\x93NUMPY"
_ARRAYS = ("x", "y", "id")
_TOO_LONG = "fit a part of the table"


def read_table(
    source: Any,
    *,
    decimal: str | None = None,
    encoding: str | None = None,
    sheet: str | None = None,
    vectors: Any = None,
) -> Table:
    """Read a table, with options that settle a file which is ambiguous without them.

    Args:
        source: A pandas or polars frame, or the path of a Parquet, Excel or (gzipped) text file.
            Or a folder of Parquet files, a dict of columns, a list of dicts, or arrays, as x,
            (x, y) or (x, y, id), which get those names.
        decimal, encoding: The decimal mark, "." or ",", and the encoding of text.
        sheet: The name of a workbook's sheet.
        vectors: A matrix or an .npy file, whose rows are the table's. It becomes the column "x".

    Returns:
        An object to pass wherever a table is expected.
    """
    _check_decimal(decimal)
    if vectors is not None:
        table = read_table(source, decimal=decimal, encoding=encoding, sheet=sheet)
        unique_names([*table.columns, _ARRAYS[0]], remedy="the table's")
        joined = read_columns({"the table": table.places, _ARRAYS[0]: vectors})
        return replace(table, columns={**table.columns, _ARRAYS[0]: joined.columns[_ARRAYS[0]]})
    if isinstance(source, Table):
        return source
    if _is_parts(source):
        return whole(source)
    if isinstance(source, str | os.PathLike):
        table = _read_file(Path(source), encoding, sheet)
    elif hasattr(source, "columns") and hasattr(source, "shape"):
        table = read_frame(source)
    elif isinstance(source, Mapping) and source:
        table = read_columns(source)
    elif isinstance(source, list) and source and all(isinstance(r, Mapping) for r in source):
        names = dict.fromkeys(name for record in source for name in record)
        table = read_columns({name: [record.get(name) for record in source] for name in names})
    elif isinstance(source, tuple) and 0 < len(source) <= len(_ARRAYS):
        table = read_columns(dict(zip(_ARRAYS, source, strict=False)))
    elif len(getattr(source, "shape", ())) == 2:
        table = read_columns({_ARRAYS[0]: source})
    else:
        kind = type(source).__name__
        raise InputError(
            f"a table is a pandas or polars frame, a dict, a matrix or a path, not a {kind}"
        )
    return replace(table, decimal=decimal)


def read_parts(source: Any, decimal: str | None = None, **options: Any) -> Iterable[Table]:
    """Like `read_table`, but a long Parquet file stays on disk."""
    if _is_parts(source):
        return source
    if not _is_parquet(source) or options.get("vectors") is not None:
        return [read_table(source, decimal=decimal, **options)]
    from avu.tables.parquet import folder_parts, parquet_parts  # slow to import

    _check_decimal(decimal)
    parts = (folder_parts if Path(source).is_dir() else parquet_parts)(Path(source))
    return each_part(lambda part: replace(part, decimal=decimal), parts)


def read_rows_of(source: Any, column: str, wanted: Collection[str]) -> Table:
    """The rows whose `column` holds one of these texts. A frame's others are never converted."""

    numbers = [int(text) for text in wanted if _WHOLE.fullmatch(text)]
    all_whole = len(numbers) == len(wanted)

    def matches(table: Table) -> Column:
        if all_whole and (cells := table.column(column)).dtype.kind == "i":
            return np.flatnonzero(np.isin(cells, numbers))  # spelling them all takes long
        return np.flatnonzero(np.fromiter(map(wanted.__contains__, table.text(column)), bool))

    if hasattr(source, "iloc"):
        rows = matches(read_frame(source, lazily=True))
        return replace(read_frame(source.iloc[rows]), places=rows)
    found = ((part, matches(part)) for part in read_parts(source))
    return joined([with_its_decimal(part).take(rows) for part, rows in found])


def read_ids(ids: Any, column: str, **options: Any) -> list[str]:
    """Distinct IDs, from one, a collection, or a file with one on each line or that `column`."""
    if isinstance(ids, os.PathLike):
        ids = _ids_in_file(Path(ids), column, **options)
    elif hasattr(ids, "columns") or isinstance(ids, Mapping):
        ids = read_table(ids).text(column)
    texts = dict.fromkeys(map(id_text, [ids] if _is_single(ids) else ids))
    if "" in texts:
        raise InputError("one of the IDs is empty")
    return list(texts)


def id_text(id: Any) -> str:
    if not _is_single(id):
        raise InputError(f"an ID is one number or text, not a {type(id).__name__} of them")
    return as_text(id.item() if hasattr(id, "item") else id)


def _is_single(value: Any) -> bool:
    return isinstance(value, str | bytes) or not np.iterable(value)


def _ids_in_file(
    path: Path, column: str, encoding: str | None = None, sheet: str | None = None
) -> Any:
    if _is_parquet(path):
        return read_table(path).text(column)
    records, unit = _records_in(path, encoding, sheet)
    lines = list(records)
    filled = [(line, [text for text in map(as_text, cells) if text]) for line, cells in lines]
    if any(column.casefold() in map(str.casefold, cells) for _, cells in filled[:_SAMPLE]):
        if max(len(cells) for _, cells in filled) > 1:
            return _tabulate(lines, path, unit).text(column)
        filled = filled[[cells[0].casefold() for _, cells in filled].index(column.casefold()) + 1 :]
    for line, cells in filled:
        if len(cells) > 1:
            raise InputError(
                f"{unit} {line} of {path} has {len(cells)} cells; write one ID on each line, in "
                f"quotes if it holds a separator, or add a header that names {column!r}"
            )
    return [cells[0] for _, cells in filled]


def _is_parquet(source: Any) -> bool:
    is_path = isinstance(source, str | os.PathLike)
    return is_path and (Path(source).is_dir() or _starts_with(Path(source), _PARQUET))


def _check_decimal(decimal: str | None) -> None:
    if decimal not in (None, ".", ","):
        raise InputError(f"the decimal mark must be '.' or ',', not {decimal!r}")


def _is_parts(source: Any) -> bool:
    in_memory = isinstance(source, list) and len(source) == 1 and isinstance(source[0], Table)
    return in_memory or isinstance(source, Reread)


def _starts_with(path: Path, mark: bytes) -> bool:
    with suppress(OSError):
        if path.is_file():  # a pipe can be read only once
            with path.open("rb") as file:
                return file.read(len(mark)) == mark
    return False


def _read_file(path: Path, encoding: str | None, sheet: str | None) -> Table:
    if _starts_with(path, _NPY):
        return read_columns({_ARRAYS[0]: path})
    if _is_parquet(path):
        return whole(read_parts(path))
    records, unit = _records_in(path, encoding, sheet)
    return replace(_tabulate(records, path, unit), typed=unit == "row")


def _records_in(
    path: Path, encoding: str | None, sheet: str | None
) -> tuple[Iterable[Record], str]:
    """Those of a workbook or of text, and what one is called there."""
    try:
        check_limit(path.stat().st_size, MAX_FILE_BYTES, f"bytes in {path}", _TOO_LONG)
        content = path.read_bytes()
        if content.startswith(b"\x1f\x8b"):
            content = gzip.GzipFile(fileobj=io.BytesIO(content)).read(MAX_FILE_BYTES + 1)
    except (EOFError, gzip.BadGzipFile, zlib.error) as error:
        raise InputError(f"{path} is a truncated or damaged gzip file; pack it again") from error
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from error
    check_limit(len(content), MAX_FILE_BYTES, f"bytes or more in {path}", _TOO_LONG)
    if not content:
        raise InputError(f"{path} is empty")
    if content.startswith(b"PK\x03\x04"):
        return _read_excel(content, path, sheet), "row"
    if content.startswith(b"\xd0\xcf\x11\xe0"):
        raise InputError(f"{path} is an old Excel file; save it as .csv or .xlsx")
    check_limit(content.count(b"\n"), 2 * MAX_ROWS, f"lines in {path}", _TOO_LONG)
    return _split(_decode(content, path, encoding), path), "line"


def _decode(content: bytes, path: Path, encoding: str | None) -> str:
    from bs4 import UnicodeDammit  # slow to import

    allowed = [encoding] if encoding else ["utf-8", "cp1252"]
    # Latin-1 fits any bytes, so the library stops there and never guesses a code page.
    found = UnicodeDammit(content, user_encodings=[*allowed, "latin-1"])
    if len(found.tried_encodings) > len(allowed) or "\0" in (text := found.unicode_markup or ""):
        raise InputError(
            f"{path} is not text in {' or '.join(allowed)}; name its encoding with --encoding"
        )
    return text


def _read_excel(content: bytes, path: Path, sheet: str | None) -> list[Record]:
    import openpyxl  # slow to import

    damaged = f"{path} is not a readable Excel workbook; save it again as .xlsx"
    with if_damaged(damaged), io.BytesIO(content) as file, warnings.catch_warnings(action="ignore"):
        unpacked = sum(member.file_size for member in zipfile.ZipFile(file).infolist())
        check_limit(unpacked, MAX_FILE_BYTES, f"unpacked bytes in {path}", "save it as Parquet")
        book = openpyxl.load_workbook(file, read_only=True, data_only=True)
        sheets = [_records(page) for page in book.worksheets if sheet in (None, page.title)]
    filled = [records for records in sheets if records]
    if len(filled) != 1:
        raise InputError(
            f"{path} has the sheets {book.sheetnames}; name one that holds the table with --sheet"
        )
    return filled[0]


def _records(page: Any) -> list[Record]:
    page.reset_dimensions()  # the stated ones are often wrong
    numbered = enumerate(page.iter_rows(values_only=True), 1)
    rows = [(i, row) for i, row in numbered if any(map(as_text, row))]
    width = max((len(row) for _, row in rows), default=0)
    return [(i, [*row, *[None] * (width - len(row))]) for i, row in rows]


def _split(text: str, source: Path) -> Iterator[Record]:
    """The non-blank records of delimited text, each with its line number."""
    # With the added line, a quote that opens on the last line runs over a line's end too.
    lines, done = [*io.StringIO(text, newline=""), "\n"], 0
    reader = csv.reader(lines, delimiter=_separator(text), skipinitialspace=True)
    try:
        for cells in reader:
            if reader.line_num > done + 1:
                _require_one_row(lines[done : reader.line_num], reader.dialect)
            if "".join(cells).strip():
                yield done + 1, cells
            done = reader.line_num
    except csv.Error as error:
        raise InputError(
            f"line {done + 1} of {source} cannot be read ({error}); look there for a quote that "
            "is not closed"
        ) from error


def _separator(text: str) -> str:
    """The mark on the most lines. `csv.Sniffer` is misled by titles and by decimal commas."""
    head = _QUOTED_CELL.sub("_", text[:500_000]).splitlines()
    lines = [line for line in head if line.strip()][:_SAMPLE]
    counts = {mark: sum(mark in line for line in lines) for mark in "\t;|, "}
    # Commas and spaces also occur inside cells, so the other marks get the first chance.
    best = max("\t;|,", key=counts.__getitem__)
    return " " if counts[" "] > max(2 * counts[best], len(lines) / 2) else best


def _require_one_row(lines: list[str], dialect: Any) -> None:
    """A cell may hold line breaks, but not two lines with its row's width and numeric columns."""
    (cells,) = csv.reader(lines, dialect, strict=True)
    numeric = [i for i, cell in enumerate(cells) if looks_numeric(cell.strip())]
    first, *later = csv.reader((line.replace('"', "") for line in lines), dialect)
    unquoted = [first[: len(cells)], *later]  # the quote may have been opened for a separator
    rows = [text_column(row)[numeric] for row in unquoted if len(row) == len(cells) > 1]
    if sum(all(map(looks_numeric, row[~missing_cells(row)])) for row in rows) > 1:
        raise csv.Error("the quoted lines look like rows")


def _tabulate(records: Iterable[Record], source: Path, unit: str) -> Table:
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
    check_limit(len(body), MAX_ROWS, "rows or more", _TOO_LONG)
    for line, cells in body:
        if len(cells) < len(names) or any(map(as_text, cells[len(names) :])):
            raise InputError(
                f"{unit} {line} of {source} has {len(cells)} cells, but the header on {unit} "
                f"{header_line} has {len(names)}; repair or remove that row"
            )
    columns = [(name, cell_column([cells[i] for _, cells in body])) for i, name in enumerate(names)]
    columns = [(name, cells) for name, cells in columns if name or any(cells)]
    unique_names([name for name, _ in columns])
    return Table(dict(columns), np.array([line for line, _ in body], int), f"{unit} # of {source}")


def _usual(counts: Sequence[int]) -> int:
    """The commonest count, and the largest of those that tie."""
    return max(Counter(counts).items(), key=lambda item: (item[1], item[0]))[0]

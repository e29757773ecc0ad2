"""The one place where files and data frames become tables."""

import os
import warnings
import zipfile
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from avu.errors import InputError
from avu.tables.layout import split_text, tabulate
from avu.tables.limits import MAX_CELLS, MAX_FILE_BYTES, MAX_ROWS, check_limit
from avu.tables.table import Column, Table, as_text, text_column, unique_names


def read_table(
    source: Any,
    *,
    decimal: str | None = None,
    encoding: str | None = None,
    sheet: str | None = None,
) -> Table:
    """Read a pandas or polars frame, or a CSV, TSV, Parquet or Excel file.

    The options settle a file that is ambiguous without them. Pass the result wherever a table
    is expected.
    """
    if decimal not in (None, ".", ","):
        raise InputError(f"the decimal mark must be '.' or ',', not {decimal!r}")
    if isinstance(source, Table):
        return source
    if isinstance(source, str | os.PathLike):
        table = _read_file(Path(source), encoding, sheet)
    elif hasattr(source, "columns") and hasattr(source, "shape"):
        table = _read_frame(source)
    else:
        raise InputError(
            f"a table is a pandas or polars frame, or a path, not a {type(source).__name__}"
        )
    return replace(table, decimal=decimal)


def _read_file(path: Path, encoding: str | None, sheet: str | None) -> Table:
    try:
        check_limit(
            path.stat().st_size, MAX_FILE_BYTES, f"bytes in {path}", "fit a part of the table"
        )
        content = path.read_bytes()
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from error
    if content.startswith(b"PAR1"):
        return _read_parquet(path)
    if content.startswith(b"PK\x03\x04"):
        return _read_excel(path, sheet)
    if content.startswith((b"\xd0\xcf\x11\xe0", b"\x1f\x8b")):
        raise InputError(f"{path} is compressed or an old Excel file; save it as .csv or .xlsx")
    check_limit(content.count(b"\n"), 2 * MAX_ROWS, f"lines in {path}", "fit a part of the table")
    return tabulate(split_text(_decode(content, path, encoding), str(path)), str(path), "line")


def _decode(content: bytes, path: Path, encoding: str | None) -> str:
    from charset_normalizer import from_bytes

    # Single-byte code pages cannot be told apart from a few accents, so others must be named.
    candidates = [encoding] if encoding else ["utf_8", "utf_16", "utf_32", "cp1252"]
    match = from_bytes(content, cp_isolation=candidates, threshold=10.0).best()
    if match is None or "\0" in (text := str(match)):
        raise InputError(
            f"{path} is not text in {' or '.join(candidates)}; name its encoding with --encoding"
        )
    return text


def _read_parquet(path: Path) -> Table:
    import pyarrow
    import pyarrow.parquet

    try:
        with pyarrow.parquet.ParquetFile(path) as file:
            _check_shape(file.metadata.num_rows, file.metadata.num_columns)
            content = file.read()
            content.validate(full=True)
            frame = content.to_pandas()
    except InputError:
        raise
    except Exception as error:  # a damaged file fails in many ways inside the library
        raise InputError(f"{path} is not a readable Parquet file; export it again") from error
    if any(frame.index.names):
        frame = frame.reset_index(allow_duplicates=True)
    table = _read_frame(frame)
    return replace(table, places=table.places + 1, place_format=f"row # of {path}")


def _read_excel(path: Path, sheet: str | None) -> Table:
    import openpyxl

    try:
        with path.open("rb") as file, warnings.catch_warnings(action="ignore"):
            unpacked = sum(member.file_size for member in zipfile.ZipFile(file).infolist())
            check_limit(unpacked, MAX_FILE_BYTES, f"unpacked bytes in {path}", "save it as Parquet")
            book = openpyxl.load_workbook(file, read_only=True, data_only=True)
            sheets = {
                page.title: _records(page)
                for page in book.worksheets
                if sheet in (None, page.title)
            }
    except InputError:
        raise
    except Exception as error:  # a damaged file fails in many ways inside the library
        raise InputError(
            f"{path} is not a readable Excel workbook; save it again as .xlsx"
        ) from error
    filled = [records for records in sheets.values() if records]
    if len(filled) != 1:
        raise InputError(
            f"{path} has the sheets {book.sheetnames}; name one that holds the table with --sheet"
        )
    return tabulate(filled[0], str(path), "row")


def _records(page: Any) -> list[tuple[int, list[Any]]]:
    page.reset_dimensions()  # the stated ones are often wrong
    rows = [
        (i, row)
        for i, row in enumerate(page.iter_rows(values_only=True), 1)
        if any(map(as_text, row))
    ]
    width = max((len(row) for _, row in rows), default=0)
    return [(i, [*row, *[None] * (width - len(row))]) for i, row in rows]


def _read_frame(frame: Any) -> Table:
    if len(frame.shape) != 2:
        raise InputError("a table must have rows and columns; pass a frame, not a series")
    _check_shape(*frame.shape)
    names = unique_names([as_text(name) for name in frame.columns])
    series = {name: frame[label] for name, label in zip(names, frame.columns, strict=True)}
    categorical = {name for name, values in series.items() if _is_categorical(values.dtype)}
    columns = {name: _cells(values) for name, values in series.items()}
    return Table(columns, np.arange(frame.shape[0]), "row # (counting from 0)", categorical)


def _is_categorical(dtype: Any) -> bool:
    return type(dtype).__name__ in ("CategoricalDtype", "Categorical", "Enum")


def _cells(series: Any) -> Column:
    values = series.to_numpy()
    if values.dtype.kind in "biuf":
        return np.asarray(values)
    null = np.asarray(series.isna() if hasattr(series, "isna") else series.is_null())
    return np.where(null, "", text_column(series.to_list()))


def _check_shape(n_rows: int, n_columns: int) -> None:
    check_limit(n_rows, MAX_ROWS, "rows", "fit a part of the table")
    check_limit(n_rows * n_columns, MAX_CELLS, "cells", "keep only the columns to fit")

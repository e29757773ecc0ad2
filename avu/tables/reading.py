"""The one place where files and data frames become tables."""

import os
import warnings
import zipfile
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from avu.errors import InputError
from avu.tables.frames import read_frame
from avu.tables.layout import split_text, tabulate
from avu.tables.limits import MAX_FILE_BYTES, MAX_ROWS, check_limit
from avu.tables.parts import Reread, each_part, whole
from avu.tables.table import Table, as_text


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
    _check_decimal(decimal)
    if isinstance(source, Table):
        return source
    if _is_parts(source):
        return whole(source)
    if isinstance(source, str | os.PathLike):
        table = _read_file(Path(source), encoding, sheet)
    elif hasattr(source, "columns") and hasattr(source, "shape"):
        table = read_frame(source)
    else:
        raise InputError(
            f"a table is a pandas or polars frame, or a path, not a {type(source).__name__}"
        )
    return replace(table, decimal=decimal)


def read_parts(source: Any, decimal: str | None = None, **options: str | None) -> Iterable[Table]:
    """Like `read_table`, but a long Parquet file stays on disk."""
    if _is_parts(source):
        return source
    if not (isinstance(source, str | os.PathLike) and _is_parquet(Path(source))):
        return [read_table(source, decimal=decimal, **options)]
    from avu.tables.parquet import parquet_parts  # slow to import

    _check_decimal(decimal)
    return each_part(lambda part: replace(part, decimal=decimal), parquet_parts(Path(source)))


def _check_decimal(decimal: str | None) -> None:
    if decimal not in (None, ".", ","):
        raise InputError(f"the decimal mark must be '.' or ',', not {decimal!r}")


def _is_parts(source: Any) -> bool:
    in_memory = isinstance(source, list) and len(source) == 1 and isinstance(source[0], Table)
    return in_memory or isinstance(source, Reread)


def _is_parquet(path: Path) -> bool:
    with suppress(OSError):
        if path.is_file():  # a pipe can be read only once
            with path.open("rb") as file:
                return file.read(4) == b"PAR1"
    return False


def _read_file(path: Path, encoding: str | None, sheet: str | None) -> Table:
    if _is_parquet(path):
        from avu.tables.parquet import read_parquet  # slow to import

        return read_parquet(path)
    try:
        check_limit(
            path.stat().st_size, MAX_FILE_BYTES, f"bytes in {path}", "fit a part of the table"
        )
        content = path.read_bytes()
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from error
    if content.startswith(b"PK\x03\x04"):
        return _read_excel(path, sheet)
    if content.startswith((b"\xd0\xcf\x11\xe0", b"\x1f\x8b")):
        raise InputError(f"{path} is compressed or an old Excel file; save it as .csv or .xlsx")
    check_limit(content.count(b"\n"), 2 * MAX_ROWS, f"lines in {path}", "fit a part of the table")
    return tabulate(split_text(_decode(content, path, encoding), str(path)), str(path), "line")


def _decode(content: bytes, path: Path, encoding: str | None) -> str:
    if content.isascii() and not encoding and b"\0" not in content:
        return content.decode()
    from charset_normalizer import from_bytes

    # Single-byte code pages cannot be told apart from a few accents, so others must be named.
    candidates = [encoding] if encoding else ["utf_8", "utf_16", "utf_32", "cp1252"]
    match = from_bytes(content, cp_isolation=candidates, threshold=10.0).best()
    if match is None or "\0" in (text := str(match)):
        raise InputError(
            f"{path} is not text in {' or '.join(candidates)}; name its encoding with --encoding"
        )
    return text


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

"""Reads Parquet files and folders of them, whole or a part at a time."""

import re
from collections import ChainMap
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any
from urllib.parse import unquote

import numpy as np
import pyarrow
import pyarrow.compute
import pyarrow.fs
import pyarrow.parquet

from avu.core.errors import InputError
from avu.tables.cells import VersionedCell, as_text, cell_column, exact_below
from avu.tables.table import (
    LazyParts,
    Table,
    TableParts,
    check_limit,
    check_shape,
    if_damaged,
    joined,
    read_frame,
)

# Chosen by hand. Each row takes 24 bytes in a model, so this many take 4.8 GB.
MAX_STREAMED_ROWS = 200_000_000
# The size of a part, chosen by hand: 64 MB at most as float64, unless the table is very wide.
PART_ROWS, _PART_CELLS = 2**17, 2**23
# The folders in which Delta Lake and Hudi say which of the files are still part of a table.
_LOGS = {"_delta_log": "Delta Lake", ".hoodie": "Hudi"}
_NO_KEY = "__HIVE_DEFAULT_PARTITION__"


def read_parquet(path: Path) -> Table:
    """Reads a whole Parquet file, or raises `InputError` if it is damaged or too large."""
    with _opened(path) as file:
        check_shape(*_shape(file.metadata))
        return _as_table(file.read(), path, file.metadata.num_rows)


def parquet_parts(path: Path) -> TableParts:
    """Gives a Parquet file in parts. A long one is read from disk again on every pass.

    A fit makes many passes, so the file must not change meanwhile.

    Raises:
        InputError: If the file is damaged or too long, or during a pass if it has changed.
    """
    with _opened(path) as file:
        n_rows, n_columns = _shape(file.metadata)
    check_limit(n_rows, MAX_STREAMED_ROWS, "rows", "fit a part of the table")
    size, stamp = min(PART_ROWS, max(2**13, _PART_CELLS // max(1, n_columns))), _stamp(path)
    if n_rows <= size:
        return [read_parquet(path)]

    def produce() -> Iterator[Table]:
        start = 0
        with _opened(path) as file:
            for batch in file.iter_batches(size):
                if _stamp(path) != stamp:
                    raise InputError(f"{path} changed while it was being read; try again")
                yield _as_table(pyarrow.Table.from_batches([batch]), path, n_rows, start)
                start += len(batch)

    return LazyParts(produce, lambda: read_parquet(path))


def folder_parts(folder: Path) -> TableParts:
    """Gives the Parquet files under a folder as one table in parts, in order of their paths.

    A column that some of the files lack is missing in their rows. A subfolder named key=value gives
    a column. Any other name that starts with . or _ is skipped.
    """
    files, flaw = _files_in(folder), _flaw_of(folder)
    n_rows, names = 0, dict[str, None]()
    for path, keys in files.items():
        with _opened(path) as file:
            n_rows += file.metadata.num_rows
            stored = [name for name in file.schema_arrow.names if not name.startswith("__index_")]
            names |= dict.fromkeys([*map(as_text, stored), *keys] if file.metadata.num_rows else [])
    check_limit(n_rows, MAX_STREAMED_ROWS, "rows", "fit a part of the table")

    def produce() -> Iterator[Table]:
        for path, keys in files.items():
            for part in parquet_parts(path):
                added = {key: cell_column([value]).repeat(len(part)) for key, value in keys.items()}
                lacking = (name for name in names if name not in part.columns and name not in keys)
                added |= {name: np.full(len(part), np.nan) for name in lacking}
                yield replace(part, columns=ChainMap(added, part.columns), flaw=flaw)  # type: ignore[arg-type]

    def whole() -> Table:
        check_shape(n_rows, len(names))
        return joined(list(produce()))

    return [whole()] if n_rows <= PART_ROWS else LazyParts(lambda: filter(len, produce()), whole)


def _files_in(folder: Path) -> dict[Path, dict[str, Any]]:
    """Lists the files with their partition keys, whose types pyarrow's datasets would guess."""
    with if_damaged(f"{folder} is not a readable folder"):
        selector = pyarrow.fs.FileSelector(str(folder.absolute()), recursive=True)
        entries = pyarrow.fs.LocalFileSystem().get_file_info(selector)
    files = dict[Path, dict[str, Any]]()
    paths = (Path(entry.path).relative_to(folder.absolute()) for entry in entries if entry.is_file)
    for path in sorted(paths):
        pairs = [name.partition("=") for name in path.parent.parts]
        passed_over = [name for name, equals, _ in pairs if not equals or name.startswith(".")]
        if not any(name.startswith((".", "_")) for name in (*passed_over, path.name)):
            files[folder / path] = {unquote(k): unquote(v) for k, equals, v in pairs if equals}
    if not files:
        raise InputError(f"{folder} holds no Parquet files")
    for key in {key for keys in files.values() for key in keys}:
        cells = _key_cells({keys[key] for keys in files.values() if key in keys})
        for keys in files.values():
            keys |= {key: cells[keys[key]]} if key in keys else {}
    return files


def _key_cells(texts: set[str]) -> dict[str, Any]:
    """Reads a key's values as numbers, but only if none would lose a leading zero."""
    texts = texts - {_NO_KEY}
    cells: dict[str, Any] = {text: text for text in texts}
    if all(re.fullmatch(r"-?[0-9]{1,99}", text) and abs(int(text)) < 2**31 for text in texts):
        padded = any(text != str(int(text)) for text in texts)
        cells = {own: VersionedCell.of(own, str(int(own))) if padded else int(own) for own in texts}
    return cells | {_NO_KEY: None}


def _flaw_of(folder: Path) -> str | None:
    root = folder.absolute()
    while "=" in root.name:  # one partition of a table
        root = root.parent
    for log, kind in _LOGS.items():
        if (root / log).is_dir():
            return (
                f"{root} is a {kind} table, whose files also hold deleted and replaced rows; "
                "read it with its own library, and pass the frame or save it as Parquet"
            )
    return None


def _shape(metadata: Any) -> tuple[int, int]:
    """Counts rows and columns. A column of lists counts for as many as a list holds."""
    width = 0.0
    if metadata.num_row_groups:
        group = metadata.row_group(0)
        columns = map(group.column, range(group.num_columns))
        width = sum(column.num_values / (group.num_rows or 1) for column in columns)
    return metadata.num_rows, max(metadata.num_columns, round(width))


@contextmanager
def _opened(path: Path) -> Iterator[Any]:
    with (
        if_damaged(f"{path} is not a readable Parquet file; export it again"),
        # Without a buffer, the library would load a whole row group at once.
        pyarrow.parquet.ParquetFile(path, buffer_size=2**18, pre_buffer=False) as file,
    ):
        yield file


def _as_table(content: Any, path: Path, n_rows: int, start: int = 0) -> Table:
    content.validate(full=True)
    frame = content.to_pandas(integer_object_nulls=any(map(_would_round, content.columns)))
    partial = len(content) < n_rows
    for index in (content.schema.pandas_metadata or {}).get("index_columns", []):
        # An index that counts is stored as its two ends, which only the whole file would match.
        if partial and isinstance(index, dict) and index["name"]:
            numbers = range(index["start"], index["stop"], index["step"])
            if len(numbers) == n_rows:
                frame = frame.set_axis(numbers[start : start + len(frame)])
                frame = frame.rename_axis(index["name"])
    if any(frame.index.names):
        frame = frame.reset_index(allow_duplicates=True)
    table = read_frame(frame, lazily=partial)
    places = table.places + start + 1
    return replace(table, places=places, place_format=f"row # of {path}", index=None)


def _would_round(column: Any) -> bool:
    """Says whether a column of integers with nulls would be rounded by becoming floats."""
    if not (pyarrow.types.is_integer(column.type) and 0 < column.null_count < len(column)):
        return False
    ends = pyarrow.compute.min_max(column).as_py().values()
    return bool(max(map(abs, ends)) >= exact_below(float))


def _stamp(path: Path) -> tuple[int, int, int]:
    status = path.stat()
    return status.st_ino, status.st_size, status.st_mtime_ns

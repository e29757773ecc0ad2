"""Parquet files and folders of them, whole or a part at a time."""

from collections import ChainMap
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import pyarrow
import pyarrow.parquet

from avu.errors import InputError
from avu.tables.table import (
    Reread,
    Table,
    cell_column,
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


def read_parquet(path: Path) -> Table:
    with _opened(path) as file:
        check_shape(*_shape(file.metadata))
        return _as_table(file.read(), path, file.metadata.num_rows)


def parquet_parts(path: Path) -> Iterable[Table]:
    """A fit reads a long file many times, so it must not change meanwhile."""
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

    return Reread(produce, lambda: read_parquet(path))


def folder_parts(folder: Path) -> Iterable[Table]:
    """Its files in order, but those that start with . or _. A folder key=value gives a column."""
    import pyarrow.dataset  # slow to import

    with if_damaged(f"{folder} is not a folder of readable Parquet files, and nothing else"):
        dataset = pyarrow.dataset.dataset(folder, format="parquet", partitioning="hive")
        files = {
            Path(file.path): pyarrow.dataset.get_partition_keys(file.partition_expression)
            for file in dataset.get_fragments()
        }
    if not files:
        raise InputError(f"{folder} holds no Parquet files")

    def produce() -> Iterator[Table]:
        for path, keys in sorted(files.items()):
            for part in parquet_parts(path):
                added = {key: cell_column([value]).repeat(len(part)) for key, value in keys.items()}
                yield replace(part, columns=ChainMap(added, part.columns))  # type: ignore[arg-type]

    def whole() -> Table:
        check_shape(n_rows, len(dataset.schema))
        return joined(list(produce()))

    n_rows = 0
    for path in files:
        with _opened(path) as file:
            n_rows += file.metadata.num_rows
    check_limit(n_rows, MAX_STREAMED_ROWS, "rows", "fit a part of the table")
    return [whole()] if n_rows <= PART_ROWS else Reread(lambda: filter(len, produce()), whole)


def _shape(metadata: Any) -> tuple[int, int]:
    """A column of lists counts for as many as a list holds."""
    groups = map(metadata.row_group, range(min(1, metadata.num_row_groups)))
    counts = [
        g.column(i).num_values / (g.num_rows or 1) for g in groups for i in range(g.num_columns)
    ]
    return metadata.num_rows, max(metadata.num_columns, round(sum(counts)))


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
    frame, partial = content.to_pandas(), len(content) < n_rows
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
    return replace(
        table, places=table.places + start + 1, place_format=f"row # of {path}", index=None
    )


def _stamp(path: Path) -> tuple[int, int, int]:
    status = path.stat()
    return status.st_ino, status.st_size, status.st_mtime_ns

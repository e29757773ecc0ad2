"""pandas and polars frames as tables."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np

from avu.errors import InputError
from avu.tables.limits import MAX_CELLS, MAX_ROWS, check_limit
from avu.tables.table import Column, Table, as_text, text_column, unique_names


def read_frame(frame: Any, lazily: bool = False) -> Table:
    """If `lazily`, a column is converted when it is first read."""
    if len(frame.shape) != 2:
        raise InputError("a table must have rows and columns; pass a frame, not a series")
    check_shape(*frame.shape)
    labels = frame.columns.tolist() if hasattr(frame.columns, "tolist") else list(frame.columns)
    names = unique_names([as_text(label) for label in labels])
    # pandas' own iterator skips building a series for each column: a tenth of a request's time.
    arrays = getattr(frame, "_iter_column_arrays", lambda: map(frame.__getitem__, labels))()
    found = dict(zip(names, zip(labels, arrays, strict=True), strict=True))

    def column(name: str) -> Column:
        label, values = found[name]
        if isinstance(values, np.ndarray) and values.dtype.kind in "biuf":
            return values
        return _cells(frame[label])

    columns = _OnDemand(names, column) if lazily else {name: column(name) for name in names}
    categorical = {name for name, (_, values) in found.items() if _is_categorical(values.dtype)}
    return Table(columns, np.arange(frame.shape[0]), "row # (counting from 0)", categorical)


def check_shape(n_rows: int, n_columns: int) -> None:
    check_limit(n_rows, MAX_ROWS, "rows in memory", "fit a Parquet file, which is read in parts")
    check_limit(n_rows * n_columns, MAX_CELLS, "cells", "keep only the columns to fit")


class _OnDemand(Mapping[str, Column]):
    def __init__(self, names: list[str], convert: Callable[[str], Column]):
        self._columns: dict[str, Any] = dict.fromkeys(names)
        self._convert = convert

    def __getitem__(self, name: str) -> Column:
        if self._columns[name] is None:
            self._columns[name] = self._convert(name)
        return self._columns[name]

    def __contains__(self, name: object) -> bool:
        return name in self._columns

    def __iter__(self) -> Iterator[str]:
        return iter(self._columns)

    def __len__(self) -> int:
        return len(self._columns)


def _is_categorical(dtype: Any) -> bool:
    return type(dtype).__name__ in ("CategoricalDtype", "Categorical", "Enum")


def _cells(series: Any) -> Column:
    values = series.to_numpy()
    if values.dtype.kind in "biuf":
        return np.asarray(values)
    null = np.asarray(series.isna() if hasattr(series, "isna") else series.is_null())
    return np.where(null, "", text_column(series.to_list()))

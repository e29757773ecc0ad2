"""A table as it was read: named columns of numbers or text, whole or in parts, within limits."""

import difflib
import functools
import math
import unicodedata
from collections import Counter, UserDict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from decimal import Decimal
from typing import Any, Generic, TypeVar

import numpy as np
from jaxtyping import Shaped

from avu.errors import InputError

# Round numbers, chosen by hand, so that a table too large for memory is refused at once.
MAX_ROWS, MAX_CELLS, MAX_FILE_BYTES = 20_000_000, 500_000_000, 2 * 2**30
MAX_PARAMETERS, MAX_LEVELS, MAX_CLASSES = 5000, 1000, 32
# Chosen by hand. Its sixth power is still a finite float64.
MAX_MAGNITUDE = 1e50

# Numbers, or text as objects.
Column = Shaped[np.ndarray, " n"]
_Part = TypeVar("_Part")
_Result = TypeVar("_Result")


def check_limit(count: int, limit: int, what: str, remedy: str) -> None:
    if count > limit:
        raise InputError(f"{count:,} {what} is past the limit of {limit:,}; {remedy}")


@contextmanager
def if_damaged(message: str) -> Iterator[None]:
    """A damaged file fails in many ways inside a library. Each of them gets this message."""
    try:
        yield
    except InputError:
        raise
    except Exception as error:
        raise InputError(message) from error


@dataclass(frozen=True)
class Table:
    """`places` says where each row came from: its line in a file, or its position in a frame.

    `categorical` has the dtype of each column that a frame declares to be categories. In a `typed`
    source, unlike a CSV file, a cell is text because someone stored it so.
    """

    columns: Mapping[str, Column]
    places: Column
    place_format: str
    categorical: Mapping[str, Any] = field(default_factory=dict)
    decimal: str | None = None
    kept: Column | None = None
    typed: bool = True

    def __len__(self) -> int:
        return len(self.places)

    @property
    def positions(self) -> Column:
        """Each row's position, from zero, in the table as it was read."""
        return np.arange(len(self)) if self.kept is None else self.kept

    def where(self, row: int, column: str | None = None) -> str:
        place = self.place_format.replace("#", str(self.places[row]), 1)
        return place if column is None else f"{place}, column {column!r}"

    def resolve(self, name: str) -> str:
        """The table's own spelling of a name, which may differ in case."""
        if name in self.columns:
            return name
        matches = [known for known in self.columns if known.casefold() == name.casefold()]
        if len(matches) == 1:
            return matches[0]
        close = matches or difflib.get_close_matches(name, self.columns, 1)
        listed = ", ".join(repr(known[:40]) for known in list(self.columns)[:12])
        hint = f"did you mean {close[0]!r}?" if close else f"its columns are {listed}"
        raise InputError(f"the table has no column {name!r}; {hint}")

    def column(self, name: str) -> Column:
        return self.columns[name if name in self.columns else self.resolve(name)]

    def text(self, name: str) -> Column:
        values = self.column(name)
        if values.dtype.kind in "biu":
            return np.fromiter(map(str, values.tolist()), object, len(values))
        return values if values.dtype == object else text_column(values.tolist())

    def declared_order(self, name: str) -> Column:
        """The levels of an ordered pandas Categorical or a polars Enum, and otherwise none."""
        dtype: Any = self.categorical.get(name)
        ordered = getattr(dtype, "ordered", type(dtype).__name__ == "Enum")
        return cell_column(dtype.categories.to_list() if ordered else [])

    def take(self, rows: Column) -> "Table":
        columns = {name: values[rows] for name, values in self.columns.items()}
        return replace(self, columns=columns, places=self.places[rows], kept=self.positions[rows])


def as_text(cell: Any) -> str:
    """One spelling for a cell, whichever kind of file it came from. 7.0 is "7"; null is ""."""
    if isinstance(cell, str):
        return unicodedata.normalize("NFC", cell.strip())
    if isinstance(cell, float):
        if math.isnan(cell):
            return ""
        return str(int(cell)) if cell.is_integer() else repr(float(cell))
    return "" if cell is None else str(cell)


def text_column(cells: Collection[Any]) -> Column:
    return np.fromiter(map(as_text, cells), object, len(cells))


class TypedNumber(str):
    """A number in a column of objects. It is spelt as cells are, but no decimal mark applies."""

    __slots__ = ()


def cell_column(cells: Collection[Any]) -> Column:
    """Like `text_column`, but numbers stay numbers."""
    column = text_column(cells)
    if set(map(type, cells)) != {str}:
        for row, cell in enumerate(cells):
            if isinstance(cell, float | int | Decimal | np.number):
                column[row] = TypedNumber(column[row])
    return column


def unique_names(names: list[str], what: str = "columns are", remedy: str = "one") -> list[str]:
    if len(set(names)) < len(names):
        twice = next(name for name, count in Counter(names).items() if count > 1)
        raise InputError(f"two {what} named {twice!r}; rename {remedy}")
    return names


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

    columns: Mapping[str, Column] = (
        _OnDemand({name: functools.partial(column, name) for name in names})
        if lazily
        else {name: column(name) for name in names}
    )
    categorical = {name: of.dtype for name, (_, of) in found.items() if _is_categorical(of.dtype)}
    return Table(columns, np.arange(frame.shape[0]), "row # (counting from 0)", categorical)


def check_shape(n_rows: int, n_columns: int) -> None:
    check_limit(n_rows, MAX_ROWS, "rows in memory", "fit a Parquet file, which is read in parts")
    check_limit(n_rows * n_columns, MAX_CELLS, "cells", "keep only the columns to fit")


class _OnDemand(UserDict[str, Any]):
    """A value that is a function is replaced by its result when it is first read."""

    def __getitem__(self, name: str) -> Column:
        if callable(self.data[name]):
            self.data[name] = self.data[name]()
        return self.data[name]


def _is_categorical(dtype: Any) -> bool:
    return type(dtype).__name__ in ("CategoricalDtype", "Categorical", "Enum")


def _cells(series: Any) -> Column:
    values = series.to_numpy()
    if values.dtype.kind in "biuf":
        return np.asarray(values)
    null = np.asarray(series.isna() if hasattr(series, "isna") else series.is_null())
    return np.where(null, "", cell_column(series.to_list()))


@dataclass(frozen=True)
class Reread(Generic[_Part]):
    """Parts that are too long to hold, so each reading makes them afresh. `whole` makes one.

    A table in memory is a list of one part, so that the same code serves both.
    """

    produce: Callable[[], Iterator[_Part]]
    whole: Callable[[], _Part]

    def __iter__(self) -> Iterator[_Part]:
        return self.produce()


def each_part(function: Callable[[_Part], _Result], parts: Iterable[_Part]) -> Iterable[_Result]:
    """Now, for parts in memory, and otherwise on every reading."""
    if isinstance(parts, Reread):
        return Reread(lambda: map(function, parts), lambda: function(parts.whole()))
    return list(map(function, parts))


def whole(parts: Iterable[_Part]) -> _Part:
    if isinstance(parts, Reread):
        return parts.whole()
    (part,) = parts
    return part

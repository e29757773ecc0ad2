"""A table as it was read: named columns of numbers or of text, before any meaning is given."""

import difflib
import math
import unicodedata
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from avu.errors import InputError

Column = np.ndarray[Any, Any]


@dataclass(frozen=True)
class Table:
    """`places` says where each row came from: its line in a file, or its position in a frame."""

    columns: Mapping[str, Column]
    places: Column
    place_format: str
    categorical: Collection[str] = ()
    decimal: str | None = None
    kept: Column | None = None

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


def unique_names(names: list[str]) -> list[str]:
    seen: set[str] = set()
    for name in names:
        if name in seen:
            raise InputError(f"two columns are named {name!r}; rename one")
        seen.add(name)
    return names

"""The one rule for when two IDs are the same, wherever an ID enters.

An ID is text, so 007, 7 and NA all differ. But 1003.0 is 1003, and a date at midnight is that date,
because programs add those suffixes in passing. The code calls them tails. That holds unless the
fitted table had both forms. Every ID is then taken as it is written.
"""

import re
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np

from avu.core.errors import InputError
from avu.tables.cells import (
    FIRST_RULES,
    Column,
    Rounded,
    cell_column,
    exact_below,
    tail_of,
    under_rules,
    without_tail,
)
from avu.tables.table import Table, TableParts

_ROUNDED = "was rounded to a float, and may now be someone else's; read IDs as text"
_NUMBER = re.compile(r"0*(\d+)(?:\.(\d*?)0*)?")
# The most digits that a padded ID or a decimal type is likely to have.
_WIDEST = 20


class Identity(NamedTuple):
    """How a model reads IDs.

    Attributes:
        column: The one that holds them in a table.
        rules: The version of the rules that read the model's rows.
        drops_tails: Whether 1003.0 is 1003.
    """

    column: str
    rules: int
    drops_tails: bool

    def spelt(self, table: Table) -> Column:
        """Gives each row's ID as text, without checking that it is present and exact.

        Raises:
            InputError: If an ID is not ASCII and the file's encoding had to be guessed.
        """
        table = table.under(self.rules)
        ids = table.text(self.column)
        if table.encoding_is_guessed and self.rules > FIRST_RULES and not "".join(ids).isascii():
            row = next(row for row, id in enumerate(ids) if not id.isascii())
            raise InputError(
                f"{table.where(row, self.column)}: the file is not Unicode, so the ID {ids[row]!r} "
                "may be garbled; name the file's encoding with --encoding, such as cp1252"
            )
        return self._plain(ids) if table.column(self.column).dtype == object else ids

    def checked(self, table: Table) -> Column:
        """Gives each row's ID as text, or raises `InputError` if one is empty or rounded."""
        values, ids = table.column(self.column), self.spelt(table)
        table.refuse(ids == "", self.column, "the ID is empty; every row needs one")
        rounded, strict = np.zeros(len(ids), bool), self.rules > FIRST_RULES
        if values.dtype.kind == "f":
            rounded = np.abs(values) >= np.float64(exact_below(values.dtype if strict else float))
        elif values.dtype == object and strict and Rounded in map(type, values):
            rounded = np.array([isinstance(cell, Rounded) for cell in values])
        table.refuse(rounded, self.column, f"this ID {_ROUNDED}")
        return ids

    def of_values(self, values: Iterable[Any]) -> list[str]:
        """Converts IDs that come without a table, such as numbers or dates, to text.

        Raises:
            InputError: If one is a collection, or a float too large to be exact.
        """
        cells = cell_column(list(map(_scalar, values)))
        for cell in cells:
            if isinstance(cell, Rounded):
                raise InputError(f"the ID {cell} {_ROUNDED}")
        return list(map(str, self._plain(under_rules(cells, self.rules))))

    def _plain(self, ids: Column) -> Column:
        if self.drops_tails and _may_have_tails(ids):
            return np.fromiter(map(without_tail, ids), object, len(ids))
        return ids


def is_single(value: Any) -> bool:
    """Says whether a value is one ID and not a collection of them. Text counts as one."""
    return isinstance(value, str | bytes) or not np.iterable(value)


def _scalar(id: Any) -> Any:
    if not is_single(id):
        raise InputError(f"an ID is one number or text, not a {type(id).__name__} of them")
    if type(id).__name__ in ("NAType", "NaTType", "MaskedConstant"):
        return None
    if not hasattr(id, "item"):
        return id
    value = np.asarray(id)
    if value.dtype.kind == "f" and abs(value.item()) >= exact_below(value.dtype):
        return value[()]  # only its own type shows that it was rounded
    return value.astype("M8[us]").item() if value.dtype.kind == "M" else id.item()


def _may_have_tails(ids: Column) -> bool:
    text = "\n".join(ids) + "\n"
    return "0\n" in text and (".0" in text or "00:00:00" in text)


def mixes_tails(parts: TableParts, column: str) -> bool:
    """Says whether a column has IDs with different suffixes, such as both 7 and 8.0.

    The suffix may then be all that tells two IDs apart, so it must be kept.
    """
    if next(iter(parts)).column(column).dtype != object:
        return False
    if not any(_may_have_tails(table.text(column)) for table in parts):
        return False
    return len({tail for table in parts for tail in map(tail_of, table.text(column))} - {None}) > 1


def other_spellings(id: str) -> list[str]:
    """Lists other ways to write an ID: padded, with more or fewer zeros, or as bytes.

    They are used only to suggest, in a message, which ID may have been meant.
    """
    found = [f"b'{id}'"]
    if match := _NUMBER.fullmatch(id):
        whole, fraction = match[1], match[2] or ""
        found += [f"{whole}.{fraction}{'0' * n}".rstrip(".") for n in range(_WIDEST)]
        found += [] if fraction else [whole.zfill(width) for width in range(_WIDEST + 1)]
    elif tail_of(id) is not None:
        found += [without_tail(id) + tail for tail in ("", ".0", " 00:00:00")]
    return [spelling for spelling in dict.fromkeys(found) if spelling != id]

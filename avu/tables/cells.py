"""How a cell is written as text, and the versions of the rules by which a table is read.

A model keeps only hashes of its rows, which cannot be converted. So it records the version of the
rules that read them, and reads each request in the same way until it is refitted.

Version 1 wrote bytes as Python prints them, dropped the leading zeros of partition keys and of
Excel's formats, and took a declared category called NA for a missing value. In a formula it
compared dates and ordered categories as text, and `&`, `|` and `~` were logical. It also accepted
files that have a `Table.flaw`, and IDs that may have been rounded or garbled.
"""

import math
import re
import unicodedata
import uuid
from collections.abc import Collection, Hashable
from contextlib import suppress
from datetime import datetime
from decimal import Decimal
from typing import Any

import numpy as np
from jaxtyping import Shaped

FIRST_RULES, RULES = 1, 2
# Numbers, text as objects, or a vector of numbers for each row.
Column = Shaped[np.ndarray, "n ..."]

DATE = re.compile(r"\d{4}-\d\d-\d\d([ T]\d\d:\d\d(:\d\d(\.\d+)?)?(?P<zone>Z|[-+]\d\d:?\d\d)?)?")
DURATION = re.compile(r"-?\d+ days?|(-?\d+ days?,? \+?)?\d+:\d\d:\d\d(\.\d+)?")
# A whole number or a day, and the tail that some programs write after it.
_WITH_TAIL = re.compile(r"(0|-?[1-9]\d*)(\.0+)?|(\d{4}-\d\d-\d\d)([ T]00:00:00)?")


class TypedNumber(str):
    """The text of a cell that was stored as a number, in a column that is held as text.

    Its decimal mark is always a point, whatever the table's own is.
    """

    __slots__ = ()


class Rounded(TypedNumber):
    """A number so large that its type could not tell it from the next whole one."""

    __slots__ = ()


class VersionedCell(str):
    """A cell whose text depends on the version of the rules.

    Under the present rules it is not missing unless it is empty, even if it reads "NA".

    Attributes:
        now: Its text under the present rules.
        first: Its text under the first version.
        rules: The version that chose between them for this string.
    """

    now: str
    first: str
    rules: int

    @classmethod
    def of(cls, now: str, first: str, rules: int = RULES) -> "VersionedCell":
        """Makes the cell from its two texts, as that version of the rules reads it."""
        cell = cls(first if rules == FIRST_RULES else now)
        cell.now, cell.first, cell.rules = now, first, rules
        return cell


def as_text(cell: Any) -> str:
    """Writes a cell as text, in the same way whichever kind of file it came from.

    Text is stripped and put in Unicode's NFC form. 7.0 becomes "7", and None and NaN become "".
    """
    if isinstance(cell, str):
        return unicodedata.normalize("NFC", cell.strip())
    if isinstance(cell, float):
        if math.isnan(cell):
            return ""
        return str(int(cell)) if cell.is_integer() else repr(float(cell))
    return "" if cell is None else str(cell)


def text_column(cells: Collection[Any]) -> Column:
    """Applies `as_text` to each cell, and gives an array of strings as objects."""
    return np.fromiter(map(as_text, cells), object, len(cells))


def cell_column(cells: Collection[Any]) -> Column:
    """Converts cells to text as `text_column` does, but remembers what they were.

    A number becomes a `TypedNumber`, or `Rounded` if it is a float too large to be exact. Bytes
    become the text that they hold, or else a UUID or hexadecimal digits.
    """
    column = text_column(cells)
    if set(map(type, cells)) != {str}:
        for row, cell in enumerate(cells):
            if isinstance(cell, VersionedCell | TypedNumber):
                column[row] = cell
            elif isinstance(cell, bytes):
                column[row] = VersionedCell.of(_text_in(cell), column[row])
            elif isinstance(cell, Decimal) and "E" in column[row] and abs(cell.adjusted()) < 99:
                column[row] = VersionedCell.of(f"{cell:f}", column[row])
            elif isinstance(cell, float | np.floating):
                too_large = math.fabs(cell) >= exact_below(type(cell))
                column[row] = (Rounded if too_large else TypedNumber)(column[row])
            elif isinstance(cell, int | Decimal | np.number):
                column[row] = TypedNumber(column[row])
    return column


def exact_below(float_type: Any) -> float:
    """Gives the size up to which this floating-point type holds every whole number."""
    return 2.0**53 if float_type is float else 2.0 ** (np.finfo(float_type).nmant + 1)


def _text_in(cell: bytes) -> str:
    with suppress(UnicodeDecodeError):
        if (text := as_text(cell.decode())).isprintable():
            return text
    return str(uuid.UUID(bytes=bytes(cell))) if len(cell) == 16 else cell.hex()


def under_rules(cells: Column, rules: int) -> Column:
    """Gives the column as that version of the rules reads it."""
    if cells.dtype != object or VersionedCell not in map(type, cells):
        return cells
    each = (c.of(c.now, c.first, rules) if isinstance(c, VersionedCell) else c for c in cells)
    return np.fromiter(each, object, len(cells))


def tail_of(cell: str) -> str | None:
    """Gives the ".0" after a whole number, or the time of midnight after a date.

    It is "" for a whole number or a date without such a suffix, and None for any other text.
    """
    match = _WITH_TAIL.fullmatch(cell)
    return match and (match[2] or match[4] or "")


def without_tail(cell: str) -> str:
    """Removes the suffix that `tail_of` finds, so that "1003.0" becomes "1003"."""
    return cell.removesuffix(tail_of(cell) or "")


def meaning(cell: str) -> Hashable:
    """Gives a key shared by the spellings of one whole number, truth value, time or duration."""
    with suppress(ValueError):
        if DATE.fullmatch(cell):
            return datetime.fromisoformat(cell)
        if DURATION.fullmatch(cell):
            import pandas as pd  # slow to import

            return pd.Timedelta(cell)
    return cell.lower() if cell.lower() in ("true", "false") else without_tail(cell)

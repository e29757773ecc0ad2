"""Reads an Excel sheet's cells, and notices when they are not what the sheet shows."""

import io
import re
import warnings
import zipfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple
from xml.etree import ElementTree

import openpyxl
from openpyxl.utils import range_boundaries

from avu.core.errors import InputError
from avu.tables.cells import Rounded, VersionedCell, as_text
from avu.tables.table import MAX_FILE_BYTES, check_limit, if_damaged

# Excel keeps 15 digits of a number.
_EXACT_BELOW = 10**15
# In a number's format: a place for a digit, or text that is shown as it is.
_CODE_PART = re.compile(r'0|"[^"]*"|\\.|[-()+ ]')


class Sheet(NamedTuple):
    """The content of one sheet.

    Attributes:
        records: The rows that are not blank, each with its number.
        flaws: Messages about merged cells and formulas with no stored result. Each comes with the
            last row that it concerns, since a flaw in a title does not matter.
    """

    records: list[tuple[int, Sequence[Any]]]
    flaws: list[tuple[int, str]]


def read_sheet(content: bytes, path: Path, name: str | None) -> Sheet:
    """Reads the sheet of this name, or else the only one that is not empty.

    Args:
        content: The bytes of the workbook.
        path: Where they came from, for messages.
        name: The sheet's name, or None.

    Raises:
        InputError: If the workbook is damaged, no single sheet is meant, or a filled row is hidden.
    """
    with _opened(content, path) as (book, archive):
        pages = [(page, _records(page)) for page in book.worksheets if name in (None, page.title)]
        filled = [(page, records) for page, records in pages if records]
        if len(filled) != 1:
            raise InputError(
                f"{path} has the sheets {book.sheetnames}; name one that holds the table "
                "with --sheet"
            )
        ((page, records),) = filled
        with archive.open(page._worksheet_path) as source:
            rows = {number for number, _ in records}
            return Sheet(records, _flaws(source, path, rows, _awaits_calculation(archive)))


def has_sheet(path: Path, name: str) -> bool:
    """Says whether the path is a workbook with a sheet of this name."""
    if not (path.is_file() and zipfile.is_zipfile(path)):
        return False
    with _opened(path.read_bytes(), path) as (book, _):
        return name in book.sheetnames


@contextmanager
def _opened(content: bytes, path: Path) -> Iterator[tuple[Any, zipfile.ZipFile]]:
    damaged = f"{path} is not a readable Excel workbook; save it again as .xlsx"
    with if_damaged(damaged), io.BytesIO(content) as file, warnings.catch_warnings(action="ignore"):
        archive = zipfile.ZipFile(file)
        unpacked = sum(member.file_size for member in archive.infolist())
        check_limit(unpacked, MAX_FILE_BYTES, f"unpacked bytes in {path}", "save it as Parquet")
        yield openpyxl.load_workbook(file, read_only=True, data_only=True), archive


def _records(page: Any) -> list[tuple[int, Sequence[Any]]]:
    page.reset_dimensions()  # the stated ones are often wrong
    numbered = enumerate((list(map(_value, row)) for row in page.iter_rows()), 1)
    rows = [(i, row) for i, row in numbered if any(map(as_text, row))]
    width = max((len(row) for _, row in rows), default=0)
    return [(i, [*row, *[None] * (width - len(row))]) for i, row in rows]


def _value(cell: Any) -> Any:
    """Gives a cell's value. A whole number gets the padding of a format such as "C"000-000."""
    value = cell.value
    if type(value) not in (int, float) or value % 1:
        return value
    text = as_text(value)
    if abs(value) >= _EXACT_BELOW:
        return Rounded(text)
    shown = _in_format(text, cell.number_format) if value >= 0 else text
    return value if shown == text else VersionedCell.of(shown, text)


def _in_format(digits: str, number_format: str) -> str:
    """Writes digits as a format for codes shows them. Any other format leaves them alone."""
    section = number_format.partition(";")[0]
    parts = _CODE_PART.findall(section)
    places = parts.count("0")
    if "".join(parts) != section or places < (3 if places < len(parts) else 1):
        return digits
    padded = digits.zfill(places)
    # The first place takes any digits that the others have no room for.
    each = iter([padded[: len(padded) - places + 1], *padded[len(padded) - places + 1 :]])
    return "".join(next(each) if part == "0" else part.strip('"\\') for part in parts)


def _awaits_calculation(archive: zipfile.ZipFile) -> bool:
    """Says whether the writer left its formulas to Excel, as openpyxl always does."""
    names = [name for name in archive.namelist() if name.endswith("workbook.xml")]
    settings = (ElementTree.fromstring(archive.read(name)).find("{*}calcPr") for name in names)
    return any(own is not None and own.get("fullCalcOnLoad") in ("1", "true") for own in settings)


def _flaws(source: Any, path: Path, filled: set[int], uncalculated: bool) -> list[tuple[int, str]]:
    """Finds flaws in the sheet's XML, since openpyxl shows none without holding every cell."""
    flaws, zeros, computed, number = list[tuple[int, str]](), list[tuple[int, str]](), False, 0
    for _, element in ElementTree.iterparse(source):
        tag = element.tag.rpartition("}")[2]
        if tag == "mergeCell":
            block = str(element.get("ref"))
            cause = f"the cells {block} of {path} are merged; unmerge them, and fill each one"
            first, last = range_boundaries(block)[1::2]
            flaws += [(last, cause)] if first in filled else []
        elif tag == "row":
            number = int(element.get("r", number + 1))
            if element.get("hidden") in ("1", "true") and number in filled:
                raise InputError(
                    f"row {number} of {path} is hidden, as by a filter, so it is not clear which "
                    "rows are meant; show them all, or copy the visible ones to a new workbook"
                )
            for cell in element.iterfind("{*}c[{*}f]"):
                result = cell.findtext("{*}v")
                cause = (
                    f"the formula in cell {cell.get('r')} of {path} has no stored result; "
                    "open the workbook in a spreadsheet, recalculate it and save it"
                )
                if result is None or not result and cell.get("t") != "str":
                    flaws.append((number, cause))
                elif result == "0":  # which XlsxWriter stores for every formula
                    zeros.append((number, cause))
                else:
                    computed = True
            element.clear()
    return flaws + (zeros if uncalculated and not computed else [])

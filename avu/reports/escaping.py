"""Keeping users' text as text in CSV, LaTeX and Markdown."""

import csv
import re
from collections.abc import Iterable
from typing import Any, TextIO

_LATEX = {
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "[": "{[}",
}


def write_csv(file: TextIO, rows: Iterable[Iterable[Any]]) -> None:
    """A spreadsheet runs a cell that starts like a formula, so such text gets a leading quote."""

    def inert(cell: Any) -> Any:
        return f"'{cell}" if isinstance(cell, str) and cell.startswith(tuple("=+-@\t\r")) else cell

    csv.writer(file, lineterminator="\n").writerows(map(inert, row) for row in rows)


def latex(text: str) -> str:
    return re.sub(
        r"[\\~^<>|\[&%$#_{}]",
        lambda match: _LATEX.get(match[0], f"\\{match[0]}"),
        " ".join(text.split()),
    )


def markdown(text: str) -> str:
    return re.sub(r"[\\`*_\[\]<>|&$]", r"\\\g<0>", " ".join(text.split()))

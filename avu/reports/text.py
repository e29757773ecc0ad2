"""Results as text: strict JSON, escaped cells, and tables for the terminal."""

import csv
import json
import math
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, TextIO

from tabulate import tabulate


def dumps(value: Any, indent: int | None = 2) -> str:
    """An infinite value becomes the string "inf", and NaN becomes null."""
    return json.dumps(_strict(value), indent=indent, allow_nan=False)


def _strict(value: Any) -> Any:
    if hasattr(value, "tolist"):
        value = value.tolist()
    if isinstance(value, Mapping):
        return {key: _strict(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_strict(item) for item in value]
    if isinstance(value, float) and not math.isfinite(value):
        return None if math.isnan(value) else str(value)
    return value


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


METHOD_HEADERS = (
    "method",
    "KL median",
    "mean",
    "95th",
    "worst",
    "failed",
    "marginal (4)",
    "conditional (5)",
    "test loss",
    "ms",
    "reads",
)


def number(value: float | None) -> str:
    if value is None or math.isnan(value):
        return "-"
    return f"{value:.3g}" if value == 0 or 0.01 <= abs(value) < 1000 else f"{value:.2e}"


def text_table(rows: Sequence[Sequence[Any]], headers: Sequence[str]) -> str:
    return tabulate(rows, headers, disable_numparse=True)


def method_rows(report: Mapping[str, Any]) -> list[list[str]]:
    return [
        [
            name,
            *(number(row[key]) for key in ("kl_median", "kl_mean", "kl_p95", "kl_max")),
            f"{row['failed']}/{row['requests']}",
            *(number(row[key]["median"]) for key in ("marginal", "conditional")),
            "-" if row["test_loss"] is None else f"{row['test_loss']:.4f}",
            number(1000 * row["seconds"]),
            row["reads"],
        ]
        for name, row in report["methods"].items()
    ]


def describe_setting(setting: Mapping[str, Any]) -> str:
    return (
        f"{setting['data']}, {setting['model']} model: {setting['rows']} rows, "
        f"{setting['parameters']} parameters. "
        f"Each request erases {setting['request_size']} rows ({', '.join(setting['kinds'])})."
    )


def cell_text(cell: Any) -> str:
    return number(cell) if cell is None or isinstance(cell, float) else str(cell)


def report_text(report: Mapping[str, Any]) -> str:
    if findings := report.get("findings"):
        tables = [
            f"{table['caption']}\n\n"
            + text_table([list(map(cell_text, row)) for row in table["rows"]], table["headers"])
            for table in findings["tables"]
        ]
        return "\n\n".join([findings["description"], *tables, *findings["verdict"]])
    table = text_table(method_rows(report), METHOD_HEADERS)
    return f"{describe_setting(report['setting'])}\nKL to retraining, in nats:\n\n{table}"


def certificate_value(certificate: Mapping[str, Any]) -> str:
    if certificate["value"] is None:
        return f"no number: {certificate['withheld']}"
    text = number(certificate["value"])
    if certificate["standard_error"]:
        text += f" ± {number(certificate['standard_error'])}"
    return f"{text} (vacuous)" if certificate["vacuous"] else text


def certificates_table(certificates: Sequence[Mapping[str, Any]]) -> str:
    rows = [
        [
            row["name"],
            row["kind"],
            number(row["confidence"]),
            row["reference"],
            certificate_value(row),
        ]
        for row in certificates
    ]
    return text_table(rows, ("figure", "kind", "confidence", "reference", "value"))

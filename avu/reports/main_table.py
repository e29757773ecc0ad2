"""Methods side by side, for each table and kind of request: Markdown, CSV, LaTeX and a figure."""

import math
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from avu.reports.findings import Line, Plot
from avu.reports.plots import save_plots
from avu.reports.sweep_table import write_formats


class Cell(NamedTuple):
    """`kl` is the geometric mean, over seeds, of the median KL, with its 95% interval."""

    table: str
    kind: str
    method: str
    kl: float
    lower: float
    upper: float
    failed: int
    requests: int


def write_main_table(cells: Sequence[Cell], folder: Path) -> list[Path]:
    tables, kinds, methods = (list(dict.fromkeys(str(c[i]) for c in cells)) for i in range(3))
    found = {cell[:3]: cell for cell in cells}

    def rows(escape: Callable[[str], str]) -> list[list[str]]:
        lines = [
            [table, kind, *(_text(found[table, kind, method]) for method in methods)]
            for table in tables
            for kind in kinds
        ]
        overall = [np.exp(np.log([c.kl for c in cells if c.method == m]).mean()) for m in methods]
        lines.append(["geometric mean", "all", *map(_number, overall)])
        return [list(map(escape, line)) for line in (["table", "request", *methods], *lines)]

    def line(table: str, method: str) -> Line:
        kls, lower, upper = map(
            list, zip(*(found[table, k, method][3:6] for k in kinds), strict=True)
        )
        places = np.arange(len(kinds)) + 0.6 * (methods.index(method) / len(methods) - 0.45)
        return Line(method, places.tolist(), kls, "o", (lower, upper))

    plots = [
        Plot(
            table,
            "",
            "median KL to retraining (nats)",
            [line(table, method) for method in methods if method != "retrain"],
            log_y=True,
            ticks=kinds,
        )
        for table in tables
    ]
    paths = write_formats(folder / "results", rows, [Cell._fields, *cells])
    save_plots(folder / "results.png", plots)
    return [*paths, folder / "results.png"]


def _number(value: float) -> str:
    return f"{value:.1e}" if math.isfinite(value) else "failed"


def _text(cell: Cell) -> str:
    text = _number(cell.kl)
    if math.isfinite(cell.upper):
        text += f" ({_number(cell.lower)} to {_number(cell.upper)})"
    return f"{text} [{cell.failed}/{cell.requests} failed]" if cell.failed else text

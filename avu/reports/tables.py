"""Tables for a paper, in Markdown, CSV and LaTeX: a sweep's, and the main one."""

import math
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from tabulate import tabulate

from avu.reports.plots import save_plots, save_statistic_plot
from avu.reports.report import Line, Plot
from avu.reports.text import latex, markdown, number, write_csv

_HEADERS = (
    "setting",
    "method",
    "median KL",
    "95% interval",
    "seeds",
    "failed jobs",
    "failed requests",
)


class SweepLine(NamedTuple):
    """One method in one setting. `kl` is the geometric mean, over seeds, of the median KL."""

    setting: str
    method: str
    kl: float
    lower: float
    upper: float
    seeds: int
    failed_jobs: int
    failed_requests: int
    marginal_kl: float
    statistic: str | None
    statistic_size: int | None


def write_sweep_table(lines: Sequence[SweepLine], folder: Path) -> list[Path]:
    """Also plots KL against the size of T(D), if each setting has its own rung."""
    paths = write_formats(
        folder / "table", lambda escape: _rows(lines, escape), [SweepLine._fields, *lines]
    )
    points: dict[str, list[tuple[str, int, float]]] = {}
    for line in sorted(lines, key=lambda line: line.statistic_size or 0):
        if line.statistic and line.statistic_size and line.method != "retrain":
            points.setdefault(line.method, []).append(
                (line.statistic, line.statistic_size, line.marginal_kl)
            )
    rungs = [rung for rung, _, _ in points.get("avu", [])]
    if len(set(rungs)) == len(rungs) > 1:
        paths.append(folder / "statistic.png")
        save_statistic_plot(paths[-1], points)
    return paths


def write_formats(
    stem: Path, rows: Callable[[Callable[[str], str]], list[list[Any]]], records: Sequence[Any]
) -> list[Path]:
    """`rows(escape)` is the table for reading, and `records` the same in full for a CSV."""
    stem.parent.mkdir(parents=True, exist_ok=True)
    paths = [stem.with_suffix(suffix) for suffix in (".md", ".csv", ".tex")]
    for path, escape, style in ((paths[0], markdown, "github"), (paths[2], latex, "latex_raw")):
        text = tabulate(rows(escape), "firstrow", style, disable_numparse=True)
        path.write_text(text + "\n", encoding="utf-8")
    with paths[1].open("w", encoding="utf-8", newline="") as file:
        write_csv(file, records)
    return paths


def _rows(lines: Sequence[SweepLine], escape: Callable[[str], str]) -> list[list[Any]]:
    rows: list[list[Any]] = [
        [
            escape(line.setting),
            escape(line.method),
            "failed" if line.failed_jobs else number(line.kl),
            f"{number(line.lower)} to {number(line.upper)}" if math.isfinite(line.upper) else "-",
            line.seeds,
            line.failed_jobs,
            line.failed_requests,
        ]
        for line in lines
    ]
    return [list(map(escape, _HEADERS)), *rows]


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

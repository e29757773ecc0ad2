"""A sweep's results as Markdown, CSV and LaTeX."""

import math
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from tabulate import tabulate

from avu.reports.escaping import latex, markdown, write_csv
from avu.reports.plots import save_statistic_plot
from avu.reports.terminal import number

_HEADERS = (
    "setting",
    "method",
    "median KL",
    "95% interval",
    "seeds",
    "failed jobs",
    "failed requests",
)


class Line(NamedTuple):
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


def write_sweep_table(lines: Sequence[Line], folder: Path) -> list[Path]:
    """Also plots KL against the size of T(D), if each setting has its own rung."""
    paths = write_formats(
        folder / "table", lambda escape: _rows(lines, escape), [Line._fields, *lines]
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


def _rows(lines: Sequence[Line], escape: Callable[[str], str]) -> list[list[Any]]:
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

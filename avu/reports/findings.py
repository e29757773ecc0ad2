"""The report of an experiment that has tables and plots of its own."""

from dataclasses import asdict, dataclass
from typing import Any


@dataclass(frozen=True)
class Table:
    caption: str
    headers: list[str]
    rows: list[list[Any]]


@dataclass(frozen=True)
class Line:
    """A line without `x` is a level, drawn right across. A label's first word picks its colour."""

    label: str
    x: list[float] | None
    y: list[float]
    style: str = "o-"
    interval: tuple[list[float], list[float]] | None = None


@dataclass(frozen=True)
class Plot:
    """With `ticks`, x counts from zero along them."""

    caption: str
    x_label: str
    y_label: str
    lines: list[Line]
    log_x: bool = False
    log_y: bool = False
    ticks: list[str] | None = None


@dataclass(frozen=True)
class Findings:
    description: str
    verdict: list[str]
    tables: list[Table]
    plots: list[Plot]

    def plain(self) -> dict[str, Any]:
        return asdict(self)

"""What a report holds."""

from dataclasses import asdict, dataclass
from typing import Any

import numpy as np

from avu.core.gaussian import Gaussian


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


def contour_data(
    names: list[str], before: Gaussian | None, after: Gaussian | None, retrained: Gaussian
) -> dict[str, Any]:
    """The pair of parameters that moved most, in standard deviations."""
    if after is None or len(names) < 2:
        return {}
    moved = np.abs((before or after).mean - retrained.mean) / np.sqrt(
        np.diagonal(retrained.covariance)
    )
    pair = np.sort(np.argsort(moved)[-2:])
    posteriors = {"before": before, "after": after, "retrained": retrained}
    return {
        "parameters": [names[i] for i in pair],
        "posteriors": {
            label: {
                "mean": np.asarray(q.mean)[pair],
                "covariance": np.asarray(q.covariance)[np.ix_(pair, pair)],
            }
            for label, q in posteriors.items()
            if q is not None
        },
    }

"""The one module that knows matplotlib."""

import base64
import io
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator

from avu.reports.report import Plot

Report = Mapping[str, Any]

_COLOURS = {
    "avu": "#d55e00", "cubic": "#0072b2", "newton": "#009e73", "influence": "#cc79a7",
    "eubo": "#e69f00", "none": "#777777", "retrain": "#000000", "over_eager": "#56b4e9",
    "reverse_kl": "#9467bd", "importance": "#8c564b", "amortized_scrub": "#d55e00",
    "fisher_scrub": "#0072b2", "newton_scrub": "#009e73",
}  # fmt: skip
# Column names are users' text, so a dollar sign must not start a formula.
_STYLE: Any = {
    "text.parse_math": False,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "font.size": 9,
    "legend.frameon": False,
}
_FLOOR = 1e-14
_KL_LABEL = "median KL to retraining (nats)"


def report_plots(report: Report) -> list[tuple[str, str]]:
    """A caption and an image URL for each plot that the report has data for."""
    if findings := report.get("findings"):
        return [
            (plot["caption"], _as_url(_render(_lines, plot, "svg"))) for plot in findings["plots"]
        ]
    membership = report.get("audits", {}).get("membership", {}).get("methods")
    plots = [
        (
            "KL against request size, for uniform requests.",
            _kl_by_size,
            report.get("kl_by_size", {}).get("sizes"),
        ),
        ("KL against time for one request.", _kl_by_time, report.get("methods")),
        ("Each bound and estimate beside a direct measurement.", _bounds, _comparable(report)),
        ("The membership attack on erased rows. The diagonal is guessing.", _roc, membership),
        (
            "One and two standard deviations of the two parameters that moved most.",
            _contours,
            report.get("contours"),
        ),
    ]
    return [
        (caption, _as_url(_render(draw, report, "svg"))) for caption, draw, data in plots if data
    ]


def save_plot(path: Path, plot: Report) -> None:
    """`plot` has the fields of `findings.Plot`. The file's suffix gives its format."""
    path.write_bytes(_render(_lines, plot, path.suffix[1:].lower() or "png"))


def save_plots(path: Path, plots: Sequence[Plot], columns: int = 3) -> None:
    """Panels that have the same lines, titled by their captions, with one legend."""
    with matplotlib.rc_context(_STYLE):
        columns, rows = min(columns, len(plots)), -(-len(plots) // columns)
        figure = Figure(figsize=(3.1 * columns + 1.6, 3.1 * rows), layout="constrained")
        panels = figure.subplots(rows, columns, sharey=True, squeeze=False).ravel()
        for axes, plot in zip(panels, plots, strict=False):
            _lines(axes, asdict(plot))
            _plain_numbers(axes)
            axes.set_title(plot.caption)
            axes.get_legend().remove()
            axes.set_ylabel(plot.y_label if axes in panels[::columns] else "")
        for axes in panels[len(plots) :]:
            axes.remove()
        figure.legend(*panels[0].get_legend_handles_labels(), loc="outside right center")
        figure.savefig(path, dpi=130)


def _as_url(image: bytes) -> str:
    return "data:image/svg+xml;base64," + base64.b64encode(image).decode()


def _lines(axes: Axes, plot: Report) -> None:
    spare = iter(
        ["#17becf", "#8c564b", "#9467bd", "#bcbd22", "#0072b2", "#e377c2"] * len(plot["lines"])
    )
    for line in plot["lines"]:
        label = line["label"]
        colour = _COLOURS.get(label.split()[0].rstrip(",")) or next(spare)
        y = np.where(np.isfinite(line["y"]), line["y"], np.nan)
        if line["x"] is None:
            axes.axhline(y[0], color=colour, linestyle="--", linewidth=1.2, label=label)
        else:
            axes.plot(line["x"], y, line["style"], color=colour, label=label, markersize=5)
        if line.get("interval"):
            axes.vlines(line["x"], *line["interval"], color=colour, linewidth=1)
    axes.set(xlabel=plot["x_label"], ylabel=plot["y_label"])
    axes.set(
        xscale="log" if plot["log_x"] else "linear", yscale="log" if plot["log_y"] else "linear"
    )
    if plot["ticks"]:
        axes.set_xticks(range(len(plot["ticks"])), plot["ticks"])
    axes.legend(loc="center left", bbox_to_anchor=(1, 0.5))


def save_statistic_plot(path: Path, points: Mapping[str, Sequence[tuple[str, int, float]]]) -> None:
    """`points` maps a method to its (rung, size of T(D), KL)."""

    def draw(axes: Axes, points: Report) -> None:
        for method, line in points.items():
            _, sizes, kls = zip(*line, strict=True)
            axes.loglog(sizes, kls, "o-", label=method, color=_COLOURS.get(method))
        for rung, size, kl in points.get("avu", []):
            axes.annotate(
                rung, (size, kl), xytext=(-3, -11), textcoords="offset points", ha="right"
            )
        axes.set(xlabel="numbers stored in T(D)", ylabel="median marginal KL to retraining (nats)")
        axes.margins(0.1)
        axes.legend()

    path.write_bytes(_render(draw, points, "png"))


def _render(draw: Callable[[Axes, Report], None], data: Report, kind: str) -> bytes:
    with matplotlib.rc_context(_STYLE):
        figure, buffer = Figure(figsize=(5.2, 3.6), layout="constrained"), io.BytesIO()
        axes = figure.subplots()
        draw(axes, data)
        _plain_numbers(axes)
        figure.savefig(buffer, format=kind, dpi=150)
    return buffer.getvalue()


def _plain_numbers(axes: Axes) -> None:
    for axis in (axes.xaxis, axes.yaxis):
        if axis.get_scale() == "log":
            low, high = axis.get_view_interval()
            if high < 100 * low:
                axis.set_major_locator(LogLocator(subs=(1, 2, 5)))
            axis.set_major_formatter(lambda value, _: f"{value:g}")
            axis.set_minor_formatter(lambda value, _: "")


def _kl_by_size(axes: Axes, report: Report) -> None:
    for method, kls in report["kl_by_size"]["median"].items():
        label = method if np.isfinite(kls).all() else f"{method} (gaps: failed)"
        axes.loglog(
            report["kl_by_size"]["sizes"],
            np.maximum(kls, _FLOOR),
            "o-",
            label=label,
            color=_COLOURS.get(method),
        )
    axes.set(xlabel="rows erased", ylabel=_KL_LABEL)
    axes.legend(loc="center left", bbox_to_anchor=(1, 0.5))


def _kl_by_time(axes: Axes, report: Report) -> None:
    for method, row in report["methods"].items():
        label = method if math.isfinite(row["kl_median"]) else f"{method} (failed)"
        axes.loglog(
            1000 * row["seconds"],
            max(row["kl_median"], _FLOOR),
            "o",
            label=label,
            color=_COLOURS.get(method),
        )
    axes.set(xlabel="milliseconds", ylabel=_KL_LABEL)
    axes.legend(loc="center left", bbox_to_anchor=(1, 0.5))


def _comparable(report: Report) -> list[Report]:
    rows = [row for row in report["certificates"] if row["method"] == report.get("subject", "avu")]
    return [
        row
        for row in rows
        if all(row[key] is not None and 0 < row[key] < math.inf for key in ("value", "measured"))
    ]


def _bounds(axes: Axes, report: Report) -> None:
    rows = _comparable(report)[::-1]
    for place, row in enumerate(rows):
        axes.plot([row["measured"], row["value"]], [place, place], color="#cccccc", zorder=0)
    for kind, marker in (("bound", "<"), ("estimate", "s")):
        places = [place for place, row in enumerate(rows) if row["kind"] == kind]
        axes.semilogx(
            [rows[i]["value"] for i in places], places, marker, color=_COLOURS["avu"], label=kind
        )
    axes.semilogx(
        [row["measured"] for row in rows], range(len(rows)), "k|", markersize=11, label="measured"
    )
    axes.set_yticks(
        range(len(rows)),
        [
            f"{row['name']}: {row['scope'].split()[3]}" if "future" in row["name"] else row["name"]
            for row in rows
        ],
    )
    axes.set(xlabel="nats, or error rate")
    axes.legend(loc="lower center", bbox_to_anchor=(0.5, 1), ncols=3)


def _roc(axes: Axes, report: Report) -> None:
    for method, result in report["audits"]["membership"]["methods"].items():
        if "erased" in result:
            roc = result["erased"]["roc"]
            axes.loglog(
                roc["fpr"], np.maximum(roc["tpr"], 1e-3), label=method, color=_COLOURS.get(method)
            )
    axes.loglog([1e-3, 1], [1e-3, 1], ":", color="#999999")
    axes.set(xlabel="false-positive rate", ylabel="true-positive rate")
    axes.legend(loc="center left", bbox_to_anchor=(1, 0.5))


def _contours(axes: Axes, report: Report) -> None:
    angle = np.linspace(0, 2 * np.pi, 120)
    styles = {"before": ("none", "-"), "after": ("avu", "-"), "retrained": ("retrain", "--")}
    for label, q in report["contours"]["posteriors"].items():
        ring, (method, line) = (
            np.linalg.cholesky(q["covariance"]) @ [np.cos(angle), np.sin(angle)],
            styles[label],
        )
        for radius in (1, 2):
            points = np.asarray(q["mean"])[:, None] + radius * ring
            axes.plot(
                *points,
                line,
                color=_COLOURS[method],
                label=label if radius == 1 else None,
                linewidth=1.8 if label == "after" else 1,
            )
    axes.set(xlabel=report["contours"]["parameters"][0], ylabel=report["contours"]["parameters"][1])
    axes.legend(loc="center left", bbox_to_anchor=(1, 0.5))

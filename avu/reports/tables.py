"""Writes a paper's tables in Markdown, CSV and LaTeX: for a sweep, an ablation or the results."""

import math
import re
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from tabulate import DataRow, TableFormat, tabulate
from tabulate import Line as Rule

from avu.reports.glossary import FOR_EXACT_POSTERIOR, label
from avu.reports.plots import KL_LABEL, save_plots, save_statistic_plot
from avu.reports.report import QUANTITIES, Line, Plot
from avu.reports.text import latex, markdown, number, text_table, wrapped, write_csv

# Not compared by their KL to the refit. "all" stands for a setting whose every job failed.
_NOT_BASELINES = "all", "retrain", *FOR_EXACT_POSTERIOR
_REFERENCES = "retrain", "nuts"
_READS = "(R)"
_KEY = r"(?:^| )[+~]*([\w.]+)="
# tabulate's own form for booktabs would escape the cells a second time.
_BOOKTABS = TableFormat(
    lineabove=lambda widths, _: f"\\begin{{tabular}}{{{'l' * len(widths)}}}\n\\toprule",
    linebelowheader=Rule(r"\midrule", "", "", ""),
    linebetweenrows=None,
    linebelow=Rule("\\bottomrule\n\\end{tabular}", "", "", ""),
    headerrow=DataRow("", "&", r"\\"),
    datarow=DataRow("", "&", r"\\"),
    padding=1,
    with_header_hide=None,
)


class SweepLine(NamedTuple):
    """The results of one method in one setting of a sweep, pooled over its seeds.

    Each KL is the geometric mean, over seeds, of the median over requests. The ends of a 95%
    interval are NaN if there is none. Equation numbers are those of Jose and Simeone (2021).

    Attributes:
        setting: The overrides that tell this setting from the others.
        method: The method's name.
        kl, lower, upper: The run's main figure, and its interval.
        seeds: How many seeds were pooled.
        failed_jobs, failed_requests: How many runs, and how many requests within runs, failed.
        marginal_kl, marginal_lower, marginal_upper: The marginal KL of equation (4).
        conditional_kl, conditional_lower, conditional_upper: The conditional KL of equation (5).
        statistic, statistic_size: The name of the stored statistic T(D), and its count of numbers.
        interval_covers: Which sources of randomness the intervals cover, in words.
        reads: What the method is given.
        quantity: What `kl` measures, as a key of the report. Only "kl" is the KL to the refit.
        exact_kl, exact_lower, exact_upper: The KL to the exact posterior, where a run has it.
        request: The kind of request, if the line is for one kind only.
        seconds: The mean time of a request.
    """

    setting: str
    method: str
    kl: float = math.inf
    lower: float = math.nan
    upper: float = math.nan
    seeds: int = 0
    failed_jobs: int = 0
    failed_requests: int = 0
    marginal_kl: float = math.inf
    statistic: str | None = None
    statistic_size: int | None = None
    interval_covers: str | None = None
    reads: str | None = None
    marginal_lower: float = math.nan
    marginal_upper: float = math.nan
    conditional_kl: float = math.nan
    conditional_lower: float = math.nan
    conditional_upper: float = math.nan
    quantity: str | None = None
    exact_kl: float = math.nan
    exact_lower: float = math.nan
    exact_upper: float = math.nan
    request: str | None = None
    seconds: float = math.nan


class Cell(NamedTuple):
    """One method's result for one data set and kind of request, in the main table.

    Attributes:
        table, kind, method: The names of the data set, the kind of request and the method.
        kl: The geometric mean, over seeds, of the median KL to retraining.
        lower, upper: The ends of its 95% interval.
        failed, requests: How many requests failed, and how many were made.
    """

    table: str
    kind: str
    method: str
    kl: float
    lower: float
    upper: float
    failed: int
    requests: int


class _Bold(str):
    """The best cell of its column."""

    __slots__ = ()


def write_sweep_table(lines: Sequence[SweepLine], folder: Path) -> list[Path]:
    """Writes a sweep's table of methods against settings, as table.md, table.csv and table.tex.

    It plots each method's figure against its time, as time.png and time.pdf. If the settings each
    store a different statistic T(D), it also plots the KL against its size, as statistic.png.

    Returns:
        The paths of the files.
    """
    columns = defaultdict(list)
    for line, heading in zip(lines, _headings(lines), strict=True):
        columns[heading].append(line)
    measured = dict.fromkeys(line.quantity for line in lines if line.quantity)
    quantities = [QUANTITIES.get(q, f"the metric {q}") for q in measured]
    covered = ", or ".join(sorted({line.interval_covers or "" for line in lines} - {""}))
    best = "nearest to retraining's" if any(map(_matches_retraining, lines)) else "lowest"
    geometric = all(line.quantity in (None, *QUANTITIES) for line in lines)
    of_medians = geometric and not any(line.request for line in lines)
    medians = " A run's figure is its median over requests." * of_medians
    caption = (
        f"{', or '.join(quantities) or 'Results'}, as a {'geometric ' * geometric}mean over "
        f"{' or '.join(map(str, sorted({line.seeds for line in lines})))} seeds"
        + (f", with 95% intervals that cover {covered}." if covered else ".")
        + f"{medians} Methods marked {_READS} read retained rows, and are ranked apart."
        + f" Bold marks the {best} in each column, other than retraining."
    )
    tables = [(caption[0].upper() + caption[1:], _against_settings(columns))]
    if not all(math.isnan(line.exact_kl) for line in lines):
        exact = {
            heading: [
                n._replace(kl=n.exact_kl, lower=n.exact_lower, upper=n.exact_upper) for n in own
            ]
            for heading, own in columns.items()
        }
        tables.append(("KL to the exact posterior, in the same form.", _against_settings(exact)))
    paths = _write_formats(folder / "table", tables, lines)
    if plots := [plot for each in columns.items() if (plot := _against_time(*each)).lines]:
        paths += [folder / "time.png", folder / "time.pdf"]
        for path in paths[-2:]:
            save_plots(path, plots)
    points = defaultdict(list)
    for line in sorted(lines, key=lambda line: line.statistic_size or 0):
        if line.statistic and line.statistic_size and line.method not in _NOT_BASELINES:
            points[line.method].append((line.statistic, line.statistic_size, line.marginal_kl))
    rungs = [rung for rung, _, _ in points.get("avu", [])]
    if len(set(rungs)) == len(rungs) > 1:
        paths.append(folder / "statistic.png")
        save_statistic_plot(paths[-1], points)
    return paths


def _headings(lines: Sequence[SweepLine]) -> list[str]:
    """Turns "network.width=8" into "width 8", wherever the shorter key is still unambiguous."""
    # A part of one's own is named by its group. Hydra escapes the colon in its target.
    plain = re.compile(r"\._target_(?==)|\\(?=:)")
    lines = [line._replace(setting=plain.sub("", line.setting)) for line in lines]
    keys = {key for line in lines for key in re.findall(_KEY, line.setting)}
    ends = Counter(key.rpartition(".")[2] for key in keys)
    mixed = len({line.quantity for line in lines} - {None}) > 1

    def words(found: re.Match[str]) -> str:
        key = end if ends[end := found[1].rpartition(".")[2]] == 1 else found[1]
        return f"{', ' if found.start() else ''}{' '.join(re.split('[._]+', key)).strip()} "

    def heading(line: SweepLine) -> str:
        setting = "" if line.setting == "all runs" else re.sub(_KEY, words, line.setting)
        quantity = QUANTITIES.get(line.quantity or "", line.quantity) if mixed else None
        return ", ".join(filter(None, [setting, line.request, quantity])) or line.setting

    return list(map(heading, lines))


def _matches_retraining(line: SweepLine) -> bool:
    """Whether the best figure is retraining's own, as an attack's is, and not the lowest."""
    return line.quantity not in (None, "seconds", "cost", *QUANTITIES)


def _reads_retained(line: SweepLine) -> bool:
    return "retained" in (line.reads or "")


def _against_settings(columns: Mapping[str, Sequence[SweepLine]]) -> list[dict[str, str]]:
    """A line for each method. Those that read the retained rows come last, with the reference."""
    every = [line for own in columns.values() for line in own]
    order = sorted(every, key=lambda n: (n.method in _REFERENCES, _reads_retained(n)))
    names = {n.method: label(n.method) + f" {_READS}" * _reads_retained(n) for n in order}
    rows = {
        method: {"Method": name} | dict.fromkeys(columns, "-") for method, name in names.items()
    }
    for heading, own in columns.items():
        ranked = [n for n in own if math.isfinite(n.kl) and n.method not in _REFERENCES]
        ideal = next((n.kl for n in own if n.method == "retrain" and _matches_retraining(n)), None)
        gaps = {n: n.kl if ideal is None else abs(n.kl - ideal) for n in ranked}
        for line in own:
            rivals = [gaps[n] for n in ranked if _reads_retained(n) == _reads_retained(line)]
            best = line in gaps and len(rivals) > 1 and gaps[line] == min(rivals)
            rows[line.method][heading] = (_Bold if best else str)(_with_interval(line))
    return [row for method, row in rows.items() if method != "all" or len(set(row.values())) > 1]


def _with_interval(line: SweepLine) -> str:
    if line.failed_jobs or (line.failed_requests and not math.isfinite(line.kl)):
        return "failed"
    if math.isnan(line.kl):
        return "withheld" if line.quantity == "klom" else "-"
    text = number(line.kl)
    text += f" ({number(line.lower)} to {number(line.upper)})" * math.isfinite(line.upper)
    return text + f" [{line.failed_requests} failed]" * bool(line.failed_requests)


def _against_time(heading: str, own: Sequence[SweepLine]) -> Plot:
    def point(n: SweepLine) -> Line:
        marker = "s" if _reads_retained(n) else "o"
        name = label(n.method) + f" {_READS}" * _reads_retained(n)
        return Line(name, [1000 * n.seconds], [n.kl], marker, ([n.lower], [n.upper]))

    # The refit's own KL to the refit is rounding, and would squash the others.
    shown = [n for n in own if n.seconds > 0 and math.isfinite(n.kl)]
    shown = [n for n in shown if n.quantity != "kl" or n.method not in _NOT_BASELINES]
    quantity = QUANTITIES.get(own[0].quantity or "", own[0].quantity or "")
    positive = all(n.kl > 0 for n in shown)
    return Plot(heading, "milliseconds", quantity, list(map(point, shown)), True, positive)


def write_ablation_table(lines: Sequence[SweepLine], folder: Path) -> str:
    """Writes each setting's network beside its baselines, as ablation.md, .csv and .tex.

    Returns:
        The same table with its caption, as text for the terminal.
    """
    # At the mode there is no network, and the closed form has its place.
    own_method = "avu" if any(line.method == "avu" for line in lines) else "cubic"
    networks = [line for line in lines if line.method in (own_method, "all")]
    baselines = [line for line in lines if line.method not in (own_method, *_NOT_BASELINES)]

    def row(name: str, line: SweepLine) -> dict[str, str]:
        marginal = _estimate(line.marginal_kl, line.marginal_lower, line.marginal_upper)
        given = _estimate(line.conditional_kl, line.conditional_lower, line.conditional_upper)
        if line.failed_jobs:
            marginal, given = f"failed jobs: {line.failed_jobs}", "-"
        elif line.failed_requests:
            marginal += f" [{line.failed_requests} failed]"
        reads = line.reads or "-"
        return {"variant": name, "reads": reads, "marginal (4)": marginal, "conditional (5)": given}

    rows = [
        row(line.setting.replace("variant=", ""), line)
        | {b.method: number(b.marginal_kl) for b in baselines if b.setting == line.setting}
        for line in networks
    ]
    for line in baselines:
        if not line.failed_jobs and (own := row(f"baseline {line.method}", line)) not in rows:
            rows.append(own)
    covered = ", or ".join(sorted({line.interval_covers or "" for line in networks} - {""}))
    caption = (
        "Median KL to retraining, in nats: geometric means over seeds, "
        + (f"with 95% intervals that cover {covered}." if covered else "too few for intervals.")
        + " A baseline's column has its marginal KL on the same requests. A KL is exact, or an"
        " estimate where the result depends on W_l."
    )
    _write_formats(folder / "ablation", [(caption, rows)], lines)
    return f"{wrapped(caption)}\n\n{text_table(rows, 'keys')}"


def write_main_table(cells: Sequence[Cell], folder: Path) -> list[Path]:
    """Writes the table and plot of `avu results`, as results.md, .csv, .tex and .png.

    Args:
        cells: One for every combination of data set, kind of request and method.
        folder: Where the files go.

    Returns:
        The paths of the files.
    """
    tables, kinds, methods = (list(dict.fromkeys(str(c[i]) for c in cells)) for i in range(3))
    found = {cell[:3]: cell for cell in cells}
    rows = [
        {"table": table, "request": kind} | {m: _text(found[table, kind, m]) for m in methods}
        for table in tables
        for kind in kinds
    ]
    means = {m: np.exp(np.log([c.kl for c in cells if c.method == m]).mean()) for m in methods}
    rows.append({"table": "geometric mean", "request": "all"} | {m: _kl(means[m]) for m in means})

    def line(table: str, method: str) -> Line:
        kls, lower, upper = zip(*(found[table, kind, method][3:6] for kind in kinds), strict=True)
        places = np.arange(len(kinds)) + 0.6 * (methods.index(method) / len(methods) - 0.45)
        return Line(method, places.tolist(), kls, "o", (lower, upper))

    drawn = [method for method in methods if method != "retrain"]
    plots = [
        Plot(table, "", KL_LABEL, [line(table, m) for m in drawn], log_y=True, ticks=kinds)
        for table in tables
    ]
    paths = _write_formats(folder / "results", [("", rows)], cells)
    save_plots(folder / "results.png", plots)
    return [*paths, folder / "results.png"]


def _write_formats(
    stem: Path,
    tables: Sequence[tuple[str, list[dict[str, str]]]],
    records: Sequence[SweepLine | Cell],
) -> list[Path]:
    """Writes captioned tables as Markdown and as LaTeX for booktabs, and `records` as CSV."""
    stem.parent.mkdir(parents=True, exist_ok=True)
    paths = [stem.with_suffix(suffix) for suffix in (".md", ".csv", ".tex")]
    forms = (paths[0], markdown, _in_markdown, "github"), (paths[2], latex, _in_latex, _BOOKTABS)
    for path, escape, cell, style in forms:
        parts = []
        for caption, rows in tables:
            escaped = [{escape(k): cell(v) for k, v in row.items()} for row in rows]
            parts += [escape(caption), tabulate(escaped, "keys", style, disable_numparse=True)]
        path.write_text("\n\n".join(filter(None, parts)) + "\n\n", encoding="utf-8")
    with paths[1].open("w", encoding="utf-8", newline="") as file:
        write_csv(file, [records[0]._fields, *records])
    return paths


def _in_markdown(cell: str) -> str:
    return f"**{markdown(cell)}**" if isinstance(cell, _Bold) else markdown(cell)


def _in_latex(cell: str) -> str:
    """An interval goes under its figure, or three columns would be wider than a page."""
    found = re.fullmatch(r"(\S+) (\(\S+ to \S+\).*)", cell)
    figure = latex(found[1] if found else cell)
    figure = f"\\textbf{{{figure}}}" if isinstance(cell, _Bold) else figure
    if not found:
        return figure
    lines = f"{figure}\\\\[-3pt]{{\\scriptsize {latex(found[2])}}}"
    return f"\\begin{{tabular}}[t]{{@{{}}l@{{}}}}{lines}\\end{{tabular}}"


def _estimate(kl: float, lower: float, upper: float) -> str:
    return f"{kl:.1e} ({lower:.1e} to {upper:.1e})" if math.isfinite(upper) else f"{kl:.1e}"


def _kl(kl: float, lower: float = math.nan, upper: float = math.nan) -> str:
    return _estimate(kl, lower, upper) if math.isfinite(kl) else "failed"


def _text(cell: Cell) -> str:
    text = _kl(cell.kl, cell.lower, cell.upper)
    return f"{text} [{cell.failed}/{cell.requests} failed]" if cell.failed else text

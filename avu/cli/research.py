"""Commands for training runs and sweeps."""

import sys
from pathlib import Path
from typing import Annotated

from typer import Argument, Context, Option

from avu.cli.options import Json
from avu.core.errors import InputError
from avu.reports.text import dumps


def train(context: Context) -> None:
    """Train a network and evaluate it. Takes Hydra overrides."""
    _launch("train", context.args)


def evaluate(context: Context) -> None:
    """Evaluate a saved run, as in run=DIR. Takes Hydra overrides."""
    _launch("evaluate", context.args)


def gather(
    folder: Annotated[Path, Argument(help="A sweep's folder, or any folder of runs.")],
    out: Annotated[Path | None, Option(help="Where to write. By default, the same folder.")] = None,
    metric: Annotated[
        str | None,
        Option(help="A figure of report.json, such as u_lira, in place of the main one."),
    ] = None,
    as_json: Json = False,
) -> None:
    """Gather runs into a table of methods against settings, and a plot against time."""
    from avu.reports.tables import write_sweep_table
    from avu.research.experiments.gathering import gather_sweep

    lines = gather_sweep(folder, metric)
    written = write_sweep_table(lines, out or folder)
    records = [line._asdict() for line in lines]
    print(dumps(records) if as_json else written[0].read_text(encoding="utf-8"))
    print("Wrote", *written, file=sys.stderr)


def results(
    overrides: Annotated[list[str] | None, Argument(help="Hydra overrides for every run.")] = None,
    tables: Annotated[
        Path | None, Option(help="A folder of tables. By default, those in installed packages.")
    ] = None,
    target: Annotated[
        list[str] | None,
        Option(metavar="TABLE=COLUMN", help="A table's target, if it is not the last column."),
    ] = None,
    seeds: Annotated[int, Option(help="How many networks to train.")] = 3,
    out: Annotated[Path, Option(help="The folder to write.")] = Path("outputs/results"),
    as_json: Json = False,
) -> None:
    """Train, and compare every method on real tables for each kind of request."""
    if odd := [pair for pair in target or [] if "=" not in pair]:
        raise InputError(f"write --target as TABLE=COLUMN, not {odd[0]!r}")
    from avu.research.experiments.gathering import regenerate_results

    targets = dict(pair.split("=", 1) for pair in target or [])
    written = regenerate_results(tables, targets, seeds, overrides or [], out)
    print(dumps(list(map(str, written))) if as_json else written[0].read_text(encoding="utf-8"))
    print("Wrote", *written, file=sys.stderr)


def _launch(command: str, overrides: list[str]) -> None:
    from avu.research.experiments.launch import launch

    sys.argv = [f"avu {command}", *overrides]
    launch(command)

"""Commands for training runs and sweeps."""

import sys
from pathlib import Path
from typing import Annotated

from typer import Argument, Context, Option

from avu.cli.options import Json
from avu.reports.strict_json import dumps


def train(context: Context) -> None:
    """Train a network and evaluate it. Takes Hydra overrides."""
    _launch("train", context.args)


def evaluate(context: Context) -> None:
    """Evaluate a saved run, as in run=DIR. Takes Hydra overrides."""
    _launch("evaluate", context.args)


def gather(
    folder: Annotated[Path, Argument(help="A sweep's folder, or any folder of runs.")],
    out: Annotated[Path | None, Option(help="Where to write. By default, the same folder.")] = None,
    as_json: Json = False,
) -> None:
    """Gather runs into one table with intervals over seeds: Markdown, CSV and LaTeX."""
    from avu.experiments.gathering import gather_sweep
    from avu.reports.sweep_table import write_sweep_table

    lines = gather_sweep(folder)
    written = write_sweep_table(lines, out or folder)
    print(
        dumps([line._asdict() for line in lines])
        if as_json
        else written[0].read_text(encoding="utf-8")
    )
    print("Wrote", *written, file=sys.stderr)


def _launch(command: str, overrides: list[str]) -> None:
    from avu.experiments.launch import launch

    sys.argv = [f"avu {command}", *overrides]
    launch(command)

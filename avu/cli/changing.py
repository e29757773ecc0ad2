"""Commands that write a model file. They import what loads JAX only when they run."""

import math
import sys
from contextlib import nullcontext, suppress
from pathlib import Path
from typing import Annotated

from typer import Option

import avu
from avu.cli import options
from avu.cli.options import Fitting, Function, Json, ModelFile, Reading, Retained, TableFile
from avu.reports.text import dumps, rounded_up

# For the help, which must not wait for JAX to read the policy's own list.
_METHODS = (
    "avu, cubic, newton, influence, eubo, reverse_kl, importance, none, retrain, polish, "
    "certified_removal"
)


class OutputLostError(Exception):
    """The model file was written, but the report of that could not be."""


def fit(
    table: TableFile,
    target: options.Target,
    out: Annotated[Path, Option(help="The model file to write.")],
    fitting: Fitting,
    reading: Reading,
    learner: Annotated[
        str, Option(help="variational (a Gaussian), nuts (draws) or mode (a wide head's point).")
    ] = "variational",
    noise: Annotated[
        float | None, Option(help="For mode: the noise that `avu release` adds.")
    ] = None,
    force: Annotated[bool, Option("--force", help="Replace --out, whatever it holds.")] = False,
    as_json: Json = False,
) -> None:
    """Fit a model to a table."""
    from avu.fitted.model import outcome
    from avu.fitted.model_file import locked, require_replaceable
    from avu.runtime.devices import join_hosts, leads

    join_hosts()
    parts = reading.parts(table)
    cells = next(iter(parts))
    with locked(out) if leads() else nullcontext():
        if leads():
            require_replaceable(out, (), force)
        fitted = avu.fit(parts, target, learner=learner, noise=noise, **fitting.arguments(cells))
        if not leads():
            return
        fitted.save(out, overwrite=force)
    facts = {**vars(fitted.receipts[-1]), "statistic": fitted.statistic, "classes": fitted.classes}
    code = f" --model {fitting.model}" if ".py:" in fitting.model else ""
    text = (
        f"Fitted {fitted.n_rows} rows with {len(fitted.posterior.names)} parameters, "
        f"keeping the {fitted.statistic} statistic. It models {outcome(fitted)}.\n"
        f"To erase rows: avu forget {out} ROWS.csv{code}"
    )
    _report(dumps(facts) if as_json else text, out)


def forget(
    path: ModelFile,
    table: TableFile,
    reading: Reading,
    method: Annotated[str, Option(help=f"{_METHODS} or file.py:Class.")] = "avu",
    tolerance: Annotated[float | None, Option(help="The largest KL estimate to accept.")] = None,
    retained: Annotated[
        Path | None, Option(help="The rows that stay, to refit past the tolerance.")
    ] = None,
    dry_run: Annotated[bool, Option("--dry-run", help="Report, and change nothing.")] = False,
    neighbours: Annotated[
        Path | None, Option(help="For an autoregression, the rows around the erased ones.")
    ] = None,
    function: Function = None,
    unlearner: options.Unlearner = None,
    as_json: Json = False,
) -> None:
    """Erase the rows of a table from a model."""
    from avu.fitted.model_file import is_model_file, locked

    if is_model_file(table):
        raise avu.InputError(
            f"{table} is a model file, not a table, so the arguments look swapped; "
            "the order is: avu forget MODEL TABLE"
        )
    rows, rest, near = (file and reading.parts(file) for file in (table, retained, neighbours))
    with locked(path):
        model = avu.load(path, function)
        receipt = model.forget(rows, method, tolerance, rest, unlearner=unlearner, neighbours=near)
        if not dry_run:
            model.save(path)
    _report(_receipt_text(receipt, as_json, dry_run), None if dry_run else path)


def refit(
    path: ModelFile,
    retained: Retained,
    reading: Reading,
    function: Function = None,
    as_json: Json = False,
) -> None:
    """Fit again to the rows that remain, and keep the log."""
    from avu.fitted.model_file import locked

    with locked(path):
        model = avu.load(path, function)
        receipt = model.refit(reading.parts(retained))
        model.save(path)
    _report(_receipt_text(receipt, as_json, dry_run=False), path)


def _receipt_text(receipt: "avu.Receipt", as_json: bool, dry_run: bool) -> str:
    if as_json:
        return dumps({**vars(receipt), "dry_run": dry_run})
    verb = "Would erase" if dry_run else "Erased"
    kl, epsilon = map(rounded_up, (receipt.kl_bound, receipt.epsilon(1e-4)))
    bound = f"Proved for one release: KL {kl:g}, and epsilon {epsilon:g} at delta 1e-4."
    lines = [
        f"{verb} {receipt.n_erased} rows by {receipt.method}, leaving {receipt.n_rows}.",
        f"Estimated KL to retraining: {receipt.kl_estimate:.3g} nats.",
        *([bound] if math.isfinite(receipt.kl_bound) else []),
        *(f"{name}: {value:.4g}" for name, value in receipt.diagnostics.items()),
    ]
    if not dry_run:
        lines.append(f"Keep this hash for `avu verify --head`: {receipt.hash}")
    return "\n".join(lines)


def _report(text: str, written: Path | None) -> None:
    try:
        print(text, flush=True)
    except OSError as error:
        with suppress(OSError):  # or Python would flush again at exit, and replace the status
            sys.stdout.close()
        if written is None:
            raise
        raise OutputLostError(
            f"{written} was changed as asked, but the output could not be written "
            f"({error.strerror}); `avu log` has the receipt"
        ) from error

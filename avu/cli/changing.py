"""Commands that write a model file. They import what loads JAX only when they run."""

import math
import sys
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

import avu
from avu.cli import options
from avu.cli.options import Fitting, Function, Json, ModelFile, Reading, Retained, TableFile
from avu.core.digits import rounded_up
from avu.reports.text import dumps

Method = Annotated[str, Option(help="Such as avu, cubic, newton or retrain, or file.py:Class.")]
Tolerance = Annotated[
    float | None, Option(help="The largest KL estimate to accept: 1 for the method avu, or inf.")
]
DryRun = Annotated[bool, Option("--dry-run", help="Report, and change nothing.")]


class OutputLostError(Exception):
    """The model file was written, but the report of that could not be."""


def fit(
    table: TableFile,
    out: Annotated[Path, Option(help="The model file to write.")],
    fitting: Fitting,
    reading: Reading,
    weights: Annotated[str | None, Option(help="How many times each row counts.")] = None,
    positive: Annotated[str | None, Option(help="The class whose probability is modelled.")] = None,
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
    from avu.core.devices import is_main_process, join_hosts
    from avu.store.model import outcome
    from avu.store.model_file import locked, require_replaceable

    join_hosts()
    parts = reading.parts(table)
    cells = next(iter(parts))
    with locked(out) if is_main_process() else nullcontext():
        if is_main_process():
            require_replaceable(out, (), force)
        arguments = fitting.arguments(cells)
        arguments.update(learner=learner, noise=noise, weights=weights, positive=positive)
        fitted = avu.fit(parts, **arguments)
        if not is_main_process():
            return
        fitted.save(out, overwrite=force)
    facts = {**vars(fitted.receipts[-1]), "statistic": fitted.statistic, "classes": fitted.classes}
    code = f" --model {fitting.model}" if ".py:" in fitting.model else ""
    text = (
        f"Fitted {fitted.n_rows} rows with {len(fitted.posterior.names)} parameters, "
        f"keeping the {fitted.statistic} statistic. It models {outcome(fitted)}.\n"
        f"To erase rows: avu forget {out} ROWS.csv{code}"
    )
    report(dumps(facts) if as_json else text, out)


def forget(
    path: ModelFile,
    reading: Reading,
    table: Annotated[Path | None, Argument(metavar="[TABLE]", help="The rows to erase.")] = None,
    ids: Annotated[Path | None, Option(help="Or a file of their IDs, one on each line.")] = None,
    source: Annotated[
        Path | None, Option(help="Where to look up the IDs, and any group's other rows.")
    ] = None,
    unknown: Annotated[str, Option(help="refuse or skip what is not in the model.")] = "refuse",
    reference: options.Reference = None,
    method: Method = "avu",
    tolerance: Tolerance = None,
    retained: Annotated[
        Path | None, Option(help="The rows that stay, to refit past the tolerance.")
    ] = None,
    dry_run: DryRun = False,
    neighbours: Annotated[
        Path | None, Option(help="For an autoregression, the rows around the erased ones.")
    ] = None,
    function: Function = None,
    unlearner: options.Unlearner = None,
    as_json: Json = False,
) -> None:
    """Erase the rows of a table, or those of some IDs, from a model."""
    from avu.store.recognition import requested_ids

    _check_order(table, "forget")
    files = table, source, retained, neighbours
    sheets = reading.sheets([ids, *files])
    rows, found_in, rest, near = (
        file and reading.parts(file, sheet=sheets[file]) for file in files
    )
    with _changing(path, function, dry_run) as model:
        wanted = ids and requested_ids(
            model._ledger, ids, encoding=reading.encoding, sheet=sheets[ids]
        )
        given: dict[str, Any] = {"ids": wanted, "source": found_in, "unknown": unknown}
        given |= {"unlearner": unlearner, "neighbours": near, "reference": reference}
        receipt = model.forget(rows, method, tolerance, rest, **given)
    _report_change(receipt, path, as_json, dry_run)


def learn(
    path: ModelFile,
    table: TableFile,
    reading: Reading,
    source: options.Source = None,
    reference: options.Reference = None,
    method: Method = "avu",
    tolerance: Tolerance = None,
    dry_run: DryRun = False,
    function: Function = None,
    unlearner: options.Unlearner = None,
    as_json: Json = False,
) -> None:
    """Add the rows of a table to a model."""
    _check_order(table, "learn")
    rows = reading.table(table)
    with _changing(path, function, dry_run) as model:
        given: dict[str, Any] = {"unlearner": unlearner, "source": source and reading.parts(source)}
        receipt = model.learn(rows, method, tolerance, reference=reference, **given)
    _report_change(receipt, path, as_json, dry_run)


def refit(
    path: ModelFile,
    retained: Retained,
    reading: Reading,
    allow_changes: Annotated[
        bool, Option("--allow-changes", help="Accept the table as it stands, even a stale one.")
    ] = False,
    reference: options.Reference = None,
    function: Function = None,
    as_json: Json = False,
) -> None:
    """Fit again to the rows that remain, and keep the log."""
    with _changing(path, function) as model:
        parts = reading.parts(retained)
        receipt = model.refit(parts, allow_changes=allow_changes, reference=reference)
    _report_change(receipt, path, as_json, dry_run=False)


def _check_order(table: Path | None, command: str) -> None:
    from avu.store.model_file import is_model_file

    if table and is_model_file(table):
        raise avu.InputError(
            f"{table} is a model file, not a table, so the arguments look swapped; "
            f"the order is: avu {command} MODEL TABLE"
        )


@contextmanager
def _changing(path: Path, code: str | None, dry_run: bool = False) -> Iterator["avu.FittedModel"]:
    """Opens a model under its file's lock, and saves it if the block does not raise."""
    from avu.store.model_file import locked

    with locked(path):
        model = avu.load(path, code)
        yield model
        if not dry_run:
            model.save(path)


def _report_change(receipt: "avu.Receipt", path: Path, as_json: bool, dry_run: bool) -> None:
    text = dumps({**vars(receipt), "dry_run": dry_run}) if as_json else _summary(receipt, dry_run)
    report(text, None if dry_run else path)


def _summary(receipt: "avu.Receipt", dry_run: bool) -> str:
    verb, count = ("Would erase" if dry_run else "Erased"), receipt.n_erased
    if receipt.n_added and receipt.method != "retrain":
        verb, count = ("Would add" if dry_run else "Added"), receipt.n_added
    skipped = "".join(f" {name}" for name in receipt.skipped)
    lines = [f"{verb} {count} rows by {receipt.method}, leaving {receipt.n_rows}."]
    if receipt.n_skipped:
        lines.append(f"Skipped {receipt.n_skipped} that are not in the model.{skipped}")
    lines += [f"Gone from {name}: {', '.join(gone)}." for name, gone in receipt.lost_levels.items()]
    lines.append(f"Estimated KL to retraining: {receipt.kl_estimate:.3g} nats.")
    if math.isfinite(receipt.kl_bound):
        kl, epsilon = map(rounded_up, (receipt.kl_bound, receipt.epsilon(1e-4)))
        lines.append(f"Proved for one release: KL {kl:g}, and epsilon {epsilon:g} at delta 1e-4.")
    lines += [f"{name}: {value:.4g}" for name, value in receipt.diagnostics.items()]
    if not dry_run:
        lines.append(f"Keep this hash for `avu verify --head`: {receipt.hash}")
    return "\n".join(lines)


def report(text: str, written: Path | None) -> None:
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

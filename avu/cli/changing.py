"""Commands that write a model file."""

from pathlib import Path
from typing import Annotated

from typer import Option

import avu
from avu.cli.options import (
    Decimal,
    Encoding,
    Json,
    ModelFile,
    Retained,
    Sheet,
    TableFile,
    Unlearner,
)
from avu.reports.strict_json import dumps

_LIST = "Column names, separated by commas or with the option repeated."


def fit(
    table: TableFile,
    target: Annotated[str, Option(help="The column to predict.")],
    out: Annotated[Path, Option(help="The model file to write.")],
    id: Annotated[str | None, Option(help="The column that says whose row it is.")] = None,
    model: Annotated[str, Option(help="logistic, softmax, linear or poisson.")] = "logistic",
    prior_scale: Annotated[float, Option(help="The prior's standard deviation.")] = 1.0,
    standardize: Annotated[bool, Option(help="Set the prior on standardised columns.")] = True,
    features: Annotated[list[str] | None, Option(help=f"Fit only these. {_LIST}")] = None,
    categorical: Annotated[
        list[str] | None, Option(help=f"Read these as categories. {_LIST}")
    ] = None,
    offset: Annotated[str | None, Option(help="The log exposure, for poisson.")] = None,
    missing: Annotated[str, Option(help="refuse, drop (the row) or level (for text).")] = "refuse",
    statistic: Annotated[str, Option(help="What to store: auto, gaussian or cubic.")] = "auto",
    unlearner: Unlearner = None,
    force: Annotated[bool, Option("--force", help="Replace whatever is at --out.")] = False,
    decimal: Decimal = None,
    encoding: Encoding = None,
    sheet: Sheet = None,
    as_json: Json = False,
) -> None:
    """Fit a model to a table."""
    from avu.stored.model_file import locked

    cells = avu.read_table(table, decimal=decimal, encoding=encoding, sheet=sheet)

    def names(given: list[str]) -> list[str]:
        return [
            name.strip()
            for text in given
            for name in ([text] if text in cells.columns else text.split(","))
        ]

    with locked(out):
        if not force:
            _require_replaceable(out)
        fitted = avu.fit(
            cells,
            target,
            id,
            model,
            prior_scale,
            standardize,
            features=names(features) if features else None,
            offset=offset,
            categorical=names(categorical or []),
            missing=missing,
            statistic=statistic,
            unlearner=unlearner,
        )
        fitted.save(out)
    receipt, size = fitted.receipts[-1], len(fitted.posterior.names)
    if as_json:
        print(dumps({**vars(receipt), "statistic": fitted.statistic}))
    else:
        print(
            f"Fitted {fitted.n_rows} rows with {size} parameters, "
            f"keeping the {fitted.statistic} statistic."
        )
        print(f"To erase rows: avu forget {out} ROWS.csv")


def forget(
    path: ModelFile,
    table: TableFile,
    method: Annotated[
        str, Option(help="avu, cubic, newton, influence, eubo, none or retrain.")
    ] = "avu",
    tolerance: Annotated[float | None, Option(help="The largest KL estimate to accept.")] = None,
    retained: Annotated[
        Path | None, Option(help="The rows that stay, to refit past the tolerance.")
    ] = None,
    dry_run: Annotated[bool, Option("--dry-run", help="Report, and change nothing.")] = False,
    unlearner: Unlearner = None,
    decimal: Decimal = None,
    encoding: Encoding = None,
    sheet: Sheet = None,
    as_json: Json = False,
) -> None:
    """Erase the rows of a table from a model."""
    from avu.stored.model_file import locked

    rows, rest = (
        file and avu.read_table(file, decimal=decimal, encoding=encoding, sheet=sheet)
        for file in (table, retained)
    )
    with locked(path):
        model = avu.load(path)
        receipt = model.forget(rows, method, tolerance, rest, unlearner=unlearner)
        if not dry_run:
            model.save(path, overwrite=True)
    _print_receipt(receipt, as_json, dry_run)


def refit(
    path: ModelFile,
    retained: Retained,
    decimal: Decimal = None,
    encoding: Encoding = None,
    sheet: Sheet = None,
    as_json: Json = False,
) -> None:
    """Fit again to the rows that remain, and keep the log."""
    from avu.stored.model_file import locked

    with locked(path):
        model = avu.load(path)
        receipt = model.refit(
            avu.read_table(retained, decimal=decimal, encoding=encoding, sheet=sheet)
        )
        model.save(path, overwrite=True)
    _print_receipt(receipt, as_json, dry_run=False)


def _require_replaceable(path: Path) -> None:
    from avu.stored.model_file import stored_ledger

    if path.exists() and path.stat().st_size:
        stored = stored_ledger(path)
        if stored is None or len(stored.log) > 1:
            holds = (
                "is not a model file"
                if stored is None
                else "holds receipts, which `avu refit` would keep"
            )
            raise avu.InputError(
                f"{path} exists and {holds}; choose another --out, or pass --force"
            )


def _print_receipt(receipt: "avu.Receipt", as_json: bool, dry_run: bool) -> None:
    if as_json:
        print(dumps({**vars(receipt), "dry_run": dry_run}))
        return
    verb = "Would erase" if dry_run else "Erased"
    print(f"{verb} {receipt.n_erased} rows by {receipt.method}, leaving {receipt.n_rows}.")
    print(f"Estimated KL to retraining: {receipt.kl_estimate:.3g} nats.")
    if not dry_run:
        print(f"Keep this hash for `avu verify --head`: {receipt.hash}")

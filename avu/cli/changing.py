"""Commands that write a model file."""

from contextlib import nullcontext
from pathlib import Path
from typing import Annotated

from typer import Option

import avu
from avu.cli.options import (
    Categorical,
    Decimal,
    Draws,
    Encoding,
    Features,
    Function,
    Id,
    Json,
    Missing,
    Model,
    ModelFile,
    Observed,
    Offset,
    PriorScale,
    Retained,
    Seed,
    Sheet,
    Standardize,
    Statistic,
    TableFile,
    Target,
    Unlearner,
    chosen_draws,
    chosen_model,
    listed,
)
from avu.reports.text import dumps


def fit(
    table: TableFile,
    target: Target,
    out: Annotated[Path, Option(help="The model file to write.")],
    id: Id = None,
    model: Model = "logistic",
    observed: Observed = None,
    prior_scale: PriorScale = 1.0,
    standardize: Standardize = True,
    features: Features = None,
    categorical: Categorical = None,
    offset: Offset = None,
    missing: Missing = "refuse",
    learner: Annotated[
        str, Option(help="variational (a Gaussian) or nuts (draws).")
    ] = "variational",
    draws: Draws = None,
    seed: Seed = 0,
    statistic: Statistic = "auto",
    unlearner: Unlearner = None,
    force: Annotated[bool, Option("--force", help="Replace whatever is at --out.")] = False,
    decimal: Decimal = None,
    encoding: Encoding = None,
    sheet: Sheet = None,
    as_json: Json = False,
) -> None:
    """Fit a model to a table."""
    from avu.fitted.model_file import locked
    from avu.runtime.devices import join_hosts, leads
    from avu.tables.reading import read_parts

    join_hosts()
    parts = read_parts(table, decimal, encoding=encoding, sheet=sheet)
    cells = next(iter(parts))
    with locked(out) if leads() else nullcontext():
        if leads() and not force:
            _require_replaceable(out)
        fitted = avu.fit(
            parts,
            target,
            id,
            chosen_model(model, observed),
            prior_scale,
            standardize,
            features=listed(features, cells.columns) if features else None,
            offset=offset,
            categorical=listed(categorical, cells.columns),
            missing=missing,
            statistic=statistic,
            unlearner=unlearner,
            learner=learner,
            draws=chosen_draws(draws),
            seed=seed,
        )
        if not leads():
            return
        fitted.save(out)
    receipt, size = fitted.receipts[-1], len(fitted.posterior.names)
    if as_json:
        print(dumps({**vars(receipt), "statistic": fitted.statistic}))
    else:
        print(
            f"Fitted {fitted.n_rows} rows with {size} parameters, "
            f"keeping the {fitted.statistic} statistic."
        )
        code = f" --model {model}" if ".py:" in model else ""
        print(f"To erase rows: avu forget {out} ROWS.csv{code}")


def forget(
    path: ModelFile,
    table: TableFile,
    method: Annotated[
        str,
        Option(
            help=(
                "avu, cubic, newton, influence, eubo, reverse_kl, importance, none, "
                "retrain or file.py:Class."
            )
        ),
    ] = "avu",
    tolerance: Annotated[float | None, Option(help="The largest KL estimate to accept.")] = None,
    retained: Annotated[
        Path | None, Option(help="The rows that stay, to refit past the tolerance.")
    ] = None,
    dry_run: Annotated[bool, Option("--dry-run", help="Report, and change nothing.")] = False,
    neighbours: Annotated[
        Path | None, Option(help="For an autoregression, the rows around the erased ones.")
    ] = None,
    function: Function = None,
    unlearner: Unlearner = None,
    decimal: Decimal = None,
    encoding: Encoding = None,
    sheet: Sheet = None,
    as_json: Json = False,
) -> None:
    """Erase the rows of a table from a model."""
    from avu.fitted.model_file import locked
    from avu.tables.reading import read_parts

    rows, rest, near = (
        file and read_parts(file, decimal, encoding=encoding, sheet=sheet)
        for file in (table, retained, neighbours)
    )
    with locked(path):
        model = avu.load(path, function)
        receipt = model.forget(rows, method, tolerance, rest, unlearner=unlearner, neighbours=near)
        if not dry_run:
            model.save(path, overwrite=True)
    _print_receipt(receipt, as_json, dry_run)


def refit(
    path: ModelFile,
    retained: Retained,
    function: Function = None,
    decimal: Decimal = None,
    encoding: Encoding = None,
    sheet: Sheet = None,
    as_json: Json = False,
) -> None:
    """Fit again to the rows that remain, and keep the log."""
    from avu.fitted.model_file import locked
    from avu.tables.reading import read_parts

    with locked(path):
        model = avu.load(path, function)
        receipt = model.refit(read_parts(retained, decimal, encoding=encoding, sheet=sheet))
        model.save(path, overwrite=True)
    _print_receipt(receipt, as_json, dry_run=False)


def _require_replaceable(path: Path) -> None:
    from avu.fitted.model_file import stored_ledger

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
    for name, value in receipt.diagnostics.items():
        print(f"{name}: {value:.4g}")
    if not dry_run:
        print(f"Keep this hash for `avu verify --head`: {receipt.hash}")

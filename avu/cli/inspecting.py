"""Commands that change nothing: they read a model file, or cross-validate."""

import sys
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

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
from avu.reports.text import dumps, write_csv
from avu.runtime.user_code import require_extra


def show(path: ModelFile, as_json: Json = False) -> None:
    """Print the posterior, in the raw columns' units."""
    from avu.reports.text import text_table

    model = avu.load(path)
    posterior, frame = model.posterior, model._ledger.state.frame
    label = frame.schema.modelled_class(frame.model)
    if as_json:
        summary = {
            "n_rows": model.n_rows,
            "kl_estimate": model.kl_estimate,
            "statistic": model.statistic,
            "modelled_class": label,
        }
        print(dumps({**vars(posterior), **summary, "hash": model.receipts[-1].hash}))
        return
    rows = zip(posterior.names, posterior.mean, posterior.covariance.diagonal() ** 0.5, strict=True)
    if label:
        print(f"A model of P({frame.schema.target} = {label}).")
    print(f"{model.n_rows} rows; estimated KL to retraining {model.kl_estimate:.3g} nats.\n")
    print(
        text_table(
            [[name, f"{mean:.6g}", f"{sd:.3g}"] for name, mean, sd in rows],
            ("parameter", "mean", "sd"),
        )
    )


def predict(
    path: ModelFile,
    table: TableFile,
    level: Annotated[float, Option(help="The probability inside each interval.")] = 0.95,
    function: Function = None,
    decimal: Decimal = None,
    encoding: Encoding = None,
    sheet: Sheet = None,
    as_json: Json = False,
) -> None:
    """Print probabilities or means with intervals, as CSV."""
    frame = avu.load(path, function).predict(
        avu.read_table(table, decimal=decimal, encoding=encoding, sheet=sheet), level
    )
    if frame.columns.name:
        print(f"These are predictions of {frame.columns.name}.", file=sys.stderr)
    if as_json:
        print(dumps([frame.attrs | record for record in frame.to_dict("records")]))
    else:
        write_csv(sys.stdout, [frame.columns, *frame.itertuples(index=False)])


def certify(
    path: ModelFile,
    retained: Retained,
    html: Annotated[Path | None, Option(help="Also write the report to this page.")] = None,
    function: Function = None,
    decimal: Decimal = None,
    encoding: Encoding = None,
    sheet: Sheet = None,
    as_json: Json = False,
) -> None:
    """Retrain on the remaining rows, and say how far the model is from that."""
    from avu.reports.text import certificates_table

    if html and html.resolve() in (path.resolve(), retained.resolve()):
        raise avu.InputError(f"--html would overwrite {html}; choose another name")
    result = avu.load(path, function).certify(
        avu.read_table(retained, decimal=decimal, encoding=encoding, sheet=sheet)
    )
    certificates = list(map(asdict, result.certificates))
    if html:
        result.save_html(html)
    if as_json:
        print(dumps({"kl": result.kl, "certificates": certificates}))
    else:
        label = "KL" if certificates[0]["kind"] == "exact" else "Estimated KL"
        print(f"{label} to retraining: {result.kl:.3g} nats.\n\n{certificates_table(certificates)}")
        print(
            "\nThe limit on an attacker covers one draw of the parameters, "
            "not their mean or predictions."
        )


def export(
    path: ModelFile,
    out: Annotated[Path, Option(help="The NetCDF file to write.")],
    function: Function = None,
    as_json: Json = False,
) -> None:
    """Write the posterior as ArviZ data."""
    if out.exists():
        raise avu.InputError(f"{out} exists; choose another --out")
    require_extra("netcdf", "h5netcdf", "writing NetCDF")
    data = avu.load(path, function).to_arviz()
    data.to_netcdf(out, engine="h5netcdf")
    sizes = {axis: data["posterior"].sizes[axis] for axis in ("chain", "draw")}
    message = f"Wrote {sizes['chain']} chains of {sizes['draw']} draws to {out}."
    print(dumps({"out": str(out), **sizes}) if as_json else message)


def verify(
    path: ModelFile,
    head: Annotated[
        str | None, Option(help="The hash on the latest receipt that you hold.")
    ] = None,
    as_json: Json = False,
) -> None:
    """Check that no receipt was edited, dropped or moved."""
    try:
        model = avu.load(path)
        latest = model.verify(head)
    except avu.VerificationError as error:
        if as_json:
            print(dumps({"ok": False, "problem": str(error)}))
        raise
    if as_json:
        print(dumps({"ok": True, "entries": len(model.receipts), "hash": latest}))
    else:
        print(
            f"The {len(model.receipts)} entries match one another and the model. Latest hash: "
            f"{latest}"
        )
    if head is None:
        print(
            "To rule out a log that was rewritten whole, pass the hash you hold with --head.",
            file=sys.stderr,
        )


def log(path: ModelFile, as_json: Json = False) -> None:
    """List the receipts."""
    from avu.reports.text import number, text_table

    receipts = avu.load(path).receipts
    if as_json:
        print(dumps(list(map(vars, receipts))))
        return
    rows = [
        [r.sequence, r.time, r.method, r.n_erased, r.n_rows, number(r.kl_estimate), r.hash]
        for r in receipts
    ]
    print(text_table(rows, ("entry", "time", "method", "erased", "rows", "KL estimate", "hash")))


def cv(
    table: TableFile,
    target: Target,
    model: Model = "logistic",
    group: Annotated[str | None, Option(help="Leave out each value of this column.")] = None,
    folds: Annotated[str | None, Option(help="A number of random folds, or their column.")] = None,
    time: Annotated[str | None, Option(help="Leave out the future, by this column.")] = None,
    min_train: Annotated[int, Option(help="With --time, the steps that are always kept.")] = 20,
    horizon: Annotated[int, Option(help="With --time, the steps that each fold predicts.")] = 1,
    refit: Annotated[bool, Option(help="Refit the folds that nothing else resolves.")] = True,
    plot: Annotated[
        Path | None, Option(help="Write a plot of Pareto k: .png, .svg or .pdf.")
    ] = None,
    id: Id = None,
    observed: Observed = None,
    prior_scale: PriorScale = 1.0,
    standardize: Standardize = True,
    features: Features = None,
    categorical: Categorical = None,
    offset: Offset = None,
    missing: Missing = "refuse",
    draws: Draws = None,
    seed: Seed = 0,
    statistic: Statistic = "auto",
    unlearner: Unlearner = None,
    decimal: Decimal = None,
    encoding: Encoding = None,
    sheet: Sheet = None,
    as_json: Json = False,
) -> None:
    """Cross-validate a model from one fit. By default, leave out each row."""
    from avu.crossval.result import to_record

    if plot and (plot.suffix.lower() not in (".png", ".svg", ".pdf") or not plot.parent.is_dir()):
        raise avu.InputError(
            f"--plot must be a .png, .svg or .pdf in a folder that exists, not {plot}"
        )
    cells = avu.read_table(table, decimal=decimal, encoding=encoding, sheet=sheet)
    result = avu.cross_validate(
        cells,
        target,
        id,
        chosen_model(model, observed),
        prior_scale,
        standardize,
        group=group,
        folds=int(folds) if folds and folds.isdecimal() else folds,
        time=time,
        min_train=min_train,
        horizon=horizon,
        refit=refit,
        features=listed(features, cells.columns) if features else None,
        offset=offset,
        categorical=listed(categorical, cells.columns),
        missing=missing,
        statistic=statistic,
        unlearner=unlearner,
        draws=chosen_draws(draws),
        seed=seed,
    )
    print(dumps(to_record(result)) if as_json else _summary(result))
    if plot:
        result.save_plot(plot)


def compare(
    results: Annotated[list[Path], Argument(help="Two or more outputs of `avu cv --json`.")],
    as_json: Json = False,
) -> None:
    """Compare cross-validated models by their paired differences."""
    from avu.crossval.result import read_record
    from avu.reports.text import text_table

    table = avu.compare({str(path): read_record(path) for path in results})
    if as_json:
        print(dumps(table.to_dict("index")))
        return
    rows = [
        [name, *(f"{value:.2f}" for value in row[:-1]), row[-1]]
        for name, *row in table.itertuples()
    ]
    print(text_table(rows, ("model", "elpd", "se", "difference", "its se", "failed folds")))


def _summary(result: "avu.CrossValidation") -> str:
    from avu.reports.text import cell_text, text_table

    methods = ", ".join(f"{n} {name}" for name, n in result.folds["method"].value_counts().items())
    columns = ["influence", "elpd", "pareto_k_before", "pareto_k", "method"]
    worst = result.influential(5)[columns]
    worst = worst.assign(elpd=worst["elpd"].map("{:.2f}".format))
    rows = [list(map(cell_text, row)) for row in worst.itertuples()]
    return (
        f"elpd {result.elpd:.2f}, with a standard error of {result.se:.2f} ({result.kind}).\n"
        f"{len(result.folds)} folds: {methods}. {result.n_failed} failed their diagnostics.\n\n"
        f"The most influential:\n\n{text_table(rows, ['fold', *columns])}"
    )

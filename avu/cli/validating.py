"""Commands for cross-validation."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

import avu
from avu.cli.choices import chosen_draws, chosen_model, listed
from avu.cli.options import (
    Categorical,
    Decimal,
    Draws,
    Encoding,
    Features,
    Id,
    Json,
    Missing,
    Model,
    Observed,
    Offset,
    PriorScale,
    Seed,
    Sheet,
    Standardize,
    Statistic,
    TableFile,
    Target,
    Unlearner,
)
from avu.reports.strict_json import dumps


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
    from avu.crossval.record import to_record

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
    from avu.crossval.record import read_record
    from avu.reports.terminal import text_table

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
    from avu.reports.terminal import cell_text, text_table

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

"""A stored model's predictions for a table, as a frame."""

from collections.abc import Iterable
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np
import scipy

from avu.core.arrays import Array, PerRow
from avu.core.errors import InputError, warn
from avu.core.rows import Rows
from avu.models.families import Dispersed
from avu.models.prediction import Prediction, outcome_interval
from avu.store.draws import gaussian_like, gaussian_of
from avu.store.group_effects import predicted_by_group
from avu.store.ledger import Ledger
from avu.store.readout import all_draws
from avu.store.snapshot import Snapshot
from avu.tables.table import Table

if TYPE_CHECKING:
    import pandas as pd


def predictions(ledger: Ledger, table: Table, level: float, source: Any) -> "pd.DataFrame":
    """Gives a line for each row of the table, as `FittedModel.predict` describes."""
    import pandas as pd  # slow to import

    if not 0 < level < 1:
        raise InputError(f"level must be between 0 and 1, not {level!r}")
    snapshot, prep, schema = ledger.snapshot, ledger.preprocessor, ledger.schema
    if source is not None and not schema.groups:
        raise InputError("only a model whose formula has group terms predicts from a source")
    if prep.series:
        raise InputError("an autoregression does not forecast; read its posterior instead")
    table = schema.with_factors(table, with_target=False)
    scored = np.flatnonzero(~schema.incomplete(table, with_target=False))
    complete = table
    if len(scored) < len(table):
        complete, first = table.take(scored), schema.first_gap(table, with_target=False)
        warn(
            f"{len(table) - len(scored)} rows have a missing value, so their predictions are NaN; "
            f"the first is {first}. A fit with --missing indicator scores such rows"
        )
    if not prep.program:
        snapshot, complete = _with_unseen(snapshot, complete)
        prep = snapshot.preprocessor
    rows, of_groups = prep.design(prep.schema.encode_features(complete, None)), None
    if schema.groups:
        of_groups = predicted_by_group(ledger, snapshot, complete, table, source, level)
    result = pd.DataFrame(_predicted_columns(snapshot, complete, rows, level, of_groups), scored)
    result = result.reindex(pd.RangeIndex(len(table)))
    result.index = result.index if table.index is None else table.index
    if schema.id and schema.id in table.columns:
        name = f"{schema.id}_id" if schema.id in result else schema.id
        if name != schema.id:
            warn(f"predict has a column {schema.id!r} of its own, so the IDs are in {name!r}")
        result.insert(0, name, table.text(schema.id))
    if label := schema.modelled_class(prep.model):
        result.attrs["modelled_class"] = label
        result.columns.name = f"P({schema.target} = {label})"
    return result


def _with_unseen(snapshot: Snapshot, table: Table) -> tuple[Snapshot, Table]:
    """Adds one level, with its prior, to stand for all the unseen levels of each column."""
    schema, columns = snapshot.preprocessor.schema, {}
    levels = schema.levels
    for name, known in schema.levels.items():
        cells = schema.level_of_each(table, name)
        if len(new := np.flatnonzero(np.isin(cells, ["", *known], invert=True))):
            warn(
                f"{len(new)} rows have a level that the model lacks, whose effect comes from the "
                f"prior; the first is {cells[new[0]][:40]!r}, at {table.where(new[0], name)}"
            )
            levels[name].add(cells[new[0]])
            if schema.features[name] is not None:
                cells[new] = cells[new[0]]
                columns[name] = cells
    if levels == schema.levels:
        return snapshot, table
    if (state := snapshot.state).draws is not None:
        state = state.at(gaussian_like(state.draws), draws=None)
    snapshot = replace(snapshot, state=replace(state, higher=None))
    table = replace(table, columns={**table.columns, **columns})
    return snapshot.with_columns_of(schema.with_levels(levels)), table


def _predicted_columns(
    snapshot: Snapshot, table: Table, rows: Rows, level: float, means: Prediction | None
) -> dict[str, Array]:
    """Gives the result's columns by name. `rows` and any `means` are in the fit's coordinates."""
    prep = snapshot.preprocessor
    if prep.program:
        from avu.models.numpyro_checks import check_rows  # NumPyro is slow to import
        from avu.models.numpyro_prediction import predict_sites, with_stand_ins

        draws = np.concatenate(all_draws(snapshot.state, 0))
        rows, unseen = with_stand_ins(prep.program, rows)
        for part, mask in unseen.items():
            warn(f"{mask.sum()} rows have a new {part.name!r}, whose effect comes from the prior")
        check_rows(prep.program, rows, table, draws[0], with_target=False)
        return predict_sites(prep.program, draws, rows, unseen, level)
    result = means or snapshot.predicted(rows, level)
    columns = dict(zip(("probability", "lower", "upper"), result, strict=True))
    if prep.model.target == "binary" or prep.schema.trials:
        return columns
    if prep.model.target == "classes":
        labels = enumerate(prep.schema.classes or [])
        return {f"{label}:{key}": columns[key][:, i] for i, label in labels for key in columns}
    names = ("mean", "lower", "upper", "outcome_lower", "outcome_upper")
    if prep.model.quadratic:  # its noise is not fitted
        return dict(zip(names, result, strict=False))
    outcomes: Any = ()
    if isinstance(prep.model, Dispersed):
        outcomes = outcome_interval(prep.model, gaussian_of(snapshot.state), rows, level)
    elif prep.model.packaged:
        outcomes = _matched_interval(snapshot, result, level)
    parts = np.array([*result, *outcomes]) * prep.scaling.scale[-1] + prep.scaling.centre[-1]
    return dict(zip(names, parts, strict=False))


def _matched_interval(snapshot: Snapshot, result: Prediction, level: float) -> Iterable[PerRow]:
    """Approximates the interval of a new observation by matching its mean and variance.

    For counts the rate is log-normal, and the outcome is taken to be negative binomial. Otherwise
    the outcome is taken to be normal, with the variance of the mean plus E[sigma^2].
    """
    from scipy.stats import nbinom  # slow to import

    z = scipy.special.ndtri((1 + level) / 2)
    if snapshot.preprocessor.model.target == "count":
        size = 1 / np.expm1((np.log(result.upper / result.lower) / (2 * z)) ** 2).clip(1e-9)
        return nbinom.ppf([[(1 - level) / 2], [(1 + level) / 2]], size, size / (size + result.mean))
    q = gaussian_of(snapshot.marginal)
    variance = np.exp(2 * q.mean[-1] + 2 * float(q.covariance[-1, -1]))
    reach = np.sqrt((result.upper - result.mean) ** 2 + z**2 * variance)
    return result.mean - reach, result.mean + reach

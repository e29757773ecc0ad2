"""A state's predictions, in the raw columns' units."""

import numpy as np
import pandas as pd
from scipy.special import ndtri

from avu.errors import InputError
from avu.models.prediction import Prediction, predict
from avu.stored.readout import all_draws, summary
from avu.stored.state import State
from avu.tables.table import Table
from avu.values.precision import Array


def predictions(state: State, table: Table, level: float) -> pd.DataFrame:
    if not 0 < level < 1:
        raise InputError(f"level must be between 0 and 1, not {level!r}")
    frame, schema = state.frame, state.frame.schema
    if not frame.model.independent:
        raise InputError("an autoregression does not forecast; read its posterior instead")
    rows = frame.scaling.apply(schema.design(schema.complete_rows(table, with_target=False)))
    columns = {schema.id: table.text(schema.id)} if schema.id and schema.id in table.columns else {}
    if frame.program:
        from avu.programs.checks import check_rows
        from avu.programs.prediction import predict_sites

        draws = np.concatenate(all_draws(state, 0))
        check_rows(frame.program, rows, table, draws[0], with_target=False)
        return pd.DataFrame(columns | predict_sites(frame.program, draws, rows, level))
    result = predict(frame.model, summary(state), rows, level)
    if frame.model.target == "classes":
        for i, label in enumerate(schema.classes or []):
            columns |= {
                f"{label}:{name}": part[:, i]
                for name, part in zip(("probability", "lower", "upper"), result, strict=True)
            }
    elif frame.model.target == "binary":
        columns |= dict(zip(("probability", "lower", "upper"), result, strict=True))
    else:
        names = ("mean", "lower", "upper", "outcome_lower", "outcome_upper")
        outcomes = _outcome_interval(state, result, level) if frame.model.packaged else ()
        parts = np.array([*result, *outcomes]) * frame.scaling.scale[-1] + frame.scaling.centre[-1]
        columns |= dict(zip(names, parts, strict=False))
    return pd.DataFrame(columns)


def _outcome_interval(state: State, result: Prediction, level: float) -> Array:
    """For a new outcome: a normal or a negative binomial with the predictive mean and variance."""
    from scipy.stats import nbinom

    z = ndtri((1 + level) / 2)
    if state.frame.model.target == "count":
        size = 1 / np.expm1((np.log(result.upper / result.lower) / (2 * z)) ** 2).clip(1e-9)
        return nbinom.ppf([[(1 - level) / 2], [(1 + level) / 2]], size, size / (size + result.mean))
    q = summary(state)
    noise = np.exp(2 * q.mean[-1] + 2 * float(q.covariance[-1, -1]))
    reach = np.sqrt((result.upper - result.mean) ** 2 + z**2 * noise)
    return result.mean - reach, result.mean + reach

"""From a table and the user's choices to rows that can be fitted."""

import numbers
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from avu.errors import InputError
from avu.programs.source import NumPyroModel, from_numpyro, names_a_function
from avu.stored.state import Frame, Settings, built_in
from avu.tables.inference import Roles, infer_columns, infer_schema
from avu.tables.schema import Schema
from avu.tables.table import Table
from avu.values.rows import Rows

# A built-in model's name, "file.py:function", or what `from_numpyro` returns.
ModelLike: TypeAlias = str | NumPyroModel


class Prepared(NamedTuple):
    """`table` has only the rows that the fit covers, and `raw` is those rows encoded."""

    frame: Frame
    table: Table
    raw: Rows


def resolved_model(model: Any) -> ModelLike:
    if callable(model) or names_a_function(model):
        return from_numpyro(model)
    return model


def target_of(target: str | None, model: ModelLike) -> str:
    if target is None and isinstance(model, NumPyroModel) and model.observed:
        return model.observed[0]
    if target is None:
        raise InputError("name the column to predict, as target= or with --target")
    return target


def prepare(
    table: Table,
    roles: Roles,
    model: ModelLike,
    prior_scale: float,
    standardize: bool,
    statistic: str,
) -> Prepared:
    if isinstance(model, NumPyroModel):
        from avu.programs.binding import bind  # NumPyro is slow to import

        settings = Settings(model.name, 1.0, False, statistic)
        program, schema, table, raw = bind(model, table, roles)
        return Prepared(Frame.of(settings, schema, raw, program), table, raw)
    scale = float(prior_scale) if isinstance(prior_scale, numbers.Real) else prior_scale
    likelihood, settings = built_in(model), Settings(model, scale, bool(standardize), statistic)
    if likelihood.independent:
        schema, table = infer_schema(table, likelihood, roles)
    else:
        schema, table = infer_columns(table, likelihood, *_series_roles(table, roles))
    raw = schema.encode(table, schema.sized(likelihood))
    if not likelihood.independent:
        _require_times(schema, table, raw)
    return Prepared(Frame.of(settings, schema, raw), table, raw)


def with_function(frame: Frame, model: ModelLike) -> Frame:
    """A loaded frame with its code, once that is shown to be the code that was fitted."""
    if frame.program is None or not isinstance(model, NumPyroModel):
        if model != frame.settings.model or frame.program:
            raise InputError(f"the file holds a {frame.settings.model} model, not the one named")
        return frame
    from avu.programs.checks import require_same_function

    program = replace(frame.program, function=model.function)
    require_same_function(program)
    return replace(frame, program=program)


def _series_roles(table: Table, roles: Roles) -> tuple[Roles, list[str]]:
    roles = roles.resolved(table)
    if roles.id is None or roles.id == roles.target:
        raise InputError("an autoregression needs the column of time steps as its ID")
    if roles.features or roles.offset or roles.missing == "keep":
        raise InputError("an autoregression reads only its target and its time steps")
    return replace(roles, categorical=()), [roles.id]


def _require_times(schema: Schema, table: Table, raw: Rows) -> None:
    ids: Sequence[str] = table.text(str(schema.id)).tolist()
    if not schema.numeric_target:
        raise InputError(f"the target {schema.target!r} must be numeric")
    first = np.unique(raw.x[:, 1], return_index=True)[1]
    repeated = np.isin(np.arange(len(ids)), first, invert=True)
    for row, text in enumerate(ids):
        if schema.features[str(schema.id)] or text != str(int(raw.x[row, 1])) or repeated[row]:
            raise InputError(
                f"{table.where(row, schema.id)}: {text!r} is not a time step of its own; "
                "number the steps with distinct whole numbers"
            )

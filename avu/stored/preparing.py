"""From a table and the user's choices to rows that can be fitted."""

import numbers
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from avu.errors import InputError
from avu.models.base import Model
from avu.models.custom import Custom, Likelihood
from avu.programs.source import NumPyroModel, from_numpyro
from avu.stored.row_index import RowIndex
from avu.stored.state import Frame, Settings, built_in
from avu.tables.inference import Roles, infer_columns, infer_schema
from avu.tables.parts import each_part, whole
from avu.tables.schema import Schema
from avu.tables.table import Table
from avu.values.progress import progress_bar
from avu.values.rows import Rows
from avu.values.user_code import instance_of, names_code

# A built-in model's name, "file.py:name", a `Likelihood`, or what `from_numpyro` returns.
ModelLike: TypeAlias = str | NumPyroModel | Likelihood
_Resolved: TypeAlias = str | NumPyroModel | Custom


class Prepared(NamedTuple):
    """`tables` have only the rows that the fit covers, and `raw` is those rows encoded."""

    frame: Frame
    tables: Iterable[Table]
    raw: Iterable[Rows]

    @classmethod
    def of(
        cls, settings: Settings, schema: Schema, tables: Iterable[Table], model: Model
    ) -> "Prepared":
        raw = each_part(lambda table: schema.encode(table, schema.sized(model)), tables)
        return cls(Frame.of(settings, schema, raw, None if model.packaged else model), tables, raw)

    def indexed(self, key: bytes) -> RowIndex:
        with progress_bar("indexing", total=self.frame.sums.n_rows, unit=" rows") as bar:

            def parts() -> Iterator[tuple[Table, Rows]]:
                for table, rows in zip(self.tables, self.raw, strict=True):
                    yield table, rows
                    bar.update(len(table))

            return RowIndex.of(key, self.frame.schema, parts())


def resolved_model(model: Any) -> _Resolved:
    if likelihood := instance_of(Likelihood, model):
        return Custom.of(likelihood)
    return from_numpyro(model) if callable(model) or names_code(model) else model


def target_of(target: str | None, model: _Resolved) -> str:
    if target is None and isinstance(model, NumPyroModel) and model.observed:
        return model.observed[0]
    if target is None:
        raise InputError("name the column to predict, as target= or with --target")
    return target


def prepare(
    parts: Iterable[Table],
    roles: Roles,
    model: _Resolved,
    prior_scale: float,
    standardize: bool,
    statistic: str,
) -> Prepared:
    if isinstance(model, NumPyroModel):
        from avu.programs.binding import bind  # NumPyro is slow to import

        settings = Settings(model.name, 1.0, False, statistic)
        program, schema, table, raw = bind(model, whole(parts), roles)
        return Prepared(Frame.of(settings, schema, [raw], program), [table], [raw])
    scale = float(prior_scale) if isinstance(prior_scale, numbers.Real) else prior_scale
    likelihood = model if isinstance(model, Custom) else built_in(model)
    name = model if isinstance(model, str) else model.name
    settings = Settings(name, scale, bool(standardize), statistic)
    if likelihood.independent:
        return Prepared.of(settings, *infer_schema(parts, likelihood, roles), likelihood)
    table = whole(parts)
    schema, (table,) = infer_columns([table], likelihood, *_series_roles(table, roles))
    raw = schema.encode(table, likelihood)
    _require_times(schema, table, raw)
    return Prepared(Frame.of(settings, schema, [raw]), [table], [raw])


def with_code(frame: Frame, model: _Resolved) -> Frame:
    """A loaded frame with its code, once that is shown to be the code that was fitted."""
    if isinstance(model, Custom) and isinstance(frame.model, Custom):
        if not model.matches(frame.model):
            raise InputError(
                f"this is not the code of the {frame.model.name} model that was fitted"
            )
        return replace(frame, own_model=replace(frame.model, likelihood=model.likelihood))
    if frame.program is None or not isinstance(model, NumPyroModel):
        if model != frame.settings.model or frame.own_model:
            raise InputError(f"the file holds a {frame.settings.model} model, not the one named")
        return frame
    from avu.programs.checks import require_same_function

    program = replace(frame.program, function=model.function)
    require_same_function(program)
    return replace(frame, own_model=program)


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

"""Turns a table and the user's choices into encoded rows and a preprocessor, ready to fit."""

from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from typing import Any, NamedTuple, Self, TypeAlias

import numpy as np

from avu.core.errors import InputError, warn
from avu.core.rows import CHUNK, Rows
from avu.core.user_code import instance_of, names_code
from avu.models.autoregressive import Autoregressive
from avu.models.catalogue import Custom, Likelihood, NumPyroModel, from_numpyro
from avu.models.family import Family
from avu.models.heads import HEADS, head_of
from avu.statistics import by_class
from avu.statistics.blocks import MAX_ENTRIES, MAX_WHOLE_CLASSES, in_blocks
from avu.statistics.sketch import MAX_SKETCHED_PARAMETERS
from avu.store.adopted import BALANCED
from avu.store.at_mode import AtMode
from avu.store.crossed import CrossedSnapshot
from avu.store.draws import Sampling
from avu.store.gaussian import GaussianSnapshot
from avu.store.grouping import MixedPreprocessor
from avu.store.in_blocks import InBlocks
from avu.store.preprocessor import Preprocessor, built_in
from avu.store.row_index import RowIndex
from avu.store.settings import Settings
from avu.store.snapshot import Snapshot
from avu.tables.inference import (
    Roles,
    check_totals,
    infer_columns,
    infer_schema,
    renewed,
    require_one_spelling,
)
from avu.tables.schema import Schema
from avu.tables.table import MAX_CELLS, Table, TableParts, check_limit, each_part, sliced, whole

# A built-in model's name, "file.py:name", a `Likelihood`, or what `from_numpyro` returns.
ModelLike: TypeAlias = str | NumPyroModel | Likelihood
_Resolved: TypeAlias = str | NumPyroModel | Custom

# A fit at the mode takes its rows in parts of about 16 MB, and holds up to 512 MB of them.
_PART_CELLS, _RESIDENT_CELLS = 2**21, 2**26
_NARROWER = "choose fewer columns with --features"


def snapshot_type(at_mode: bool) -> type[Snapshot]:
    """Gives the kind of stored model for a learner."""
    return AtMode if at_mode else GaussianSnapshot


def _kind_for(prep: Preprocessor) -> type[Snapshot]:
    """Gives the kind of stored model for a learner and a size."""
    if prep.settings.at_mode and in_blocks(head_of(prep.model), prep.n_columns):
        return InBlocks
    if isinstance(prep, MixedPreprocessor) and prep.model.kept:
        return CrossedSnapshot
    return snapshot_type(prep.settings.at_mode)


class Prepared(NamedTuple):
    """A table that has been checked and encoded, and is ready to be fitted.

    Attributes:
        preprocessor: The schema, settings and column sums.
        tables: The table in parts, with only the rows that the fit covers.
        raw: The same parts encoded as numbers, but not yet scaled.
    """

    preprocessor: Preprocessor
    tables: TableParts
    raw: Iterable[Rows]

    @classmethod
    def of(cls, settings: Settings, schema: Schema, tables: TableParts, model: Family) -> Self:
        """Encodes and sums the tables under a schema that is already settled.

        Raises:
            InputError: If the model has too many parameters, or the rows cannot be fitted.
        """
        if (renamed := schema.without_lost_references()) is not schema:
            schema, tables = renamed, each_part(renamed.with_factors, tables)
        sized = schema.sized(model)
        _check_size(settings, sized, schema.n_columns)
        many_passes = snapshot_type(settings.at_mode).many_passes
        tables = in_parts(tables, schema) if many_passes else tables
        lengths = list(map(len, tables))
        check_limit(max(lengths) * schema.n_columns, MAX_CELLS, "encoded cells", _NARROWER)
        raw = each_part(lambda table: schema.encode(table, sized), tables)
        raw = cached_if_small(raw, sum(lengths) * schema.n_columns) if many_passes else raw
        own_model = None if model.packaged else model
        kind = MixedPreprocessor if schema.groups else Preprocessor
        return cls(kind.of(settings, schema, raw, own_model), tables, raw)

    def fitted_and_indexed(self, sampling: Sampling, key: bytes) -> tuple[Snapshot, RowIndex]:
        """Fits the model, and hashes its rows with `key`.

        Hashing needs only Python, and a fit mostly waits for XLA, so the two run in separate
        threads.
        """
        with ThreadPoolExecutor(1) as pool:
            index = pool.submit(self.indexed, key)
            kind = _kind_for(self.preprocessor)
            return kind.fitted(self.preprocessor, self.raw, sampling), index.result()

    def indexed(self, key: bytes) -> RowIndex:
        """Hashes the rows with `key`, so that later requests can be recognised."""
        return RowIndex.of(key, self.preprocessor.schema, zip(self.tables, self.raw, strict=True))


def _check_size(settings: Settings, model: Family, n_columns: int) -> None:
    size, k = model.n_parameters(n_columns), model.n_labels
    balanced = settings.adopted and settings.adopted.class_weight == BALANCED
    blocked = settings.at_mode and in_blocks(head_of(model), n_columns)
    if balanced and (blocked or k * size * (size + n_columns) // 2 > by_class.MAX_ENTRIES):
        raise InputError(
            "balanced class weights need a Hessian for each class, and this model is too large for "
            "that; fit it with a dict of weights, which are then held fixed"
        )
    if blocked:
        check_limit(size * n_columns, MAX_ENTRIES, "entries in the classes' blocks", _NARROWER)
        if settings.noise:
            raise InputError("a softmax this large has no proved bound; leave noise out")
        return
    remedy = "for a numeric target choose linear or poisson. A softmax at its mode takes more"
    check_limit(k, MAX_WHOLE_CLASSES, "classes", remedy)
    limit = snapshot_type(settings.at_mode).max_parameters
    has_mode = settings.model in (*HEADS, "linear") and limit < AtMode.max_parameters
    hint = f"learner='mode' fits up to {AtMode.max_parameters:,} and erases rows far quicker"
    check_limit(size, limit, "parameters", _NARROWER + f", or note that {hint}" * has_mode)
    if has_mode and size > MAX_SKETCHED_PARAMETERS:
        warn(f"a Gaussian posterior of {size:,} parameters is slow; {hint}")


def in_parts(tables: TableParts, schema: Schema) -> TableParts:
    """Cuts tables into parts of about 16 MB once encoded, or longer ones if they are very wide."""
    return sliced(tables, max(CHUNK, _PART_CELLS // schema.n_columns))


def cached_if_small(raw: Iterable[Rows], n_cells: int) -> Iterable[Rows]:
    """Keeps encoded rows in memory if they fit in 512 MB, for a fit that makes many passes."""
    contiguous = each_part(lambda rows: rows.each(np.ascontiguousarray), raw)
    return list(contiguous) if n_cells <= _RESIDENT_CELLS else contiguous


def resolved_model(model: Any) -> _Resolved:
    """Turns the `model` argument of `fit` into a built-in name or the user's wrapped code."""
    if likelihood := instance_of(Likelihood, model):
        return Custom.of(likelihood)
    return from_numpyro(model) if callable(model) or names_code(model) else model


def name_of(model: _Resolved) -> str:
    """Gives the name under which a model is stored, or raises `InputError` for an unknown one."""
    if isinstance(model, Custom | NumPyroModel):
        return model.name
    built_in(model)
    return model


def with_code(prep: Preprocessor, model: _Resolved) -> Preprocessor:
    """Attaches the user's code to a preprocessor that was loaded from a file.

    Raises:
        InputError: If `model` is not the model that was fitted.
    """
    name = prep.settings.model
    if isinstance(model, Custom) and isinstance(prep.model, Custom):
        if not model.matches(prep.model):
            raise InputError(f"this is not the code of the {name} model that was fitted")
        return replace(prep, own_model=replace(prep.model, likelihood=model.likelihood))
    if prep.program is None or not isinstance(model, NumPyroModel):
        if model != name or prep.own_model:
            raise InputError(f"the file holds a {name} model, not the one named")
        return prep
    from avu.models.numpyro_identity import require_same_function  # NumPyro is slow to import

    program = replace(prep.program, function=model.function)
    require_same_function(program)
    return replace(prep, own_model=program)


def target_of(target: str | None, model: _Resolved, formula: str | None = None) -> str:
    """Gives the target column: the one named, or else a NumPyro model's first observed one.

    With a formula it may be the empty string, since the formula names its own target.

    Raises:
        InputError: If nothing names a target.
    """
    if formula is not None:
        return target or ""
    if target is not None:
        return target
    if isinstance(model, NumPyroModel) and model.observed:
        return model.observed[0]
    raise InputError("name the column to predict, with --target or --formula")


def prepare(parts: TableParts, roles: Roles, model: _Resolved, settings: Settings) -> Prepared:
    """Works out what a table's columns mean, checks them, and encodes and sums the rows.

    Args:
        parts: The table, in parts that can be read more than once.
        roles: The columns that the user named, and what to do about missing values.
        model: What `resolved_model` gave.
        settings: The user's other choices. A NumPyro model has its own prior, and keeps only the
            choice of statistic.

    Returns:
        Everything that a first fit needs.

    Raises:
        InputError: If the table does not suit the model or the roles.
    """
    if objection := snapshot_type(settings.at_mode).objection(roles):
        raise InputError(objection)
    if isinstance(model, NumPyroModel):
        _require_plain(roles, "a NumPyro model")
        from avu.models.numpyro_binding import bind  # NumPyro is slow to import

        settings = Settings(model.name, 1.0, False, settings.statistic)
        program, schema, table, raw = bind(model, whole(parts), roles)
        return Prepared(Preprocessor.of(settings, schema, [raw], program), [table], [raw])
    likelihood = model if isinstance(model, Custom) else built_in(model)
    if not isinstance(likelihood, Autoregressive):
        prepared = Prepared.of(settings, *infer_schema(parts, likelihood, roles), likelihood)
        if isinstance(prepared.preprocessor, MixedPreprocessor):
            prepared.preprocessor.require_centred_slopes()
        return prepared
    table = whole(parts)
    schema, (table,) = infer_columns([table], likelihood, *_series_roles(table, roles))
    raw = schema.encode(table, likelihood)
    _require_times(schema, table, raw)
    return Prepared(Preprocessor.of(settings, schema, [raw]), [table], [raw])


def prepare_retained(prep: Preprocessor, parts: TableParts) -> Prepared:
    """Prepares a refit on rows that are in the model, once its schema has read them."""
    schema = prep.schema
    if not prep.program:  # its parameters are tied to its levels, however those were read
        if (fresh := renewed(schema, parts)) != schema:
            schema, parts = fresh, each_part(fresh.with_factors, parts)
        schema = schema.with_levels_of(parts, prep.model)
    return Prepared.of(prep.settings, schema, parts, prep.model)


def indexed_as_before(prep: Preprocessor, new: Prepared, key: bytes) -> RowIndex | None:
    """Hashes a refit's rows by the old model's rules, to count the rows that changed.

    Returns:
        The index, or None if the rules for reading a table are the same as before, or the old ones
        cannot read this table.
    """
    old, fresh = prep.schema, new.preprocessor.schema
    if (old.rules, old.drops_tails) != (fresh.rules, fresh.drops_tails):
        with suppress(InputError):
            parts = each_part(old.with_factors, new.tables)
            schema = old.with_levels_of(parts, None if prep.program else prep.model)
            model = schema.sized(new.preprocessor.model)
            return RowIndex.of(key, schema, ((own, schema.encode(own, model)) for own in parts))
    return None


def prepare_again(prep: Preprocessor, parts: TableParts) -> Prepared:
    """Prepares a refit on a table that may have other rows, levels and classes than before."""
    schema, settings = prep.schema, prep.settings
    if not (prep.program or prep.series):
        schema = renewed(schema, parts)
        parts = _screened(schema, parts)
        found = schema.with_levels_of(parts, prep.model)
        _require_old_spellings(parts, found, prep.schema)
        if prep.model.ordered and not set(found.classes or ()) <= set(schema.classes or ()):
            raise InputError("the table has a new class, whose order is not known; fit afresh")
        return Prepared.of(settings, found, parts, prep.model)
    model: _Resolved = settings.model
    roles = Roles(schema.target, schema.id, missing=schema.missing)
    if prep.program:
        layout, spans = prep.program.layout, schema.spans.items()
        model = NumPyroModel(prep.program.code, layout.observed, layout.temperature)
        shared = [a for a in layout.arguments if a.kind == "matrix" and a.name not in schema.widths]
        features = [name for a in shared for name, (at, _) in spans if a.start <= at < a.stop]
        text = [name for name, levels in schema.features.items() if levels is not None]
        roles = replace(roles, features=features if shared else None, categorical=text)
    return prepare(parts, roles, model, settings)


def encode_new_rows(snapshot: Snapshot, table: Table) -> tuple[Schema, Table, Rows]:
    """Checks and encodes the rows that are to be added to a model, as a fit would.

    Returns:
        The schema, extended by any new levels; the table, without rows that the rule for missing
        values drops; and those rows encoded.

    Raises:
        InputError: If a row cannot be used, or has a level or class that this model cannot take on.
    """
    prep, schema = snapshot.preprocessor, snapshot.preprocessor.schema
    (table,) = _screened(schema, [table])
    if snapshot.state.draws is None and not prep.program:
        schema = schema.with_levels(schema.levels_in(table, schema.levels), table)
        _require_old_spellings([table], schema, prep.schema)
        if not isinstance(snapshot, InBlocks):
            size = prep.model.n_parameters(schema.n_columns)
            check_limit(size, snapshot.max_parameters, "parameters", _NARROWER)
    check_limit(len(table) * schema.n_columns, MAX_CELLS, "encoded cells", "add fewer at once")
    unknown = "is new to this model, so refit on the whole table with --allow-changes"
    raw = schema.encode(table, prep.model, unknown)
    if prep.program and len(table):
        from avu.models.numpyro_checks import check_rows  # NumPyro is slow to import

        check_rows(prep.program, raw, table, snapshot.state.mean)
    return schema, table, raw


def _screened(schema: Schema, parts: TableParts) -> TableParts:
    parts = schema.complete_parts(each_part(schema.with_factors, parts))
    check_totals(parts, schema)
    return parts


def _require_old_spellings(parts: TableParts, new: Schema, old: Schema) -> None:
    remedy = "fit afresh with --categorical"
    for name, levels in new.features.items():
        require_one_spelling(parts, name, levels or [], remedy, old.features[name] or [])


def _require_plain(roles: Roles, model: str) -> None:
    """Refuses options that need a design matrix or row weights, which this model lacks."""
    if roles.formula is not None:
        raise InputError(f"{model} takes no formula")
    if roles.weights is not None:
        raise InputError(f"{model} takes no weights")
    if roles.missing == "indicator":
        raise InputError(f"{model} takes no indicator of gaps")


def _series_roles(table: Table, roles: Roles) -> tuple[Roles, list[str]]:
    _require_plain(roles, "an autoregression")
    roles = roles.resolved(table)
    if roles.id is None or roles.id == roles.target:
        raise InputError("an autoregression needs the column of time steps as its ID")
    if roles.features or roles.offset or roles.trials or roles.missing == "keep":
        raise InputError("an autoregression reads only its target and its time steps")
    return replace(roles, categorical=()), [roles.id]


def _require_times(schema: Schema, table: Table, raw: Rows) -> None:
    ids = table.text(str(schema.id)).tolist()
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

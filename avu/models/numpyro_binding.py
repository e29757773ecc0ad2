"""From a NumPyro function and a table to a model: its arguments, then its sites."""

import inspect
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from avu.core.arrays import Array
from avu.core.rows import ABSENT, Rows
from avu.errors import InputError
from avu.models import numpyro_tracing as tracing
from avu.models.catalogue import NumPyroModel
from avu.models.numpyro_checks import measured
from avu.models.numpyro_program import Program
from avu.models.numpyro_tracing import Argument, Latent, Layout
from avu.tables.inference import Roles, infer_columns
from avu.tables.schema import Schema
from avu.tables.table import MAX_PARAMETERS, Table, check_limit


def bind(source: NumPyroModel, table: Table, roles: Roles) -> tuple[Program, Schema, Table, Rows]:
    """The model, its schema, the part of the table that it covers, and those rows encoded."""
    if roles.offset is not None:
        raise InputError("a NumPyro model takes its offset as an argument, named like the column")
    roles = roles.resolved(table)
    named, matrix = wanted_columns(source, table, roles.taken, roles.features)
    if roles.target in matrix:
        raise InputError(f"column {roles.target!r} can be only one of target and feature")
    # The matrix's columns come last, so that they are side by side.
    columns = [name for name in dict.fromkeys(named) if name not in (roles.target, *matrix)]
    schema, (table,) = infer_columns([table], None, roles, [*columns, *matrix])
    blank = Program(source.function, Layout(0, (), (), (), 1.0))
    rows = schema.encode(table, blank)
    layout = match_arguments(source, schema, table, rows, matrix)
    layout, n_channels = survey_sites(source.function, layout, len(table))
    model = replace(blank, layout=layout)
    check_limit(model.n_parameters(0), MAX_PARAMETERS, "parameters", "use a smaller model")
    return measured(model, rows, table, n_channels), schema, table, rows


# An argument of this name, if no column has it, receives the features as a matrix.
MATRIX = "features"
_COUNT = "n_"


def wanted_columns(
    source: NumPyroModel, table: Table, unused: Sequence[str], features: Sequence[str] | None
) -> tuple[list[str], list[str]]:
    """The columns that the function names, and those of its matrix. `unused` are never in that."""
    named, matrix = [], None
    for name, parameter in inspect.signature(source.function).parameters.items():
        if parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
            continue
        if name in table.columns:
            named.append(name)
        elif name == MATRIX:
            matrix = True
        elif name.startswith(_COUNT) and name[len(_COUNT) :] in table.columns:
            if parameter.default is parameter.empty:
                named.append(name[len(_COUNT) :])
        elif parameter.default is parameter.empty:
            try:
                named.append(table.resolve(name))
            except InputError as error:
                raise InputError(f"{source.label} has an argument {name!r}, but {error}") from error
    named += [site for site in source.observed if site in table.columns]
    if not matrix:
        if features is not None:
            raise InputError(
                f"{source.label} has no argument {MATRIX!r}; it gets the columns that it names"
            )
        return named, []
    if features is not None:
        return named, list(map(table.resolve, features))
    return named, [name for name in table.columns if name not in (*named, *unused)]


def match_arguments(
    source: NumPyroModel, schema: Schema, table: Table, rows: Rows, matrix: list[str]
) -> Layout:
    """Whole numbers start as integers, so that they can index. Text becomes codes from zero."""
    cells, spans, start = np.column_stack([rows.x, rows.y]), {}, 1
    for name, levels in {**schema.features, schema.target: None}.items():
        spans[name] = start, (start := start + len(levels or [None]))

    def argument(name: str, column: str) -> Argument:
        kind = (
            "level"
            if schema.features.get(column)
            else _kind(table, column, cells[:, spans[column][0]])
        )
        return Argument(name, kind, *spans[column])

    arguments = []
    for name, parameter in inspect.signature(source.function).parameters.items():
        counted = name.removeprefix(_COUNT)
        if name == MATRIX and name not in table.columns:
            inside = [spans[column] for column in matrix] or [(1, 1)]
            arguments.append(Argument(name, "matrix", min(inside)[0], max(inside)[1]))
        elif name in spans:
            arguments.append(argument(name, name))
        elif parameter.default is not parameter.empty or parameter.kind in (
            parameter.VAR_POSITIONAL,
            parameter.VAR_KEYWORD,
        ):
            continue
        elif counted != name and counted in spans:
            if not schema.features.get(counted):
                raise InputError(
                    f"the argument {name!r} counts the levels of a text column, but {counted!r} "
                    "is numeric; name it with --categorical"
                )
            arguments.append(Argument(name, "levels", *spans[counted]))
        else:
            arguments.append(argument(name, table.resolve(name)))
    observed = source.observed or (schema.target,)
    conditioned = [
        argument(site, site if site in spans else schema.target)
        for site in observed
        if site in spans or len(observed) == 1
    ]
    return Layout(
        cells.shape[1], tuple(arguments), tuple(conditioned), observed, source.temperature
    )


def _kind(table: Table, name: str, values: Array) -> str:
    cells = table.column(name)
    if cells.dtype == bool or (cells.dtype == object and cells[0].lower() in ("true", "false")):
        return "flag"
    whole = (values == np.rint(values)) & (np.abs(values) < 2**53) & (values != ABSENT)
    return "whole" if whole.all() else "real"


_READS_VALUES = (
    jax.errors.ConcretizationTypeError,
    jax.errors.NonConcreteBooleanIndexError,
    jax.errors.TracerArrayConversionError,
    jax.errors.TracerIntegerConversionError,
)


class Survey(NamedTuple):
    latents: tuple[Latent, ...]
    with_data: dict[str, int]  # the number of log probabilities at each site that has data
    deterministic: dict[str, tuple[int, ...]]
    n_channels: int


def survey_sites(function: Callable[..., Any], layout: Layout, n_rows: int) -> tuple[Layout, int]:
    """The layout with its sites, and how many numbers a row's distributions hold."""
    layout = _with_own_data(function, layout, n_rows)
    whole = _survey(function, layout, n_rows)
    if not whole.latents:
        raise InputError("the function has no latent site, so there is nothing to learn")
    by_row = [latent.name for latent in whole.latents if n_rows in latent.shape]
    try:
        single = _survey(function, layout, 1)
    except InputError as error:
        if by_row:
            raise _per_row(by_row[0]) from error
        raise InputError(
            f"the site {layout.observed[0]!r} must work on one row at a time, so take sizes from "
            f"the columns, as in plate('rows', len(y)). On one row, {error}"
        ) from error
    for latent in whole.latents:
        if latent not in single.latents:
            raise _per_row(latent.name)
    for name in layout.observed:
        if whole.with_data[name] == n_rows * single.with_data[name]:
            continue
        if by_row and whole.with_data[name] == single.with_data[name]:
            raise _per_row(by_row[0])
        raise InputError(
            f"the site {name!r} has {whole.with_data[name]} log probabilities for {n_rows} rows "
            f"and {single.with_data[name]} for one. Size its plate by len() of a column, and "
            "check that no (n, 1) array broadcasts against it"
        )
    derived = [
        name
        for name, shape in whole.deterministic.items()
        if single.deterministic.get(name) == shape
    ]
    layout = layout._replace(latents=whole.latents, derived=tuple(derived))
    return _relaxed(function, layout), single.n_channels


def _per_row(name: str) -> InputError:
    return InputError(
        f"the site {name!r} has a latent variable for each row; integrate it out, or give it a "
        "fixed size and index it by a column, as in theta[group]"
    )


def _with_own_data(function: Callable[..., Any], layout: Layout, n_rows: int) -> Layout:
    """Condition only the observed sites that the function does not observe itself."""
    for argument in layout.conditioned:
        trial = layout._replace(conditioned=tuple(set(layout.conditioned) - {argument}))
        with suppress(InputError):
            _survey(function, trial, n_rows)
            layout = layout._replace(conditioned=tuple(sorted(trial.conditioned)))
    return layout


def _relaxed(function: Callable[..., Any], layout: Layout) -> Layout:
    """A whole-numbered column is real unless the function needs integers: new rows may differ."""
    columns = {part.start for part in layout.arguments + layout.conditioned if part.kind == "whole"}
    for column in sorted(columns):
        arguments, conditioned = (
            tuple(
                part._replace(kind="real") if (part.kind, part.start) == ("whole", column) else part
                for part in parts
            )
            for parts in (layout.arguments, layout.conditioned)
        )
        trial = layout._replace(arguments=arguments, conditioned=conditioned)
        with suppress(InputError):
            _survey(function, trial, 1)
            layout = trial
    return layout


def _survey(function: Callable[..., Any], layout: Layout, n_rows: int) -> Survey:
    found = []

    def inspect(cells: Array) -> None:
        trace = tracing.run(function, layout, cells)
        sites = trace.sites
        with_data = {
            name: jnp.size(trace.log_probability(name))
            for name, site in sites.items()
            if site["type"] == "sample" and site["is_observed"]
        }
        if absent := [name for name in layout.observed if name not in with_data]:
            raise InputError(
                f"the function has no observed site {absent[0]!r}; name one of "
                f"{list(with_data)} with --observed"
            )
        deterministic = {
            name: jnp.shape(site["value"])
            for name, site in sites.items()
            if site["type"] == "deterministic"
        }
        size = trace.channels().size
        found.append(Survey(trace.latents(), with_data, deterministic, size))

    try:
        jax.eval_shape(inspect, jax.ShapeDtypeStruct((n_rows, layout.width), jnp.float64))
    except InputError:
        raise
    except _READS_VALUES as error:
        raise InputError(
            "the function reads a column's values in Python or NumPy, as in np.log(x) or "
            "len(np.unique(group)). Use jax.numpy, and write a number of groups as a constant, "
            "or take it from an argument n_group for a text column named group"
        ) from error
    except Exception as error:  # the user's own code can raise anything
        cause = (str(error).splitlines() or [""])[0]
        raise InputError(f"the function failed with {type(error).__name__}: {cause}") from error
    return found[0]

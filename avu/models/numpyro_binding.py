"""From a NumPyro function and a table to a model: its arguments, then its sites."""

import inspect
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from avu.core.arrays import PerRow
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

# An argument of this name, if no column has it, receives the features as a matrix.
_MATRIX = "features"
# An argument named with this before a text column's name receives its number of levels.
_COUNT = "n_"
_READS_VALUES = (
    jax.errors.ConcretizationTypeError,
    jax.errors.NonConcreteBooleanIndexError,
    jax.errors.TracerArrayConversionError,
    jax.errors.TracerIntegerConversionError,
)


def bind(source: NumPyroModel, table: Table, roles: Roles) -> tuple[Program, Schema, Table, Rows]:
    """The model, its schema, the part of the table that it covers, and those rows encoded."""
    for role, name in (("offset", roles.offset), ("trials", roles.trials)):
        if name is not None:
            raise InputError(
                f"a NumPyro model takes its {role} as an argument, named like the column"
            )
    roles = roles.resolved(table)
    named, matrix = _columns(source, table, roles)
    if roles.target in matrix:
        raise InputError(f"column {roles.target!r} can be only one of target and feature")
    # The matrix's columns come last, so that they are side by side.
    columns = [name for name in dict.fromkeys(named) if name not in (roles.target, *matrix)]
    schema, (table,) = infer_columns([table], None, roles, [*columns, *matrix])
    blank = Program(source.function, Layout(0, (), (), (), 1.0))
    rows = schema.encode(table, blank)
    layout = _match_arguments(source, schema, table, rows, matrix)
    layout, n_channels = _with_sites(source.function, layout, len(table))
    model = replace(blank, layout=layout)
    check_limit(model.n_parameters(0), MAX_PARAMETERS, "parameters", "use a smaller model")
    return measured(model, rows, table, n_channels), schema, table, rows


def _columns(source: NumPyroModel, table: Table, roles: Roles) -> tuple[list[str], list[str]]:
    """The columns that the function names, and those of its matrix."""
    named, has_matrix = [], False
    for name, required in _parameters(source).items():
        if name in table.columns:
            named.append(name)
        elif name == _MATRIX:
            has_matrix = True
        elif required and name.removeprefix(_COUNT) in table.columns:
            named.append(name.removeprefix(_COUNT))
        elif required:
            try:
                named.append(table.resolve(name))
            except InputError as error:
                raise InputError(f"{source.label} has an argument {name!r}, but {error}") from error
    named += [site for site in source.observed if site in table.columns]
    if roles.features is None:
        rest = [name for name in table.columns if name not in (*named, *roles.taken)]
        return named, rest if has_matrix else []
    if not has_matrix:
        raise InputError(
            f"{source.label} has no argument {_MATRIX!r}; it gets the columns that it names"
        )
    return named, list(map(table.resolve, roles.features))


def _parameters(source: NumPyroModel) -> dict[str, bool]:
    """Whether each of the function's named parameters needs a value."""
    return {
        name: parameter.default is parameter.empty
        for name, parameter in inspect.signature(source.function).parameters.items()
        if parameter.kind not in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD)
    }


def _match_arguments(
    source: NumPyroModel, schema: Schema, table: Table, rows: Rows, matrix: list[str]
) -> Layout:
    """Whole numbers start as integers, so that they can index. Text becomes codes from zero."""
    cells, spans, start = np.column_stack([rows.x, rows.y]), {}, 1
    for name, levels in {**schema.features, schema.target: None}.items():
        spans[name] = start, (start := start + len(levels or [None]))

    def argument(name: str, column: str) -> Argument:
        if schema.features.get(column):
            return Argument(name, "level", *spans[column])
        return Argument(name, _kind(table, column, cells[:, spans[column][0]]), *spans[column])

    arguments = []
    for name, required in _parameters(source).items():
        counted = name.removeprefix(_COUNT)
        if name == _MATRIX and name not in table.columns:
            inside = [spans[column] for column in matrix] or [(1, 1)]
            arguments.append(Argument(name, "matrix", min(inside)[0], max(inside)[1]))
        elif name in spans:
            arguments.append(argument(name, name))
        elif not required:
            continue
        elif counted in spans:
            if not schema.features.get(counted):
                raise InputError(
                    f"the argument {name!r} counts the levels of a text column, but {counted!r} "
                    "is numeric; name it with --categorical"
                )
            arguments.append(Argument(name, "levels", *spans[counted]))
        else:
            arguments.append(argument(name, table.resolve(name)))
    observed = source.observed or (schema.target,)
    conditioned = tuple(
        argument(site, site if site in spans else schema.target)
        for site in observed
        if site in spans or len(observed) == 1
    )
    return Layout(cells.shape[1], tuple(arguments), conditioned, observed, source.temperature)


def _kind(table: Table, name: str, values: PerRow) -> str:
    cells = table.column(name)
    if cells.dtype == bool or (cells.dtype == object and cells[0].lower() in ("true", "false")):
        return "flag"
    whole = (values == np.rint(values)) & (np.abs(values) < 2**53) & (values != ABSENT)
    return "whole" if whole.all() else "real"


class Survey(NamedTuple):
    latents: tuple[Latent, ...]
    with_data: dict[str, int]  # the number of log probabilities at each site that has data
    deterministic: list[tuple[str, tuple[int, ...]]]  # each such site's name and shape
    n_channels: int


def _with_sites(function: Callable[..., Any], layout: Layout, n_rows: int) -> tuple[Layout, int]:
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
    derived = tuple(site[0] for site in whole.deterministic if site in single.deterministic)
    layout = layout._replace(latents=whole.latents, derived=derived)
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
    whole = [part for part in layout.arguments + layout.conditioned if part.kind == "whole"]
    for column in sorted({part.start for part in whole}):
        real = {part: part._replace(kind="real") for part in whole if part.start == column}
        arguments = tuple(real.get(part, part) for part in layout.arguments)
        conditioned = tuple(real.get(part, part) for part in layout.conditioned)
        trial = layout._replace(arguments=arguments, conditioned=conditioned)
        with suppress(InputError):
            _survey(function, trial, 1)
            layout = trial
    return layout


def _survey(function: Callable[..., Any], layout: Layout, n_rows: int) -> Survey:
    found = []

    def record(cells: tracing.Cells) -> None:
        trace = tracing.run(function, layout, cells)
        observed = [name for name, site in trace.of_type("sample").items() if site["is_observed"]]
        with_data = {name: jnp.size(trace.log_probability(name)) for name in observed}
        if absent := [name for name in layout.observed if name not in with_data]:
            raise InputError(
                f"the function has no observed site {absent[0]!r}; name one of "
                f"{observed} with --observed"
            )
        derived = trace.of_type("deterministic")
        deterministic = [(name, jnp.shape(site["value"])) for name, site in derived.items()]
        found.append(Survey(trace.latents(), with_data, deterministic, trace.channels().size))

    try:
        jax.eval_shape(record, jax.ShapeDtypeStruct((n_rows, layout.width), jnp.float64))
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

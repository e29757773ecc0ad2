"""Binds a NumPyro function to a table: matches its arguments to columns, and finds its sites."""

import inspect
import itertools
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np

from avu.core.arrays import PerRow
from avu.core.errors import InputError, as_written
from avu.core.rows import ABSENT, Rows
from avu.models import numpyro_tracing as tracing
from avu.models.catalogue import NumPyroModel
from avu.models.numpyro_checks import measured
from avu.models.numpyro_program import NODES_FOR_A_ROW, Program
from avu.models.numpyro_sizes import (
    USUAL_FIRST,
    narrowed,
    ranges_in,
    require_faithful_stand_ins,
    require_sizes_only,
    span_of,
)
from avu.models.numpyro_survey import NoSuchSiteError, ReadsValuesError, Survey, survey
from avu.models.numpyro_tracing import Argument, Layout
from avu.tables.inference import Roles, infer_columns
from avu.tables.schema import MISSING_LEVEL, Schema
from avu.tables.table import MAX_PARAMETERS, Table, check_limit

# An argument of this name, or else the first that no column matches, gets the features' matrix.
_MATRIX = "features"
# An argument named with this before a text column's name receives its number of levels.
_COUNT = "n_"


def bind(source: NumPyroModel, table: Table, roles: Roles) -> tuple[Program, Schema, Table, Rows]:
    """Turns a NumPyro function and a table into a model that can be fitted.

    Args:
        source: The user's function.
        table: The whole table.
        roles: The columns that the user named, and what to do about missing values.

    Returns:
        The model, its schema, the rows of the table that it covers, and those rows encoded.

    Raises:
        InputError: If an argument matches no column, the function fails, or it is not a prior times
            one term for each row.
    """
    for role, name in (("offset", roles.offset), ("trials", roles.trials)):
        if name is not None:
            raise InputError(
                f"a NumPyro model takes its {role} as an argument, named like the column"
            )
    roles = roles.resolved(table)
    sources, matrix = _columns(source, table, roles)
    if roles.target in matrix:
        raise InputError(f"column {roles.target!r} can be only one of target and feature")
    named = [*sources.values(), *(site for site in source.observed if site in table.columns)]
    # The matrix's columns come last, so that they are side by side.
    columns = [name for name in dict.fromkeys(named) if name not in (None, roles.target, *matrix)]
    schema, (table,) = infer_columns([table], None, roles, [*columns, *matrix], coded=columns)  # type: ignore[list-item, arg-type]
    schema = in_code_order(schema, table)
    blank = Program(source.function, Layout(0, (), (), (), 1.0))
    rows = schema.encode(table, blank)
    layout = _match_arguments(source, schema, table, rows, sources, matrix)
    try:
        layout, n_channels = _with_sites(source, layout, rows)
    except InputError as error:
        guessed = [name for name, column in sources.items() if column is None and name != _MATRIX]
        hint = ""
        if guessed:
            hint = (
                f". The table has no column {guessed[0]!r}, so that got the matrix of {matrix[:5]}"
            )
        raise InputError(f"{as_written(error)}{hint}") from error
    model = replace(blank, layout=layout)
    check_limit(model.size, MAX_PARAMETERS, "parameters", "use a smaller model")
    require_faithful_stand_ins(model, rows)
    by = next((name for name, column in sources.items() if column in roles.reserved), None)
    return measured(model, rows, table, n_channels, by), schema, table, rows


def bind_again(model: Program, old: Schema, new: Schema, table: Table) -> tuple[Program, Rows]:
    """Binds a stored model's function to the rows of a refit, and measures its layout afresh.

    Args:
        model: The stored model. Its function gets the same columns in the same way.
        old: The schema that it was fitted under.
        new: The same columns with the levels of `table`.
        table: The rows that stay.

    Returns:
        The model, which keeps nothing that was measured on other rows, and the encoded rows.
    """
    layout, function, rows = model.ungrouped.layout, model.code, new.encode(table, model)
    target = (old.n_columns, old.n_columns + 1), (new.n_columns, new.n_columns + 1)
    pairs = [*((span, new.spans[name]) for name, span in old.spans.items()), target]
    edges = {a: b for pair in pairs for a, b in zip(*pair, strict=True)}
    counts = {old.spans[name][0]: len(own) for name, own in new.features.items() if own}

    def moved(part: Argument) -> Argument:
        start = edges[part.start]
        by_level = part.kind in ("code", "levels")
        stop = start + counts[part.start] if by_level else edges[part.stop]
        return part._replace(start=start, stop=stop)

    def fitted(least: dict[int, int]) -> Program:
        cells, trial = rows.cells, layout
        if layout.ranges is not None:
            ranges = (span_of(at, first, int(cells[:, at].max())) for at, first in least.items())
            trial = layout._replace(ranges=tuple(ranges))
        found = survey(function, trial, 1)
        trial = narrowed(function, trial._replace(latents=found.latents))
        require_sizes_only(function, trial)
        program = replace(model, layout=trial)
        # Erasing may leave a gap among the codes, and the real column would then give other sizes.
        if set(trial.ranges or ()) <= set(ranges_in(trial, rows)):
            require_faithful_stand_ins(program, rows)
        return measured(program, rows, table, found.n_channels, by)

    by = layout.name_of(model.layout.grouping[0]) if model.layout.grouping else None
    before = {edges[own[0]]: own[1] for own in narrowed(function, model.layout).ranges or ()}
    layout = layout._replace(
        width=new.n_columns + 1,
        arguments=tuple(map(moved, layout.arguments)),
        conditioned=tuple(map(moved, layout.conditioned)),
    )
    lowest = rows.cells.min(0)
    now = {at: first if first <= USUAL_FIRST else int(lowest[at]) for at, first in before.items()}
    if now != before:
        with suppress(InputError):  # the function has its first code written in
            return fitted(now), rows
    return fitted(before), rows


def in_code_order(schema: Schema, table: Table) -> Schema:
    """Puts the levels that become codes in the order that a user would index them by.

    That is a column's declared order, or else that of their values if all of them are numbers.
    Other text keeps the order that it has. A model stores its levels as a list, so it keeps the
    order under which it was fitted until it is refitted.
    """

    def ordered(name: str, levels: list[str]) -> list[str]:
        named = [level for level in levels if level != MISSING_LEVEL]
        places = {level: float(i) for i, level in enumerate(table.declared_order(name))}
        with suppress(ValueError):
            places = places or {level: float(level) for level in named}
        if not (named and np.isfinite([places.get(level, np.nan) for level in named]).all()):
            return levels
        return sorted(levels, key=lambda level: places.get(level, np.inf))

    coded = {name: ordered(name, schema.features[name] or []) for name in schema.coded}
    classes = schema.classes and ordered(schema.target, schema.classes)
    return replace(schema, features=schema.features | coded, classes=classes)


def _columns(
    source: NumPyroModel, table: Table, roles: Roles
) -> tuple[dict[str, str | None], list[str]]:
    """Gives each argument's column, or None if it gets the matrix, and that matrix's columns."""
    sources, unknown, parameters = dict[str, str | None](), {}, _parameters(source)
    for name, default in parameters.items():
        required = default is inspect.Parameter.empty
        if name in table.columns:
            sources[name] = name
        elif name == _MATRIX:
            sources[name] = None
        elif required and name.removeprefix(_COUNT) in table.columns:
            sources[name] = name.removeprefix(_COUNT)
        elif required or default is None and name.casefold() == roles.target.casefold():
            try:
                sources[name] = table.resolve(name)
            except InputError as error:
                unknown[name] = error
    named = (*sources.values(), *source.observed, *roles.taken)
    rest = [name for name in table.columns if name not in named]
    matrix = rest if roles.features is None else list(map(table.resolve, roles.features))
    optional = (name for name, default in parameters.items() if default is None)
    spare = [name for name in optional if name not in sources]
    if matrix and None not in sources.values():
        asked = spare[:1] if roles.features else []
        sources |= dict.fromkeys(list(unknown)[:1] or asked)
    for name in unknown.keys() - sources.keys():
        raise InputError(
            f"{source.label} has an argument {name!r}, but {unknown[name]}. "
            "Give a size or a constant with functools.partial"
        )
    if None in sources.values():
        return sources, matrix
    if roles.features is not None:
        raise InputError(
            f"{source.label} has no argument for a matrix; it gets the columns it names"
        )
    return sources, []


def _parameters(source: NumPyroModel) -> dict[str, Any]:
    """Gives the default of each of the function's named parameters."""
    signature = inspect.signature(tracing.undecorated(source.function))
    return {
        name: parameter.default
        for name, parameter in signature.parameters.items()
        if parameter.kind not in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD)
    }


def _match_arguments(
    source: NumPyroModel,
    schema: Schema,
    table: Table,
    rows: Rows,
    sources: dict[str, str | None],
    matrix: list[str],
) -> Layout:
    """Builds the layout of the arguments. Whole numbers start as integers, and text as codes."""
    cells = rows.cells
    spans = schema.spans | {schema.target: (schema.n_columns, schema.n_columns + 1)}

    def argument(name: str, column: str | None) -> Argument:
        if column is None:
            inside = [spans[part] for part in matrix] or [(1, 1)]
            return Argument(name, "matrix", min(inside)[0], max(inside)[1])
        (start, stop), levels = spans[column], schema.features.get(column)
        if name == _COUNT + column:
            if not levels:
                raise InputError(
                    f"the argument {name!r} counts the levels of a text column, but {column!r} "
                    "is numeric; name it with --categorical"
                )
            return Argument(name, "levels", start, start + len(levels))
        if levels:
            kind = "code" if column in schema.coded else "level"
            return Argument(name, kind, start, start + len(levels))
        kind = "matrix" if column in schema.widths else _kind(table, column, cells[:, start])
        return Argument(name, kind, start, stop)

    observed = source.observed or (schema.target,)
    conditioned = tuple(
        argument(site, site if site in spans else schema.target)
        for site in observed
        if site in spans or len(observed) == 1
    )
    arguments = tuple(itertools.starmap(argument, sources.items()))
    return Layout(cells.shape[1], arguments, conditioned, observed, source.temperature)


def _kind(table: Table, name: str, values: PerRow) -> str:
    cells = table.column(name)
    if cells.dtype == bool or (cells.dtype == object and cells[0].lower() in ("true", "false")):
        return "flag"
    whole = (values == np.rint(values)) & (np.abs(values) < 2**53) & (values != ABSENT)
    return "whole" if whole.all() else "real"


def _with_sites(source: NumPyroModel, layout: Layout, rows: Rows) -> tuple[Layout, int]:
    """Adds the sites to a layout, and counts the numbers in one row's distributions.

    Each workaround, such as stand-ins for a column's values, is used only if the function does not
    run without it.
    """
    function, n_rows = source.function, len(rows.y)
    try:
        survey(function, layout._replace(observed=()), n_rows)
    except ReadsValuesError:
        layout = layout._replace(ranges=ranges_in(layout, rows))
    except InputError:
        pass  # the target may not suit a site that has its own data. Any other fault recurs below
    if not source.observed:
        layout = _with_only_site(function, layout, n_rows)
    layout = _with_own_data(function, layout, n_rows)
    whole = survey(function, layout, n_rows)
    try:
        layout, single = _by_row(function, layout, whole, n_rows)
    except InputError:
        if not (fixed := tuple(name for name, size in whole.plates.items() if size == n_rows)):
            raise
        layout, single = _by_row(function, layout._replace(row_plates=fixed), whole, n_rows)
    if not single.latents:
        raise InputError("the function has no latent site, so there is nothing to learn")
    derived = tuple(site[0] for site in whole.deterministic if site in single.deterministic)
    layout = narrowed(function, layout._replace(latents=single.latents, derived=derived))
    require_sizes_only(function, layout)
    return _relaxed(function, layout), single.n_channels


def _with_only_site(function: Callable[..., Any], layout: Layout, n_rows: int) -> Layout:
    """Takes the one site that has data as the likelihood, if none is named like the target."""
    try:
        survey(function, layout, n_rows)
    except NoSuchSiteError as error:
        if len(error.with_data) == 1:
            return layout._replace(observed=error.with_data, conditioned=())
    return layout


def _by_row(
    function: Callable[..., Any], layout: Layout, whole: Survey, n_rows: int
) -> tuple[Layout, Survey]:
    """Runs the function on one row. The latent sites that then shrink belong to the rows."""
    remedy = "Put the rows in a plate, or take sizes from a column, as in len(y)"
    try:
        single = survey(function, layout, 1)
    except InputError as error:
        raise InputError(
            f"the site {layout.observed[0]!r} must work on one row at a time, so no row may need "
            f"another. {remedy}. On one row, {as_written(error)}"
        ) from error
    own = [latent for latent in single.latents if latent not in whole.latents]
    names = [latent.name for latent in own]
    for name in (*layout.observed, *names):
        if whole.counts[name] != n_rows * single.counts[name]:
            raise InputError(
                f"the site {name!r} has {whole.counts[name]} log probabilities for {n_rows} rows "
                f"and {single.counts[name]} for one, so it joins the rows, as a random walk does, "
                f"or an (n, 1) array broadcasts against it. {remedy}"
            )
    if sum(latent.size for latent in own) > max(NODES_FOR_A_ROW):
        raise InputError(
            f"each row has more than {max(NODES_FOR_A_ROW)} latent variables, at sites {names}; "
            "integrate them out, or give them a fixed size and index them by a column"
        )
    layout = layout._replace(integrated=tuple(names))
    return layout, survey(function, layout, 1) if own else single


def _with_own_data(function: Callable[..., Any], layout: Layout, n_rows: int) -> Layout:
    """Conditions only the observed sites to which the function gives no data itself."""
    for argument in layout.conditioned:
        trial = layout._replace(conditioned=tuple(set(layout.conditioned) - {argument}))
        with suppress(InputError):
            survey(function, trial, n_rows)
            layout = layout._replace(conditioned=tuple(sorted(trial.conditioned)))
    return layout


def _relaxed(function: Callable[..., Any], layout: Layout) -> Layout:
    """Passes whole numbers as floats wherever the function allows, as new rows may not be whole."""
    whole = [part for part in layout.inputs if part.kind == "whole"]
    for column in sorted({part.start for part in whole} - {own[0] for own in layout.ranges or ()}):
        real = {part: part._replace(kind="real") for part in whole if part.start == column}
        arguments = tuple(real.get(part, part) for part in layout.arguments)
        conditioned = tuple(real.get(part, part) for part in layout.conditioned)
        trial = layout._replace(arguments=arguments, conditioned=conditioned)
        with suppress(InputError):
            survey(function, trial, 1)
            layout = trial
    return layout

"""Matching a function's arguments to a table's columns."""

import inspect
from collections.abc import Sequence

import numpy as np

from avu.errors import InputError
from avu.programs.layout import Argument, Layout
from avu.programs.source import NumPyroModel
from avu.tables.schema import Schema
from avu.tables.table import Table
from avu.values.precision import Array
from avu.values.rows import ABSENT, Rows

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

"""From a NumPyro function and a table to a checked model."""

from dataclasses import replace

from avu.errors import InputError
from avu.programs.checks import measured
from avu.programs.columns import match_arguments, wanted_columns
from avu.programs.layout import Layout
from avu.programs.model import Program
from avu.programs.source import NumPyroModel
from avu.programs.survey import survey_sites
from avu.tables.inference import Roles, infer_columns
from avu.tables.limits import MAX_PARAMETERS, check_limit
from avu.tables.schema import Schema
from avu.tables.table import Table
from avu.values.rows import Rows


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

"""Tables to evaluate on: those inside installed packages, a simulated one, or any file."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from avu.errors import InputError
from avu.evaluation.packaged import packaged_table
from avu.models.base import Model
from avu.programs.source import NumPyroModel
from avu.tables.inference import Roles, infer_schema
from avu.tables.reading import read_table
from avu.tasks.columns import simulate_columns
from avu.tasks.sampler import Split
from avu.values.rows import Rows


class Dataset(NamedTuple):
    """Rows in raw units, and the model sized for their classes."""

    name: str
    model: Model
    rows: Rows
    parameter_names: list[str]


def load_dataset(settings: Mapping[str, Any], model: Model | NumPyroModel) -> Dataset:
    """`settings` has the keys of conf/data/table.yaml."""
    name, source, target = settings["name"], settings["path"], settings["target"]
    if source is not None:
        if target is None:
            raise InputError(f"name the target column of {source}, as in data.target=y")
        name = Path(source).name
    elif name == "simulated" and isinstance(model, Model):
        return _simulated(model)
    else:
        source, usual_target = packaged_table(name)
        target = usual_target if target is None else target
    options = {key: settings[key] for key in ("id", "offset", "features", "categorical", "missing")}
    roles = Roles(target, **options)
    if isinstance(model, NumPyroModel):
        from avu.programs.binding import bind

        program, schema, _, rows = bind(model, read_table(source), roles)
        return Dataset(name, program, rows, schema.parameter_names(program))
    schema, (table,) = infer_schema([read_table(source)], model, roles)
    model = schema.sized(model)
    return Dataset(name, model, schema.encode(table, model), schema.parameter_names(model))


def _simulated(model: Model, n_rows: int = 500, n_features: int = 7) -> Dataset:
    rng = Split.EVALUATION.rng(0)
    features, scores = simulate_columns(rng, n_rows, n_features, model.n_outputs)
    rows = Rows.of(np.column_stack([np.ones(n_rows), features]), *model.simulate(rng, scores))
    columns = ["intercept", *(f"x{i}" for i in range(n_features))]
    return Dataset(
        "simulated",
        model,
        rows,
        model.parameter_names(columns, list(map(str, range(model.n_outputs)))),
    )

"""Tables to evaluate on: those inside packages, simulated ones, or any file."""

import importlib.util
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from avu.core.errors import InputError, warn
from avu.core.rows import Rows
from avu.core.user_code import install_hint, require_extra
from avu.models.catalogue import NumPyroModel
from avu.models.family import Family
from avu.research.config import Data
from avu.research.training.simulation import simulate_columns, simulate_targets
from avu.research.training.tasks import Split
from avu.tables.inference import Roles, infer_schema
from avu.tables.reading import read_table

if TYPE_CHECKING:
    import pandas as pd


_IN_SCIKIT_LEARN = ("breast_cancer", "diabetes", "wine", "iris")
_EXTRACTOR_EPOCHS = 10  # chosen by hand


class Dataset(NamedTuple):
    """Rows in raw units, and the model sized for their classes."""

    name: str
    model: Family
    rows: Rows
    parameter_names: list[str]


def packaged_table(name: str) -> tuple["pd.DataFrame", str]:
    """Returns a table that an installed package holds, and the name of its usual target."""
    if name in _IN_SCIKIT_LEARN:
        from sklearn import datasets

        return getattr(datasets, f"load_{name}")(as_frame=True).frame, "target"
    if name == "doctor_visits":
        # Every tenth row of the RAND health insurance experiment.
        return from_statsmodels("randhie").iloc[::10], "mdvis"
    names = ", ".join([*_IN_SCIKIT_LEARN, "doctor_visits", "simulated"])
    raise InputError(f"unknown data set {name!r}; choose from {names}, or give data.path")


def from_statsmodels(name: str) -> "pd.DataFrame":
    """Returns one of statsmodels' tables, which need the `datasets` extra."""
    require_extra("datasets", "statsmodels", f"the {name} table")
    from statsmodels import datasets

    return getattr(datasets, name).load_pandas().data


def labelled(table: "pd.DataFrame", target: str, positive: "pd.Series") -> "pd.DataFrame":
    """Replaces the target by a last column `y`, which is 1 where `positive` holds."""
    return table.drop(columns=target).assign(y=positive.astype(int)).reset_index(drop=True)


def two_class_tables() -> dict[str, "pd.DataFrame"]:
    """Returns the default tables of `avu results`, each with a binary last column."""
    cancer, diabetes, wine = (packaged_table(name)[0] for name in _IN_SCIKIT_LEARN[:3])
    tables = {
        "breast_cancer": labelled(cancer, "target", cancer["target"] == 1),
        "diabetes": labelled(diabetes, "target", diabetes["target"] > diabetes["target"].median()),
        "wine": labelled(wine, "target", wine["target"] == 1),
    }
    if importlib.util.find_spec("statsmodels"):
        return tables | survey_tables()
    warn(f"three more tables need the datasets extra; {install_hint('datasets')}")
    return tables


def survey_tables() -> dict[str, "pd.DataFrame"]:
    """Returns three of statsmodels' surveys, each with a binary last column."""
    vote, affairs, travel = map(from_statsmodels, ("anes96", "fair", "modechoice"))
    return {
        "anes96": labelled(vote, "vote", vote["vote"] > 0),
        "fair": labelled(affairs, "affairs", affairs["affairs"] > 0),
        "modechoice": labelled(travel.drop(columns="individual"), "choice", travel["choice"] > 0),
    }


def load_dataset(settings: Data, model: Family | NumPyroModel) -> Dataset:
    """Reads or simulates a table, and encodes it for a model.

    Args:
        settings: The table's name or path, and the roles of its columns.
        model: The likelihood, which is then sized for the table's classes.
    """
    name, source, target = str(settings.name), settings.path, settings.target
    if source is not None:
        if target is None:
            raise InputError(f"name the target column of {source}, as in data.target=y")
        name = Path(source).name
    elif name == "simulated" and isinstance(model, Family):
        return _simulated(model)
    else:
        source, usual_target = packaged_table(name)
        target = usual_target if target is None else target
    columns = {"id", "offset", "trials", "features", "categorical", "missing"}
    roles = Roles(target, **settings.model_dump(include=columns))
    if isinstance(model, NumPyroModel):
        from avu.models.numpyro_binding import bind

        program, schema, _, rows = bind(model, read_table(source), roles)
        return Dataset(name, program, rows, schema.parameter_names(program))
    schema, (table,) = infer_schema([read_table(source)], model, roles)
    model = schema.sized(model)
    return Dataset(name, model, schema.encode(table, model), schema.parameter_names(model))


def _simulated(model: Family) -> Dataset:
    rng, n_rows, n_features = Split.EVALUATION.rng(0), 500, 7
    features, scores = simulate_columns(rng, n_rows, n_features, model.n_outputs)
    x = np.column_stack([np.ones(n_rows), features])
    columns = ["intercept", *(f"x{i}" for i in range(n_features))]
    names = model.parameter_names(columns, list(map(str, range(model.n_labels))))
    return Dataset("simulated", model, Rows.of(x, *simulate_targets(model, rng, scores)), names)


def with_extractor(parts: tuple[Rows, Rows], width: int | None, seed: int) -> tuple[Rows, Rows]:
    """Replaces the inputs by the hidden layer of a classifier that is trained and then frozen.

    Args:
        parts: The training rows, which the classifier learns from, and the test rows.
        width: The size of that layer. With None the rows are returned as they are.
        seed: For the classifier's initial weights and batches.
    """
    if width is None:
        return parts
    from sklearn.neural_network import MLPClassifier

    network = MLPClassifier((width,), batch_size=min(64, len(parts[0].y)), random_state=seed)
    for _ in range(_EXTRACTOR_EPOCHS):
        network.partial_fit(parts[0].x, parts[0].y, classes=np.unique(parts[0].y))
    weights, bias = network.coefs_[0], network.intercepts_[0]
    train, test = (part._replace(x=np.maximum(part.x @ weights + bias, 0)) for part in parts)
    return train, test

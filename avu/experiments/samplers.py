"""From the `tasks` settings to the samplers of training tasks."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from avu.errors import InputError
from avu.evaluation.datasets import Dataset, load_dataset
from avu.learners.base import Learner
from avu.tasks.sampler import Sampler
from avu.tasks.sources import Reference, Shape, Simulator, Source
from avu.values.rows import Rows


def build_samplers(
    config: Mapping[str, Any], dataset: Dataset, learner: Learner, kind: type[Sampler], n_draws: int
) -> list[Sampler]:
    tasks, model = config["tasks"], dataset.model
    shapes = [Shape(**shape) for shape in tasks["shapes"].values() if shape]
    source: Source = Simulator(tasks["min_rows"], tasks["max_rows"], tasks["raw_share"])
    models = [model.with_classes(shape.classes) for shape in shapes]
    if model.built_in == bool(own := tasks.get("prior_predictive")):
        raise InputError(
            "a NumPyro model and tasks=prior_predictive go together; try experiment=numpyro"
        )
    if own:
        from avu.tasks.prior_predictive import PriorPredictive

        source = PriorPredictive.like(dataset.rows)
        n = min(int(float(f"{len(dataset.rows.y):.0e}")), own["max_rows"])
        shape = Shape(
            model.n_parameters(0), n, max(1, int(n * tasks["max_fraction"])), own["batch"]
        )
        shapes = [shape] * config["training"]["threads"]
        models = [model] * len(shapes)
    elif tasks["reference"]:
        reference = load_dataset(tasks["reference"], model)
        _require_disjoint(reference.rows, dataset.rows)
        source = Reference(reference.rows, tasks["reference"]["prior_scale"])
        models = [reference.model] * len(shapes)
    return [
        kind(
            sized,
            learner,
            config["statistic"]["rung"],
            source,
            shape,
            tasks["kinds"],
            tasks["max_fraction"],
            n_draws,
            tasks["restandardized_share"],
        )
        for sized, shape in zip(models, shapes, strict=True)
    ]


def _require_disjoint(reference: Rows, evaluated: Rows) -> None:
    """A few equal rows occur by chance in coarse tables. A large share is the same table."""
    known = {row.tobytes() for row in np.column_stack([reference.x, reference.y])}
    shared = sum(row.tobytes() in known for row in np.column_stack([evaluated.x, evaluated.y]))
    if shared > 0.1 * min(len(reference.y), len(evaluated.y)):
        raise InputError(
            f"{shared} evaluation rows are also in tasks.reference; the two tables must be disjoint"
        )

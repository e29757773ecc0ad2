"""The main experiment: train the network on the EUBO, and compare it with retraining."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import jax
import numpy as np

from avu.core.rows import Rows
from avu.errors import InputError
from avu.experiments.jobs import Build, Config, Recipe, Report
from avu.experiments.run_folder import RunFolder, TrainingRun
from avu.experiments.tracking import Tracker
from avu.learners.variational import Learner
from avu.reports.datasets import Dataset, load_dataset
from avu.reports.evaluation import build_report
from avu.reports.study import prepare_study
from avu.training.objective import Objective
from avu.training.simulation import Reference, Shape, Simulator, Source
from avu.training.tasks import Sampler
from avu.unlearners.amortized import Amortized, Provenance, Weights, load_weights
from avu.unlearners.state import holds_mean


class AmortizedRecipe(Recipe):
    def __init__(self, config: Config, build: Build):
        super().__init__(config, build)
        dataset = load_dataset(config["data"], build(config["model"]))
        self._baselines = self.baselines()
        self._study = prepare_study(dataset, build(config["learner"]), config)

    def prepare(self, folder: RunFolder) -> None:
        config, study, tasks = self.config, self._study, self.config["tasks"]
        objective = Objective(config["objective"]["name"], study.rung)
        n_draws = 1 if holds_mean(study.rung) else config["objective"]["draws"]
        samplers = build_samplers(config, study.dataset, study.full.learner, Sampler, n_draws)
        self._network = Amortized.untrained(
            study.rung,
            seed=config["seed"],
            marginal=objective.name == "marginal",
            **config["network"],
        )
        self._provenance = Provenance(
            model=study.full.model.lineage,
            learner=study.full.learner.name,
            simulated=not tasks["reference"],
            max_parameters=max(sampler.shape.parameters for sampler in samplers),
            min_rows=tasks["min_rows"],
            max_fraction=tasks["max_fraction"],
        )
        self._run = TrainingRun(config, samplers, objective, self._network.parameters, folder)

    def train(self, folder: RunFolder, tracker: Tracker) -> None:
        self._network = replace(self._network, parameters=self._run.finish(tracker))
        Weights(self._network, self._provenance).save(folder.weights)
        tracker.log_weights(folder.weights)

    def restore(self, run: Path) -> None:
        self._network = load_weights(run).unlearner

    def report(self) -> Report:
        methods = {**self._baselines, self._network.name: jax.device_put(self._network)}
        return build_report(self._study, methods, self.config)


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
        from avu.training.prior_predictive import PriorPredictive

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

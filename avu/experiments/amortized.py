"""The main experiment: train the network on the EUBO, and compare it with retraining."""

from dataclasses import replace
from pathlib import Path

import jax

from avu.evaluation.datasets import load_dataset
from avu.evaluation.report import build_report
from avu.evaluation.study import prepare_study
from avu.experiments.recipe import Build, Config, Recipe, Report
from avu.experiments.run_folder import RunFolder
from avu.experiments.samplers import build_samplers
from avu.experiments.tracking import Tracker
from avu.experiments.training_run import TrainingRun
from avu.statistics.statistic import holds_mean
from avu.tasks.sampler import Sampler
from avu.training.objective import Objective
from avu.unlearners.amortized import Amortized
from avu.unlearners.weights import Provenance, Weights, load_weights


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

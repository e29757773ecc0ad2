"""Train the map of exact draws on the marginal KL, and compare it with the exact posterior."""

from pathlib import Path

from avu.errors import InputError
from avu.evaluation.datasets import load_dataset
from avu.evaluation.exact import exact_report
from avu.evaluation.study import prepare_study
from avu.experiments.recipe import Build, Config, Recipe, Report
from avu.experiments.run_folder import RunFolder
from avu.experiments.samplers import build_samplers
from avu.experiments.tracking import Tracker
from avu.experiments.training_run import TrainingRun
from avu.shipped import shipped_weights
from avu.tasks.exact_draws import ExactSampler
from avu.training.draw_objective import DrawObjective
from avu.unlearners.base import Unlearner
from avu.unlearners.cubic import Cubic
from avu.unlearners.draw_map import DrawMap


class ExactDrawsRecipe(Recipe):
    """The affine part comes from the shipped network, or from `cubic` where there is none."""

    def __init__(self, config: Config, build: Build):
        super().__init__(config, build)
        if (config["statistic"]["rung"], build(config["learner"]).name) != ("cubic", "variational"):
            raise InputError("the map of draws needs statistic=cubic and learner=variational")
        if config["evaluation"]["nuts_draws"] < 100:
            raise InputError("evaluation.nuts_draws must be at least 100 for this experiment")
        dataset = load_dataset(config["data"], build(config["model"]))
        self._study = prepare_study(dataset, build(config["learner"]), config)
        shipped = shipped_weights(dataset.model.name, "cubic")
        self._gaussian: Unlearner = shipped.unlearner if shipped else Cubic()
        self._map = DrawMap.untrained(seed=config["seed"], **config["network"])

    def prepare(self, folder: RunFolder) -> None:
        config, study = self.config, self._study
        samplers = build_samplers(
            config, study.dataset, study.full.learner, ExactSampler, config["objective"]["draws"]
        )
        if any(sampler.shape.links > 1 for sampler in samplers):
            raise InputError("the map of draws is trained on single requests; set links to 1")
        assert self._map.parameters is not None
        objective = DrawObjective(self._gaussian)
        self._run = TrainingRun(config, samplers, objective, self._map.parameters, folder)

    def train(self, folder: RunFolder, tracker: Tracker) -> None:
        self._map = DrawMap(self._run.finish(tracker))
        self._map.save(folder.weights)
        tracker.log_weights(folder.weights)

    def restore(self, run: Path) -> None:
        self._map = DrawMap.load(RunFolder(run).weights)

    def report(self) -> Report:
        methods = {
            name: (method, DrawMap(bends=name == "cubic"))
            for name, method in self.baselines().items()
        }
        methods["avu_affine"] = self._gaussian, DrawMap(bends=False)
        methods["avu_closed_form"] = self._gaussian, DrawMap()
        methods["avu"] = self._gaussian, self._map
        return exact_report(self._study, methods, self.config)

"""Train the flow alone, after the shipped update, and compare it with the exact posterior."""

from pathlib import Path

from avu.core.errors import InputError
from avu.reports.report import Report
from avu.research.config import Config
from avu.research.evaluation.evaluator import build_report
from avu.research.experiments.amortized import build_samplers, second_stage, study_of
from avu.research.experiments.jobs import Recipe
from avu.research.experiments.run_folder import RunFolder, TrainingRun
from avu.research.experiments.settings import mlp_size
from avu.research.experiments.tracking import Tracker
from avu.unlearners.flow.network import FlowNetwork, shipped_flow
from avu.unlearners.policy import Policy


class ExactDrawsRecipe(Recipe):
    """Its requests are served as `forget` serves them, and only the second stage learns."""

    plug_ins = ("tasks", "optimizer")

    def __init__(self, config: Config):
        super().__init__(config)
        mlp_size(config)
        if config.evaluation.nuts_draws < 100:
            raise InputError("evaluation.nuts_draws must be at least 100 for this experiment")
        self._baselines, self._study = self.baselines(), study_of(config)
        if not (stage := second_stage(config, self._study)):
            raise InputError(
                "this experiment needs family=flow, statistic=cubic and learner=variational"
            )
        self._flow, self._loss = stage

    def prepare(self, folder: RunFolder) -> None:
        """Builds the tasks, and reads any checkpoint."""
        samplers, _ = build_samplers(self.config, self._study, 1)
        assert self._flow.parameters is not None
        self._run = TrainingRun(self.config, samplers, self._loss, self._flow.parameters, folder)

    def train(self, folder: RunFolder, tracker: Tracker) -> None:
        """Trains the flow, and saves it."""
        self._flow = FlowNetwork(self._run.finish(tracker))
        self._flow.save(folder.flow)
        tracker.log_weights(folder.flow)

    def restore(self, run: Path) -> None:
        """Reads a saved run's flow. The shipped one serves a run that trained a map of draws."""
        folder = RunFolder(run)
        replaced = folder.weights.exists() and not folder.flow.exists()
        self._flow = shipped_flow() if replaced else FlowNetwork.load(run)

    def report(self) -> Report:
        """Compares the flow, as `avu`, with the baselines. The headline is the upper end."""
        methods = {**self._baselines, "avu": Policy()}
        report = build_report(self._study, methods, self.config, self._flow)
        for row in report["methods"].values():
            row["quantity"] = "kl_upper"
        return report

"""From a config to trained parameters, with checkpoints on the way."""

import hashlib
import json
from collections.abc import Mapping, Sequence
from typing import Any

import jax

from avu.experiments.run_folder import RunFolder
from avu.experiments.tracking import Tracker
from avu.network.mlp import Parameters
from avu.training.checkpoint import load_checkpoint, save_checkpoint
from avu.training.loop import Loss, TaskSource, Trainer
from avu.training.optimiser import Optimiser
from avu.values.devices import from_leader
from avu.values.progress import progress_bar

_DECIDE_THE_WEIGHTS = (
    "seed",
    "model",
    "learner",
    "statistic",
    "objective",
    "tasks",
    "network",
    "training",
)


class TrainingRun:
    """Building one reads any checkpoint, so that a bad one is refused before a file is touched."""

    def __init__(
        self,
        config: Mapping[str, Any],
        samplers: Sequence[TaskSource],
        objective: Loss,
        untrained: Parameters,
        folder: RunFolder,
    ):
        training = config["training"]
        self._trainer = Trainer(
            samplers=samplers,
            objective=objective,
            optimiser=Optimiser(training["steps"], training["learning_rate"]),
            seed=config["seed"],
            steps_per_round=training["steps_per_round"],
            requests_per_table=training["requests_per_table"],
            validation_batches=training["validation_batches"],
            threads=training["threads"],
        )
        # Beyond the main experiment, tasks can come from the evaluated table's own source.
        own = ["recipe", "data", "requests"] if "recipe" in config else []
        own += ["data"] if config["tasks"].get("prior_predictive") else []
        keys = (*_DECIDE_THE_WEIGHTS, *own)
        settings = json.dumps({key: config[key] for key in keys}, sort_keys=True)
        self._fingerprint, self._folder = hashlib.sha256(settings.encode()).hexdigest(), folder
        self._state = self._trainer.optimiser.start(untrained)
        if folder.checkpoint.exists():
            self._state = load_checkpoint(folder.checkpoint, self._state, self._fingerprint)

    def finish(self, tracker: Tracker) -> Parameters:
        """Train to the last step. The weights are the last ones: nothing is picked by its score."""
        self._state = from_leader(self._state)
        done, total = int(self._state.step), self._trainer.optimiser.steps
        self._folder.rewind_metrics(done)
        with progress_bar("training", total=total, initial=done, leave=True, delay=0) as bar:
            for self._state, metrics in self._trainer.rounds(self._state, bar.update):  # noqa: B020
                self._folder.append_metrics(metrics)
                save_checkpoint(self._folder.checkpoint, self._state, self._fingerprint)
                tracker.log_metrics(metrics)
                bar.set_postfix(dict([list(metrics.items())[-1]]), refresh=False)
        return jax.device_get(self._state.parameters)

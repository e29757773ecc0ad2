"""From a config to trained weights, with checkpoints on the way."""

import hashlib
import json
import sys
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np
from tqdm import tqdm

from avu.errors import InputError
from avu.evaluation.datasets import load_dataset
from avu.experiments.run_folder import RunFolder
from avu.experiments.tracking import Tracker
from avu.learners.base import Learner
from avu.models.base import Model
from avu.statistics.statistic import holds_mean
from avu.tasks.sampler import Sampler
from avu.tasks.sources import Reference, Shape, Simulator, Source
from avu.training.checkpoint import load_checkpoint, save_checkpoint
from avu.training.loop import Trainer
from avu.training.objective import Objective
from avu.training.optimiser import Optimiser
from avu.unlearners.amortized import Amortized
from avu.unlearners.weights import Provenance, Weights
from avu.values.rows import Rows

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
        model: Model,
        learner: Learner,
        folder: RunFolder,
        evaluated: Rows,
    ):
        tasks, training, rung = config["tasks"], config["training"], config["statistic"]["rung"]
        shapes = [Shape(**shape) for shape in tasks["shapes"].values() if shape]
        source: Source = Simulator(tasks["min_rows"], tasks["max_rows"], tasks["raw_share"])
        models = [model.with_classes(shape.classes) for shape in shapes]
        if tasks["reference"]:
            reference = load_dataset(tasks["reference"], model)
            _require_disjoint(reference.rows, evaluated)
            source = Reference(reference.rows, tasks["reference"]["prior_scale"])
            models = [reference.model] * len(shapes)
        draws = 1 if holds_mean(rung) else config["objective"]["draws"]
        self._trainer = Trainer(
            samplers=[
                Sampler(
                    sized,
                    learner,
                    rung,
                    source,
                    shape,
                    tasks["kinds"],
                    tasks["max_fraction"],
                    draws,
                    tasks["restandardized_share"],
                )
                for sized, shape in zip(models, shapes, strict=True)
            ],
            objective=Objective(config["objective"]["name"], rung),
            optimiser=Optimiser(training["steps"], training["learning_rate"]),
            seed=config["seed"],
            steps_per_round=training["steps_per_round"],
            requests_per_table=training["requests_per_table"],
            validation_batches=training["validation_batches"],
            threads=training["threads"],
        )
        self._provenance = Provenance(
            model=model.name,
            learner=learner.name,
            simulated=not tasks["reference"],
            max_parameters=max(shape.parameters for shape in shapes),
            min_rows=tasks["min_rows"],
            max_fraction=tasks["max_fraction"],
        )
        marginal = config["objective"]["name"] == "marginal"
        self._untrained = Amortized.untrained(
            rung, seed=config["seed"], marginal=marginal, **config["network"]
        )
        settings = json.dumps({key: config[key] for key in _DECIDE_THE_WEIGHTS}, sort_keys=True)
        self._fingerprint, self._folder = hashlib.sha256(settings.encode()).hexdigest(), folder
        self._state = self._trainer.optimiser.start(self._untrained.parameters)
        if folder.checkpoint.exists():
            self._state = load_checkpoint(folder.checkpoint, self._state, self._fingerprint)

    def finish(self, tracker: Tracker) -> Amortized:
        """Train to the last step. The weights are the last ones: nothing is picked by its score."""
        done, total = int(self._state.step), self._trainer.optimiser.steps
        self._folder.rewind_metrics(done)
        interval = 0.2 if sys.stderr.isatty() else 20
        with tqdm(total=total, initial=done, desc="training", mininterval=interval) as bar:
            for self._state, metrics in self._trainer.rounds(self._state, bar.update):  # noqa: B020
                self._folder.append_metrics(metrics)
                save_checkpoint(self._folder.checkpoint, self._state, self._fingerprint)
                tracker.log_metrics(metrics)
                bar.set_postfix(
                    validation_kl=metrics.get("validation/kl_estimate_geometric_mean"),
                    refresh=False,
                )
        trained = Amortized(
            jax.device_get(self._state.parameters), self._untrained.rung, self._untrained.marginal
        )
        Weights(trained, self._provenance).save(self._folder.weights)
        tracker.log_weights(self._folder.weights)
        return trained


def _require_disjoint(reference: Rows, evaluated: Rows) -> None:
    """A few equal rows occur by chance in coarse tables. A large share is the same table."""
    known = {row.tobytes() for row in np.column_stack([reference.x, reference.y])}
    shared = sum(row.tobytes() in known for row in np.column_stack([evaluated.x, evaluated.y]))
    if shared > 0.1 * min(len(reference.y), len(evaluated.y)):
        raise InputError(
            f"{shared} evaluation rows are also in tasks.reference; the two tables must be disjoint"
        )

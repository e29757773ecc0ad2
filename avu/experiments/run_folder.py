"""The files that a job leaves behind, and training that resumes from them."""

import hashlib
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jax
import yaml

from avu.errors import InputError
from avu.experiments.tracking import Tracker
from avu.reports.text import dumps
from avu.runtime.devices import from_leader
from avu.runtime.progress import progress_bar
from avu.training.loop import Loss, Optimiser, TaskSource, Trainer, load_checkpoint, save_checkpoint
from avu.unlearners.amortized import FILE_NAME
from avu.unlearners.invariants import Parameters

_VERSION = 1


@dataclass(frozen=True)
class RunFolder:
    path: Path

    @property
    def config(self) -> Path:
        return self.path / "config.yaml"

    @property
    def checkpoint(self) -> Path:
        return self.path / "checkpoint.npz"

    @property
    def weights(self) -> Path:
        return self.path / FILE_NAME

    @property
    def metrics(self) -> Path:
        return self.path / "metrics.jsonl"

    @property
    def report(self) -> Path:
        return self.path / "report.json"

    @property
    def page(self) -> Path:
        return self.path / "report.html"

    @property
    def failure(self) -> Path:
        return self.path / "failure.txt"

    def begin(self, config: Mapping[str, Any], overrides: list[str]) -> None:
        """Record the settings, and clear any outcome that came from other ones."""
        self.path.mkdir(parents=True, exist_ok=True)
        for outcome in (self.report, self.page, self.failure):
            outcome.unlink(missing_ok=True)
        record = {**config, "format_version": _VERSION, "overrides": overrides}
        self.config.write_text(yaml.safe_dump(record, sort_keys=False), encoding="utf-8")

    def read_config(self) -> dict[str, Any]:
        try:
            config = yaml.safe_load(self.config.read_text(encoding="utf-8"))
            newer = config["format_version"] > _VERSION
        except FileNotFoundError as error:
            raise InputError(f"{self.path} is not a run folder: it has no config.yaml") from error
        except (yaml.YAMLError, KeyError, TypeError, ValueError) as error:
            raise InputError(f"{self.config} is corrupt; restore it") from error
        if newer:
            raise InputError(f"{self.path} was written by a newer avu; upgrade avu")
        return config

    def append_metrics(self, metrics: Mapping[str, float]) -> None:
        with self.metrics.open("a", encoding="utf-8") as file:
            file.write(dumps(metrics, indent=None) + "\n")

    def rewind_metrics(self, step: int) -> None:
        """Drop the lines that a killed run wrote after its last checkpoint."""
        lines = (
            self.metrics.read_text(encoding="utf-8").splitlines(True)
            if self.metrics.exists()
            else []
        )
        kept = [line for line in lines if line.endswith("}\n") and json.loads(line)["step"] <= step]
        self.metrics.write_text("".join(kept), encoding="utf-8")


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

"""The files that a job leaves behind, and training that resumes from them."""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np
import yaml

from avu.core.archive import read_archive, write_archive
from avu.core.devices import from_leader
from avu.core.errors import ConvergenceError, InputError, warn
from avu.core.progress import progress_bar
from avu.migrations import checkpoint, report, run_folder
from avu.reports.text import dumps
from avu.research.config import Config
from avu.research.experiments.own_code import code_digest
from avu.research.experiments.settings import checked, first_difference
from avu.research.experiments.tracking import Tracker
from avu.research.training.loop import (
    Gradient,
    TaskSource,
    Trainer,
    TrainState,
    first_state,
    schedule,
)
from avu.unlearners.amortized import FILE_NAME
from avu.unlearners.flow.network import FILE_NAME as FLOW_FILE
from avu.unlearners.invariants import Parameters, as_arrays, from_arrays


class RunFolder:
    """The paths of one job's files, and the ways to read and write them.

    Attributes:
        path: The folder.
        config: The settings and the command line.
        checkpoint: The state of training after its latest round.
        weights, flow: The trained network's first stage and its second.
        metrics: The training curves, with a line of JSON for each round.
        report, page: The evaluation, as data and as a web page.
        margins: Each example's margin under each neural network.
        failure: The message of a job that failed.
    """

    def __init__(self, path: Path):
        self.path = path
        self.config = path / "config.yaml"
        self.checkpoint = path / "checkpoint.npz"
        self.weights = path / FILE_NAME
        self.flow = path / FLOW_FILE
        self.metrics = path / "metrics.jsonl"
        self.report = path / "report.json"
        self.page = path / "report.html"
        self.margins = path / "margins.npz"
        self.failure = path / "failure.txt"

    def begin(self, config: Mapping[str, Any], overrides: list[str]) -> None:
        """Records the settings and the command line, and clears any earlier outcome."""
        self.path.mkdir(parents=True, exist_ok=True)
        for outcome in (self.report, self.page, self.margins, self.failure):
            outcome.unlink(missing_ok=True)
        text = yaml.safe_dump(_record(config, overrides), sort_keys=False)
        self.config.write_text(text, encoding="utf-8")

    def read_config(self) -> dict[str, Any]:
        """Returns the saved config in today's format, with the command line's `overrides`."""
        try:
            config = run_folder.upgraded(yaml.safe_load(self.config.read_text(encoding="utf-8")))
        except FileNotFoundError as error:
            raise InputError(f"{self.path} is not a run folder: it has no config.yaml") from error
        except (yaml.YAMLError, AttributeError, KeyError, TypeError, ValueError) as error:
            raise InputError(f"{self.config} is corrupt; restore it") from error
        if config["format_version"] > run_folder.VERSION:
            raise InputError(f"{self.path} was written by a newer avu; upgrade avu")
        return config

    def read_settings(self, quietly: bool = False) -> dict[str, Any]:
        """Returns the saved settings, to run them again. It warns if their method was replaced."""
        if (notice := (record := self.read_config()).get("notice")) and not quietly:
            warn(notice)
        return _settings(record)

    def read_report(self) -> Any:
        """Returns the contents of `report.json`, or None if the job left no readable one."""
        try:
            found = report.upgraded(json.loads(self.report.read_text(encoding="utf-8")))
        except (FileNotFoundError, KeyError, TypeError, ValueError):
            return None
        if found["format_version"] > report.VERSION:
            raise InputError(f"{self.report} was written by a newer avu; upgrade avu")
        return found

    def save_checkpoint(self, state: TrainState, config: Config, code: str | None = None) -> None:
        """Writes the state of training, with what is needed to recognise its run.

        Args:
            state: The parameters, the optimiser's state and the counts of steps.
            config: The run's settings.
            code: The `code_digest` from when the run began, since files can change meanwhile.

        Raises:
            ConvergenceError: If any number is not finite. The last checkpoint then stays.
        """
        arrays = as_arrays(jax.device_get(state._asdict()))
        if not all(np.isfinite(array).all() for array in arrays.values()):
            raise ConvergenceError(
                "training reached non-finite weights; lower training.learning_rate"
            )
        header = {"config": _record(config.model_dump(), []), "code": code or code_digest(config)}
        write_archive(self.checkpoint, "checkpoint", checkpoint.VERSION, header, arrays)

    def load_checkpoint(self, like: TrainState, config: Config) -> TrainState:
        """Reads the state of training, so that it goes on as an unbroken run would.

        Args:
            like: An untrained state, which gives the structure and the shapes.
            config: The settings of the run that resumes.

        Raises:
            InputError: If the checkpoint is corrupt, or comes from other settings or other code.
        """
        stored = read_archive(self.checkpoint, "checkpoint", checkpoint.VERSION)
        names = [name for part in like._asdict().items() for name in as_arrays(dict([part]))]
        code = code_digest(config)
        header, arrays = checkpoint.upgraded(*stored, names, self.read_config, code)
        then = checked(_settings(run_folder.upgraded(header["config"])))
        if (key := first_difference(then, config)) or header["code"] != code:
            raise InputError(
                f"{self.checkpoint} comes from other settings or code "
                f"({key or 'your own code'} differs); choose another run_dir"
            )
        try:
            return TrainState(**from_arrays(arrays, like._asdict()))
        except (InputError, KeyError) as error:
            raise InputError(
                f"the checkpoint file {self.checkpoint} is corrupt, or its network's code has "
                "changed; delete it to train afresh"
            ) from error

    def append_metrics(self, metrics: Mapping[str, float]) -> None:
        """Adds one round's line to the training curves."""
        with self.metrics.open("a", encoding="utf-8") as file:
            file.write(dumps(metrics, indent=None) + "\n")

    def rewind_metrics(self, step: int) -> None:
        """Drops the lines after `step`, which a killed run wrote after its last checkpoint."""
        text = self.metrics.read_text(encoding="utf-8") if self.metrics.exists() else ""
        lines = text.splitlines(keepends=True)
        kept = [line for line in lines if line.endswith("}\n") and json.loads(line)["step"] <= step]
        self.metrics.write_text("".join(kept), encoding="utf-8")


def _record(settings: Mapping[str, Any], overrides: list[str]) -> dict[str, Any]:
    return {**settings, "format_version": run_folder.VERSION, "overrides": overrides}


def _settings(record: Mapping[str, Any]) -> dict[str, Any]:
    return {k: v for k, v in record.items() if k not in ("format_version", "overrides", "notice")}


class TrainingRun:
    """Training that keeps its checkpoints in a run folder, and resumes from them.

    Building one reads any checkpoint, so that a bad one is refused before a file is touched.

    Args:
        config: The run's settings.
        samplers: A source of tasks for each shape.
        objective: The loss.
        untrained: The initial parameters.
        folder: Where the checkpoint and the curves are.
    """

    def __init__(
        self,
        config: Config,
        samplers: Sequence[TaskSource],
        objective: Gradient,
        untrained: Parameters,
        folder: RunFolder,
    ):
        training, self._config, self._folder = config.training, config, folder
        rate = schedule(training.steps, training.learning_rate)
        optimiser = config.optimizer.build(learning_rate=rate, steps=training.steps)
        if not (hasattr(optimiser, "init") and hasattr(optimiser, "update")):
            raise InputError(f"{config.optimizer.target} must give an Optax transformation")
        if not jax.tree.leaves(untrained):
            raise InputError("the network has no nnx.Param, so there is nothing to train")
        self._trainer = Trainer(samplers, objective, optimiser, config.seed, training)
        self._code = code_digest(config)
        self._first, self._state = untrained, first_state(optimiser, untrained)
        if folder.checkpoint.exists():
            self._state = folder.load_checkpoint(self._state, config)

    def finish(self, tracker: Tracker) -> Parameters:
        """Trains to the last step, and logs each round to `tracker`.

        Returns:
            The last parameters. With `training.keep_better`, the first ones are returned instead
            unless the last are clearly better on held-out tasks.
        """
        self._state = from_leader(self._state)
        done, total = int(self._state.step), self._config.training.steps
        self._folder.rewind_metrics(done)
        with progress_bar("training", total=total, initial=done, leave=True, delay=0) as bar:
            for self._state, metrics in self._trainer.rounds(self._state, bar.update):  # noqa: B020
                self._folder.append_metrics(metrics)
                self._folder.save_checkpoint(self._state, self._config, self._code)
                tracker.log_metrics(metrics)
                bar.set_postfix(dict([list(metrics.items())[-1]]), refresh=False)
        last = self._state.parameters
        if self._config.training.keep_better and not self._trainer.improves(self._first, last):
            print("Training gained nothing clear on held-out tasks, so the first weights are kept.")
            last = self._first
        return jax.device_get(last)

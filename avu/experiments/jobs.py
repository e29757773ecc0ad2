"""The two jobs: train and then evaluate, or evaluate a saved run."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import jax

from avu.evaluation.datasets import load_dataset
from avu.evaluation.report import build_report
from avu.evaluation.study import Study, prepare_study
from avu.experiments.run_folder import RunFolder
from avu.experiments.settings import check_settings
from avu.experiments.tracking import Tracker, track
from avu.experiments.training_run import TrainingRun
from avu.reports.page import render_page
from avu.reports.strict_json import dumps
from avu.reports.terminal import methods_table
from avu.unlearners.amortized import Amortized
from avu.unlearners.base import Unlearner
from avu.unlearners.weights import load_weights
from avu.values.precision import double_precision

Config = Mapping[str, Any]
Build = Callable[[Any], Any]


@double_precision()
def train_job(config: Config, output: Path, overrides: list[str], build: Build) -> None:
    folder = RunFolder(output)
    with _recording_failure(folder, config, overrides):
        check_settings(config)
        model, learner = build(config["model"]), build(config["learner"])
        dataset, baselines = load_dataset(config["data"], model), _baselines(config, build)
        study = prepare_study(dataset, learner, config)
        run = TrainingRun(config, model, learner, folder, dataset.rows)
        folder.begin(config, overrides)
        with track(config, folder.path, "train") as tracker:
            _evaluate(config, study, baselines, run.finish(tracker), folder, tracker)


@double_precision()
def evaluate_job(config: Config, output: Path, overrides: list[str], build: Build) -> None:
    folder = RunFolder(output)
    with _recording_failure(folder, config, overrides):
        check_settings(config)
        network, _ = load_weights(Path(config["run"]))
        dataset = load_dataset(config["data"], build(config["model"]))
        study = prepare_study(dataset, build(config["learner"]), config)
        folder.begin(config, overrides)
        with track(config, folder.path, "evaluate") as tracker:
            _evaluate(config, study, _baselines(config, build), network, folder, tracker)


def _baselines(config: Config, build: Build) -> dict[str, Unlearner]:
    return {name: build(node) for name, node in config["method"].items() if node}


def _evaluate(
    config: Config,
    study: Study,
    baselines: dict[str, Unlearner],
    network: Amortized,
    folder: RunFolder,
    tracker: Tracker,
) -> None:
    report = build_report(study, {**baselines, network.name: jax.device_put(network)}, config)
    folder.page.write_text(render_page(report), encoding="utf-8")
    folder.report.write_text(dumps(report), encoding="utf-8")
    tracker.log_report(report)
    print(methods_table(report))
    print(f"\nReport: {folder.page}\nData:   {folder.report}")


@contextmanager
def _recording_failure(folder: RunFolder, config: Config, overrides: list[str]) -> Iterator[None]:
    """Leave enough behind for a gathered sweep to show this job as failed."""
    try:
        yield
    except Exception as error:
        if not folder.config.exists():
            folder.begin(config, overrides)
        if not folder.report.exists():
            folder.failure.write_text(f"{error}\n", encoding="utf-8")
        raise

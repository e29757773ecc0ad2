"""The two jobs, training and evaluating, and the recipe that each kind of experiment gives them."""

import abc
import pkgutil
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from avu.errors import InputError
from avu.experiments.config import check_settings
from avu.experiments.run_folder import RunFolder
from avu.experiments.tracking import Tracker, track
from avu.reports.page import render_page
from avu.reports.text import dumps, report_text
from avu.runtime.compilation import double_precision
from avu.unlearners.unlearner import Unlearner

Config = Mapping[str, Any]
Build = Callable[[Any], Any]
Report = dict[str, Any]


@dataclass
class Recipe(abc.ABC):
    """Building one, and `prepare`, check the input before anything is written."""

    config: Config
    build: Build

    def baselines(self) -> dict[str, Unlearner]:
        nodes = self.config.get("method", {})
        return {name: self.build(node) for name, node in nodes.items() if node}

    def prepare(self, folder: RunFolder) -> None:  # noqa: B027
        """Get ready to train in this folder."""

    def train(self, folder: RunFolder, tracker: Tracker) -> None:  # noqa: B027
        """Train, and save the weights."""

    def restore(self, run: Path) -> None:  # noqa: B027
        """Read the weights of a saved run."""

    @abc.abstractmethod
    def report(self) -> Report: ...


REPORT_VERSION = 1
# A preset chooses one with `recipe.name`.
_RECIPES = {
    "amortized": "amortized:AmortizedRecipe",
    "exact_draws": "exact_draws:ExactDrawsRecipe",
    "lambda_grid": "published:LambdaGridRecipe",
    "renyi": "published:RenyiRecipe",
    "scrubbing": "scrubbing:ScrubbingRecipe",
    "head": "head:HeadRecipe",
}


@double_precision()
def train_job(
    config: Config, output: Path, overrides: list[str], build: Build, evaluate: bool = True
) -> None:
    folder = RunFolder(output)
    with _recording_failure(folder, config, overrides):
        recipe = _recipe(config, build)
        recipe.prepare(folder)
        folder.begin(config, overrides)
        with track(config, folder.path, "train") as tracker:
            recipe.train(folder, tracker)
            if evaluate:
                _publish(recipe.report(), folder, tracker)


@double_precision()
def evaluate_job(config: Config, output: Path, overrides: list[str], build: Build) -> None:
    folder = RunFolder(output)
    with _recording_failure(folder, config, overrides):
        recipe = _recipe(config, build)
        recipe.restore(Path(config["run"]))
        folder.begin(config, overrides)
        with track(config, folder.path, "evaluate") as tracker:
            _publish(recipe.report(), folder, tracker)


def _recipe(config: Config, build: Build) -> Recipe:
    check_settings(config)
    if (name := config.get("recipe", {"name": "amortized"})["name"]) not in _RECIPES:
        raise InputError(f"unknown recipe {name!r}; choose from {', '.join(_RECIPES)}")
    return pkgutil.resolve_name(f"avu.experiments.{_RECIPES[name]}")(config, build)


def _publish(report: Report, folder: RunFolder, tracker: Tracker) -> None:
    report = {"format_version": REPORT_VERSION, **report}
    folder.page.write_text(render_page(report), encoding="utf-8")
    folder.report.write_text(dumps(report), encoding="utf-8")
    tracker.log_report(report)
    print(report_text(report))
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

"""The two jobs: train and then evaluate, or evaluate a saved run."""

import pkgutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from avu.errors import InputError
from avu.experiments.recipe import Build, Config, Recipe, Report
from avu.experiments.run_folder import RunFolder
from avu.experiments.settings import check_settings
from avu.experiments.tracking import Tracker, track
from avu.reports.page import render_page
from avu.reports.strict_json import dumps
from avu.reports.terminal import report_text
from avu.values.precision import double_precision

REPORT_VERSION = 1
# A preset chooses one with `recipe.name`.
_RECIPES = {
    "amortized": "amortized:AmortizedRecipe",
    "exact_draws": "exact_draws:ExactDrawsRecipe",
    "lambda_grid": "lambda_grid:LambdaGridRecipe",
    "renyi": "renyi:RenyiRecipe",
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

"""Chooses each method's settings from its grid, on rows that the evaluation never uses."""

import dataclasses
import itertools
from collections.abc import Collection, Mapping, Sequence
from functools import partial
from typing import Any, TypeAlias

import numpy as np

from avu.core.errors import InputError
from avu.research.neural import metrics
from avu.research.neural.comparison import Comparison
from avu.unlearners.scrubs.scrub import Scrub

# The values to try for each field of a method.
Grid: TypeAlias = Mapping[str, Sequence[float]]
_NOT_TUNED = "seed", "budget", "learner", "parameters"
# Chosen by hand: how far above retraining's a setting's test error may be.
_WRECKED = 0.04


def grids_of(
    tuning: Mapping[str, Grid | None],
    built_in: Mapping[str, Scrub],
    own: Mapping[str, Scrub],
    fixed: Mapping[str, Collection[str]] = {},
) -> dict[str, Grid]:
    """Checks the grids of a run.

    Args:
        tuning: `recipe.tuning`, which calls the field `lambda_` "lambda".
        built_in, own: The methods that it may name.
        fixed: The fields that the config sets for each method. They leave its own grid.

    Returns:
        The grid of each method that takes part. A built-in one that has settings needs a grid.

    Raises:
        InputError: If a method would get more settings than a baseline, which is an advantage.
    """
    methods, grids = {**built_in, **own}, dict[str, Grid]()
    if unknown := [name for name, axes in tuning.items() if axes and name not in methods]:
        raise InputError(f"recipe.tuning names an unknown method, {unknown[0]!r}")
    for name, method in methods.items():
        fields = [
            field.name for field in dataclasses.fields(method) if field.name not in _NOT_TUNED
        ]
        keys, axes = {field.rstrip("_"): field for field in fields}, tuning.get(name) or method.grid
        if both := [key for key in tuning.get(name) or () if key in fixed.get(name, ())]:
            raise InputError(f"method.{name}.{both[0]} is set, so recipe.tuning cannot tune it")
        axes = {key: values for key, values in axes.items() if key not in fixed.get(name, ())}
        named = {key.rstrip("_") for key in axes}
        if name in built_in and keys and not axes:
            continue
        if not (named <= set(keys) if name in own else named == set(keys)) or not all(
            axes.values()
        ):
            which = "some of" if name in own else "exactly"
            raise InputError(f"recipe.tuning.{name} needs values of {which} {', '.join(keys)}")
        grids[name] = {keys[key.rstrip("_")]: values for key, values in axes.items()}
    if "amortized_scrub" not in grids:
        raise InputError("recipe.tuning.amortized_scrub needs values of lambda")
    sizes = {name: len(settings_of(grid)) for name, grid in grids.items() if grid}
    usual = sizes["amortized_scrub"]
    # A baseline may have more, as a newly added one does beside an older command's small grids.
    advantaged = any(sizes.get(name, 0) > usual for name in (*own, "amortized_repair"))
    if advantaged or any(size < usual for name, size in sizes.items() if name in built_in):
        raise InputError(
            f"each method must be tuned on the same number of settings, but they have {sizes}; "
            "a baseline whose tuning is null is left out, and a method of your own may have fewer"
        )
    return grids


def settings_of(grid: Grid) -> list[dict[str, float]]:
    """Lists every combination of a grid's values."""
    return [dict(zip(grid, values, strict=True)) for values in itertools.product(*grid.values())]


def with_setting(method: Scrub, setting: Mapping[str, float]) -> Scrub:
    """A static field that counts something stays an int, although a config's numbers are floats."""
    static = {f.name for f in dataclasses.fields(method) if not f.metadata.get("pytree_node", True)}
    counts = {key for key in static if type(getattr(method, key)) is int}
    return method.replace(**{k: int(v) if k in counts else float(v) for k, v in setting.items()})


def best_settings(
    comparison: Comparison, methods: Mapping[str, Scrub], grids: Mapping[str, Grid]
) -> dict[str, dict[str, float]]:
    """Gives each method's setting with the least `normal_klom`, in its worst group of examples.

    A wrecked network can be nearer to retraining's margins than one that keeps an erased row. So a
    setting whose test error is well above retraining's wins only if all of them are like that.
    """
    settings = {name: settings_of(grids[name]) for name in methods}
    tried = {
        (name, number): with_setting(methods[name], setting)
        for name, own in settings.items()
        for number, setting in enumerate(own if own[1:] else [])
    }
    outcomes: dict[Any, Any] = comparison.outcomes({**tried, None: None})
    allowed = comparison.scores(outcomes.pop(None))["error_test"] + _WRECKED

    def score(name: str, number: int) -> tuple[bool, float]:
        margins = comparison.margins(outcome := outcomes[name, number])
        with np.errstate(all="ignore"):
            worst = max(margins.percentiles(metrics.normal_klom(*margins[:2])).values())
        return outcome.seen.wrong[:, margins.test].mean() > allowed, worst

    return {
        name: own[min(range(len(own)), key=partial(score, name)) if own[1:] else 0]
        for name, own in settings.items()
    }


def edges(grid: Grid, setting: Mapping[str, float]) -> list[str]:
    """Says which of a setting's values are the least or the greatest that were tried."""
    return [
        f"{key.rstrip('_')} is the {'least' if setting[key] == min(values) else 'greatest'} tried"
        for key, values in grid.items()
        if len(set(values)) > 1 and setting[key] in (min(values), max(values))
    ]

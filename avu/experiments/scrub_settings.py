"""From the settings of a scrubbing experiment to its rows, its learner and its candidates."""

import functools
import itertools
from typing import Any, NamedTuple

from avu.errors import InputError
from avu.evaluation.scrubbing import Setting
from avu.experiments.recipe import Config
from avu.experiments.settings import require_counts, require_ranges
from avu.neural.classifier import Classifier, Mlp
from avu.neural.curvature import STATISTICS
from avu.neural.sgd import Sgd
from avu.neural.trials import KINDS, Bench
from avu.tables.arrays import read_labelled, with_test_rows
from avu.tasks.sampler import Split
from avu.values.rows import Rows
from avu.values.user_code import load_code

_MIN_ROWS = 50


class Data(NamedTuple):
    """No row is in two of these. `pool` is for training and tuning the scrubs."""

    name: str
    rows: Rows
    test: Rows
    pool: Rows
    n_classes: int


def split_data(config: Config) -> Data:
    recipe, data = (
        config["recipe"],
        read_labelled(str(config["data"]["path"] or config["data"]["name"])),
    )
    require_ranges(config, {"recipe.pool_fraction": (0, 1)})
    rng = Split.EVALUATION.rng(config["requests"]["seed"], 0)
    rows, test = with_test_rows(data, config["data"]["test_fraction"], rng)
    count = int(recipe["pool_fraction"] * len(rows.y))
    if min(count, len(rows.y) - count) < _MIN_ROWS:
        raise InputError(
            f"{data.name} is too small: the pool and the evaluation each need {_MIN_ROWS} rows"
        )
    return Data(
        data.name, rows.take(slice(count, None)), test, rows.take(slice(count)), data.n_classes
    )


def build_bench(config: Config, data: Data) -> Bench:
    recipe = config["recipe"]
    require_counts(
        config, {f"recipe.{key}": 1 for key in ("members", "batch", "sgd.epochs", "sgd.batch")}
    )
    require_ranges(config, {f"recipe.sgd.{key}": (0, 100) for key in ("learning_rate", "decay")})
    if recipe["statistic"] not in STATISTICS:
        raise InputError(f"recipe.statistic must be one of {', '.join(STATISTICS)}")
    if not recipe["kinds"] or not set(recipe["kinds"]) <= set(KINDS):
        raise InputError(f"recipe.kinds must be some of {', '.join(KINDS)}")
    factory: Any = functools.partial(Mlp, hidden=tuple(recipe["hidden"]))
    if recipe["module"]:
        factory = load_code(recipe["module"])
    model = Classifier(factory, data.rows.x.shape[1], data.n_classes)
    model.dense  # noqa: B018 - runs the module on shapes, so that a bad one is refused now
    return Bench(Sgd(model, **recipe["sgd"]), recipe["statistic"], config["requests"]["fraction"])


def tuning_grids(config: Config) -> dict[str, list[Setting]]:
    """Every combination of each method's values. All methods must have equally many."""
    grids = {}
    for name, axes in config["recipe"]["tuning"].items():
        lists = {
            key: values if isinstance(values, list) else [values]
            for key, values in (axes or {}).items()
        }
        if not all(
            isinstance(value, int | float) and value > 0
            for part in lists.values()
            for value in part
        ):
            raise InputError(f"the values under recipe.tuning.{name} must be positive numbers")
        if lists:
            grids[name] = [
                dict(zip(lists, values, strict=True))
                for values in itertools.product(*lists.values())
            ]
    sizes = {name: len(grid) for name, grid in grids.items()}
    if len(set(sizes.values())) != 1 or 0 in sizes.values():
        raise InputError(
            f"each method must be tuned on the same number of settings, but they have {sizes}"
        )
    return grids

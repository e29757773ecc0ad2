"""Checking a config before any work starts."""

import math
from collections.abc import Mapping
from typing import Any

from avu.errors import InputError
from avu.training.tasks import check_kinds
from avu.unlearners.state import rung_height

# The lowest value of each whole-number setting.
_COUNTS = {
    "seed": 0,
    "network.width": 1,
    "network.depth": 2,
    "objective.draws": 1,
    "training.steps": 0,
    "training.steps_per_round": 1,
    "training.requests_per_table": 1,
    "training.validation_batches": 1,
    "training.threads": 1,
    "tasks.min_rows": 10,
    "tasks.max_rows": 10,
    "requests.count": 1,
    "requests.links": 1,
    "requests.seed": 0,
    "evaluation.draws": 2,
    "evaluation.audit_trials": 0,
    "evaluation.shadow_fits": 8,
    "evaluation.nuts_draws": 0,
}
# The open interval of each real setting.
_RANGES = {
    "training.learning_rate": (0, math.inf),
    "tasks.max_fraction": (0, 1),
    "data.prior_scale": (0, math.inf),
    "data.test_fraction": (-1e-300, 1),
    "evaluation.confidence": (0, 1),
}


def check_settings(config: Mapping[str, Any]) -> None:
    require_counts(config, _COUNTS)
    require_ranges(config, _RANGES)
    for fraction in [config["requests"]["fraction"], *config["evaluation"]["size_fractions"]]:
        if not isinstance(fraction, int | float) or not 0 < fraction < 1:
            raise InputError(
                "a request must erase some of the rows and not all of them, "
                f"but its fraction is {fraction!r}"
            )
    if not (any(config["tasks"]["shapes"].values()) or config["tasks"].get("prior_predictive")):
        raise InputError("tasks.shapes is empty, so there is nothing to train on")
    rung_height(config["statistic"]["rung"])
    check_kinds(config["requests"]["kinds"])
    check_kinds(config["tasks"]["kinds"])


def require_counts(config: Mapping[str, Any], least: Mapping[str, int]) -> None:
    for key, lowest in least.items():
        if type(value := _select(config, key)) is not int or value < lowest:
            raise InputError(f"{key} must be a whole number of at least {lowest}, not {value!r}")


def require_ranges(config: Mapping[str, Any], ranges: Mapping[str, tuple[float, float]]) -> None:
    for key, (low, high) in ranges.items():
        if not isinstance(value := _select(config, key), int | float) or not low < value < high:
            raise InputError(
                f"{key} must be between {low:.0f} and {high}, not {value!r}".replace("-0", "0", 1)
            )


def _select(config: Any, key: str) -> Any:
    for part in key.split("."):
        config = config[part]
    return config

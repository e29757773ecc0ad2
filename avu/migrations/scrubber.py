"""Opens the weights and the settings of scrubs from earlier releases."""

import math
from collections.abc import Mapping
from typing import Any

from avu.core.errors import warn

# Format 1 held one network that was applied to every weight, and its recipe had no `descent`.
# Format 2 held descents that were paid for in gradients, and took nearly a retrain's time. Both
# methods are gone. Format 3 holds a descent for the scrub, and one for the repair.
VERSION = 3
_DESCENT = {"steps": 64, "scrub_cost": 0.2, "repair_cost": 0.1, "caution": 2}


def upgraded(
    header: Mapping[str, Any], arrays: dict[str, Any], untrained: dict[str, Any]
) -> dict[str, Any]:
    """Returns a scrubber file's arrays in today's format.

    Args:
        header, arrays: As they were stored.
        untrained: The arrays of today's methods before training. They serve in place of an older
            format, with one warning.
    """
    if header["version"] == VERSION:
        return arrays
    message = "this run's scrub has been replaced, so today's serves untrained; train it again"
    warn(message)
    return untrained


def upgraded_recipe(recipe: dict[str, Any]) -> dict[str, Any]:
    """Returns the `recipe` of an old run's config in today's format.

    Three baselines' grids used to be thinned to the size of the others. A thinned grid has no form
    in today's settings, so such a baseline is left out.
    """

    def size(axes: dict[str, Any] | None) -> int:
        return math.prod(len(v) if isinstance(v, list) else 1 for v in (axes or {}).values())

    tuning = dict(recipe.get("tuning") or {})
    for name in tuning.keys() & {"ssd", "neggrad_plus", "scrub_kd"}:
        if size(tuning[name]) != size(tuning.get("amortized_scrub")):
            tuning[name] = None
    changed = {"tuning": tuning, "descent": recipe.get("descent") or _DESCENT}
    return {"channels": [], "dropout": 0.1, **recipe, **changed}


def with_clock(record: dict[str, Any]) -> dict[str, Any]:
    """Returns an old run's config with what a run that is paid for by the clock has.

    Its requests' seed had chosen its pool. It listed the Gaussian baselines, and ignored them.
    """
    seed, recipe = record.get("requests", {}).get("seed", 0), record["recipe"]
    recipe = recipe | {"rows": None, "split_seed": seed, "steps": {}}
    return record | {"recipe": recipe | {"members": max(recipe.get("members", 2), 2)}, "method": {}}

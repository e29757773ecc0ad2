"""The trained weights that come with the package. They have seen simulated tables only."""

import functools
import json
from pathlib import Path

import jax

from avu.certificates.drift import Calibration
from avu.unlearners.draw_map import DrawMap
from avu.unlearners.weights import Weights, load_weights

FOLDER = Path(__file__).parent
CALIBRATION = FOLDER / "calibration.json"


@functools.cache
def shipped_weights(model: str, rung: str) -> Weights | None:
    if not (path := FOLDER / f"{model}-{rung}.npz").exists():
        return None
    weights = load_weights(path)
    return weights._replace(unlearner=jax.device_put(weights.unlearner))


@functools.cache
def shipped_draw_map(model: str) -> DrawMap:
    """The closed form, for a model that has no trained map."""
    path = FOLDER / f"{model}-draws.npz"
    return jax.device_put(DrawMap.load(path)) if path.exists() else DrawMap()


@functools.cache
def shipped_calibration(model: str, rung: str) -> Calibration:
    """For a model without weights, only the rule for chains is read."""
    known = json.loads(CALIBRATION.read_text(encoding="utf-8"))
    return Calibration(**known.get(f"{model}-{rung}", known[f"logistic-{rung}"]))

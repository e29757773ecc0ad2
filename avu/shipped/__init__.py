"""The trained weights that come with the package. They have seen simulated tables only."""

import functools
import json
from pathlib import Path

import jax

from avu.certificates.drift import Calibration
from avu.unlearners.weights import Weights, load_weights

FOLDER = Path(__file__).parent
CALIBRATION = FOLDER / "calibration.json"


@functools.cache
def shipped_weights(model: str, rung: str) -> Weights:
    weights = load_weights(FOLDER / f"{model}-{rung}.npz")
    return weights._replace(unlearner=jax.device_put(weights.unlearner))


@functools.cache
def shipped_calibration(model: str, rung: str) -> Calibration:
    return Calibration(**json.loads(CALIBRATION.read_text(encoding="utf-8"))[f"{model}-{rung}"])

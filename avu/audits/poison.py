"""Plant a backdoor, erase it, and measure how much of its effect is left."""

from typing import Any

import numpy as np

from avu.audits.trials import Laboratory, mislabelled
from avu.errors import ConvergenceError
from avu.models.densities import row_losses
from avu.values.precision import Array
from avu.values.rows import Rows

TOLERATED_RESIDUAL = 0.1
_TRIALS, _MIN_ROWS = 12, 40


def poison_audit(laboratory: Laboratory, rng: np.random.Generator) -> dict[str, Any]:
    """The residual is 0 if the backdoor works as little as after retraining, and 1 if as well
    as before erasure. It is negative if the method pushed the other way.
    """
    if laboratory.n_rows < _MIN_ROWS:
        return {"has_power": False, "reason": f"it needs {_MIN_ROWS} rows", "methods": {}}
    try:
        trials = [_trial(laboratory, rng) for _ in range(_TRIALS)]
    except ConvergenceError as failure:
        return {"has_power": False, "reason": str(failure), "methods": {}}
    effects = {
        name: np.array([trial["retrain"] - trial[name] for trial in trials]) for name in trials[0]
    }
    planted = effects["none"]
    has_power = bool(planted.mean() > 3 * planted.std(ddof=1) / np.sqrt(_TRIALS))
    methods = {}
    for name, effect in effects.items():
        residual = effect.mean() / planted.mean() if has_power else np.nan
        error = effect.std(ddof=1) / np.sqrt(_TRIALS) / planted.mean() if has_power else np.nan
        verdict = (
            "caught"
            if abs(residual) > TOLERATED_RESIDUAL
            else "passed"
            if has_power
            else "no power"
        )
        failed = int(np.isnan(effect).sum())
        methods[name] = {
            "verdict": "failed" if failed else verdict,
            "failed": failed,
            "residual": residual,
            "standard_error": error,
        }
    reason = None if has_power else "the poison has no clear effect even on `none`"
    return {"has_power": has_power, "reason": reason, "methods": methods}


def _trial(laboratory: Laboratory, rng: np.random.Generator) -> dict[str, float]:
    """Each method's loss on fresh triggered rows that carry the attacker's label."""
    model, rows = laboratory.full.model, laboratory.full.rows
    present = rows.take(slice(laboratory.n_rows))
    victims = np.arange(laboratory.n_rows)
    if model.target in ("binary", "classes"):
        victims = victims[present.y == np.bincount(present.y.astype(int)).argmax()]
    count = int(np.clip(0.015 * laboratory.n_rows, 3, 32))
    planted, fresh = np.split(rng.permutation(victims)[: count + 64], [count])
    trigger = rng.normal(size=rows.x.shape[1])
    trigger *= 2 * present.x.std(0) / np.linalg.norm(trigger)

    def poisoned(index: Array) -> Rows:
        x = rows.x.copy()
        x[index] += trigger
        return mislabelled(model, rows._replace(x=x), index)

    released = laboratory.releases(poisoned(planted), planted, rng)
    losses = row_losses(model, poisoned(fresh).take(fresh), np.stack(list(released.values())))
    return dict(zip(released, np.asarray(losses).mean(1), strict=True))

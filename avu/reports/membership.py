"""A per-example likelihood-ratio membership attack with shadow fits (Carlini et al. 2022).

Some rows are mislabelled ("canaries") and some are left as they are ("probes"). In each trial
a random half of each group joins the table, and the canaries that joined are then erased. From
one released draw, the attack guesses which rows had joined. After retraining it can only guess
at the canaries. An AUC below one half is as much a leak as one above it.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np
from scipy.stats import rankdata

from avu.core.arrays import Array
from avu.core.rows import Rows
from avu.errors import ConvergenceError
from avu.models.model import row_losses
from avu.reports.audits import Laboratory, mislabelled

if TYPE_CHECKING:
    from avu.scrubbing.contest import NetworkLaboratory

# Several methods are judged at once, so each interval is wide.
LEVEL = 0.99
LOW_FALSE_POSITIVE_RATE = 0.01
_RESAMPLES, _MIN_ROWS, _MIN_TRIALS = 600, 40, 8


def membership_audit(
    laboratory: Laboratory | NetworkLaboratory, trials: int, shadows: int, rng: np.random.Generator
) -> dict[str, Any]:
    if laboratory.n_rows < _MIN_ROWS or trials < _MIN_TRIALS:
        return {
            "has_power": False,
            "reason": f"it needs {_MIN_ROWS} rows and {_MIN_TRIALS} trials",
            "methods": {},
        }
    try:
        members, scores = _play(laboratory, trials, shadows, rng)
    except ConvergenceError as error:
        return {"has_power": False, "reason": str(error), "methods": {}}
    # Rows within a trial share one draw, so the bootstrap resamples whole trials.
    resamples = rng.integers(trials, size=(_RESAMPLES, trials))
    half = members.shape[1] // 2
    methods: dict[str, Any] = {}
    for name, score in scores.items():
        if failed := int(np.isnan(score).any(1).sum()):
            methods[name] = {"verdict": "failed", "failed": failed}
            continue
        erased = _scored(members[:, :half], score[:, :half], resamples)
        retained = _scored(members[:, half:], score[:, half:], resamples)
        gap = _aucs(members[:, half:], score[:, half:], resamples) - _aucs(
            members[:, half:], scores["retrain"][:, half:], resamples
        )
        retained["auc_gap_to_retrain_interval"] = _interval(gap)
        caught = not erased["auc_interval"][0] <= 0.5 <= erased["auc_interval"][1]
        methods[name] = {
            "verdict": "caught" if caught else "passed",
            "failed": 0,
            "erased": erased,
            "retained": retained,
        }
    has_power = methods["none"]["verdict"] == "caught" and methods["retrain"]["verdict"] == "passed"
    for result in methods.values():
        if not has_power and result["verdict"] != "failed":
            result["verdict"] = "no power"
    reason = None if has_power else "it cannot tell `none` from `retrain`"
    return {
        "has_power": has_power,
        "reason": reason,
        "level": LEVEL,
        "trials": trials,
        "canaries": half,
        "methods": methods,
    }


def _play(
    laboratory: Laboratory | NetworkLaboratory, trials: int, shadows: int, rng: np.random.Generator
) -> tuple[Array, dict[str, Array]]:
    """Who joined, and each method's log likelihood ratios, shaped (trial, canaries then probes)."""
    model = laboratory.model
    size = 2 * int(np.clip(0.015 * laboratory.n_rows, 4, 32))
    targets = rng.choice(laboratory.n_rows, 2 * size, replace=False)
    rows = mislabelled(model, laboratory.rows, targets[:size])
    watched: Rows = rows.take(targets)

    def confidence(draws: Array) -> Array:
        losses = np.asarray(row_losses(model, watched, np.stack(draws)), np.float64)
        if model.target in ("binary", "classes"):
            return -losses - np.log(
                -np.expm1(-losses.clip(1e-15))
            )  # the logit, which is nearly normal
        return -losses

    # Every target joins exactly half of the shadow fits.
    joined = rng.permuted(np.tile(np.arange(shadows)[:, None] % 2 == 0, len(targets)), axis=0)
    shadow = confidence([laboratory.centre(rows.without(targets[~mask])) for mask in joined])
    inside, outside = (np.average(shadow, axis=0, weights=mask) for mask in (joined, ~joined))
    members = np.concatenate(
        [rng.permuted(np.tile(np.arange(size) % 2 == 0, (trials, 1)), axis=1) for _ in range(2)],
        axis=1,
    )
    releases = [
        laboratory.releases(rows.without(targets[~mask]), targets[:size][mask[:size]], rng)
        for mask in members
    ]
    scores = {}
    for name in releases[0]:
        observed = confidence([release[name] for release in releases])
        # Centring each example on the method's own outputs uses no membership labels, and
        # stops a shift that all canaries share from hiding their differences.
        scores[name] = (
            (inside - outside) * (observed - observed.mean(0)) / (observed.var(0) + 1e-12)
        )
    return members, scores


def _auc(members: Array, scores: Array) -> float:
    """The Mann-Whitney statistic."""
    positives = members.sum()
    return float(
        (rankdata(scores)[members.ravel()].mean() - (positives + 1) / 2)
        / (members.size - positives)
    )


def _aucs(members: Array, scores: Array, resamples: Array) -> Array:
    return np.array([_auc(members[sample], scores[sample]) for sample in resamples])


def _true_positive_rates(members: Array, scores: Array, false_positive_rates: Array) -> Array:
    thresholds = np.quantile(scores[~members], 1 - false_positive_rates, method="higher")
    return (scores[members] > np.expand_dims(thresholds, -1)).mean(-1)


def _interval(values: Array) -> list[float]:
    return list(np.quantile(values, [(1 - LEVEL) / 2, (1 + LEVEL) / 2]))


def _scored(members: Array, scores: Array, resamples: Array) -> dict[str, Any]:
    auc = _auc(members, scores)
    turned = scores if auc >= 0.5 else -scores
    rates = [
        _true_positive_rates(members[sample], turned[sample], LOW_FALSE_POSITIVE_RATE)
        for sample in resamples
    ]
    grid = np.geomspace(1 / (~members).sum(), 1, 30)
    return {
        "auc": auc,
        "auc_two_sided": max(auc, 1 - auc),
        "auc_interval": _interval(_aucs(members, scores, resamples)),
        "tpr_at_1_percent_fpr": float(
            _true_positive_rates(members, turned, LOW_FALSE_POSITIVE_RATE)
        ),
        "tpr_interval": _interval(rates),
        "roc": {"fpr": list(grid), "tpr": list(_true_positive_rates(members, turned, grid))},
    }

"""A per-example likelihood-ratio membership attack with shadow fits (Carlini et al. 2022).

Some rows are mislabelled ("canaries") and some are left as they are ("probes"). In each trial
a random half of each group joins the table, and the canaries that joined are then erased. From
one released draw, the attack guesses which rows had joined. After retraining it can only guess
at the canaries. An AUC below one half is as much a leak as one above it.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, TypeAlias

import numpy as np
from jaxtyping import Bool, Float, Integer
from scipy.stats import rankdata

from avu.core.arrays import Vector
from avu.errors import ConvergenceError
from avu.models.model import row_losses
from avu.reports.audits import MIN_ROWS, Laboratory, mislabelled, powerless
from avu.reports.report import Attack, Audit, Guesses

if TYPE_CHECKING:
    from avu.scrubbing.contest import NetworkLaboratory

_Members: TypeAlias = Bool[np.ndarray, "trial row"]
_Scores: TypeAlias = Float[np.ndarray, "trial row"]
_Resamples: TypeAlias = Integer[np.ndarray, "resample trial"]

# Chosen by hand. Several methods are judged at once, so each interval is wide.
_LEVEL, _RESAMPLES, _MIN_TRIALS = 0.99, 600, 8
_LOW_FALSE_POSITIVE_RATE = 0.01  # Carlini et al. judge an attack where it is rarely wrong


def membership_audit(
    laboratory: Laboratory | NetworkLaboratory, trials: int, shadows: int, rng: np.random.Generator
) -> Audit:
    if laboratory.n_rows < MIN_ROWS or trials < _MIN_TRIALS:
        return powerless(f"it needs {MIN_ROWS} rows and {_MIN_TRIALS} trials")
    try:
        members, scores = _play(laboratory, trials, shadows, rng)
    except ConvergenceError as error:
        return powerless(error)
    # Rows within a trial share one draw, so the bootstrap resamples whole trials.
    resamples = rng.integers(trials, size=(_RESAMPLES, trials))
    canaries, probes = np.hsplit(members, 2)
    of_retraining = _aucs(probes, np.hsplit(scores["retrain"], 2)[1], resamples)
    methods: dict[str, Attack] = {}
    for name, score in scores.items():
        if failed := int(np.isnan(score).any(1).sum()):
            methods[name] = {"verdict": "failed", "failed": failed}
            continue
        on_canaries, on_probes = np.hsplit(score, 2)
        erased = _scored(canaries, on_canaries, resamples)
        retained = _scored(probes, on_probes, resamples)
        gap = _aucs(probes, on_probes, resamples) - of_retraining
        retained["auc_gap_to_retrain_interval"] = _interval(gap)
        lower, upper = erased["auc_interval"]
        verdict = "passed" if lower <= 0.5 <= upper else "caught"
        methods[name] = {"verdict": verdict, "failed": 0, "erased": erased, "retained": retained}
    has_power = methods["none"]["verdict"] == "caught" and methods["retrain"]["verdict"] == "passed"
    for result in methods.values():
        if not has_power and result["verdict"] != "failed":
            result["verdict"] = "no power"
    return {
        "has_power": has_power,
        "reason": None if has_power else "it cannot tell `none` from `retrain`",
        "level": _LEVEL,
        "trials": trials,
        "canaries": canaries.shape[1],
        "methods": methods,
    }


def _play(
    laboratory: Laboratory | NetworkLaboratory, trials: int, shadows: int, rng: np.random.Generator
) -> tuple[_Members, dict[str, _Scores]]:
    """Who joined, and each method's log likelihood ratios, shaped (trial, canaries then probes)."""
    model = laboratory.model
    size = 2 * int(np.clip(0.015 * laboratory.n_rows, 4, 32))
    targets = rng.choice(laboratory.n_rows, 2 * size, replace=False)
    rows = mislabelled(model, laboratory.rows, targets[:size])
    watched = rows.take(targets)

    def confidence(draws: list[Vector]) -> _Scores:
        losses = np.asarray(row_losses(model, watched, np.stack(draws)), np.float64)
        if model.target in ("binary", "classes"):  # the logit, which is nearly normal
            return -losses - np.log(-np.expm1(-losses.clip(1e-15)))
        return -losses

    # Every target joins exactly half of the shadow fits.
    joined = rng.permuted(np.tile(np.arange(shadows)[:, None] % 2 == 0, len(targets)), axis=0)
    shadow = confidence([laboratory.centre(rows.without(targets[~mask])) for mask in joined])
    inside, outside = (np.average(shadow, axis=0, weights=mask) for mask in (joined, ~joined))
    halves = np.tile(np.arange(size) % 2 == 0, (trials, 1))
    members = np.hstack([rng.permuted(halves, axis=1) for _ in range(2)])
    releases = [
        laboratory.releases(rows.without(targets[~mask]), targets[:size][mask[:size]], rng)
        for mask in members
    ]
    scores = {}
    for name in releases[0]:
        observed = confidence([release[name] for release in releases])
        # Centring each example on the method's own outputs uses no membership labels, and
        # stops a shift that all canaries share from hiding their differences.
        centred = observed - observed.mean(0)
        scores[name] = (inside - outside) * centred / (observed.var(0) + 1e-12)
    return members, scores


def _auc(members: _Members, scores: _Scores) -> float:
    """The Mann-Whitney statistic."""
    mean_rank, positives = rankdata(scores)[members.ravel()].mean(), members.sum()
    return float((mean_rank - (positives + 1) / 2) / (members.size - positives))


def _aucs(members: _Members, scores: _Scores, resamples: _Resamples) -> np.ndarray:
    return np.array([_auc(members[sample], scores[sample]) for sample in resamples])


def _hits(members: _Members, scores: _Scores, false_alarms: float | np.ndarray) -> np.ndarray:
    """The true-positive rate at each false-positive rate."""
    thresholds = np.quantile(scores[~members], 1 - false_alarms, method="higher")
    return (scores[members] > np.expand_dims(thresholds, -1)).mean(-1)


def _interval(values: np.ndarray) -> list[float]:
    return list(np.quantile(values, [(1 - _LEVEL) / 2, (1 + _LEVEL) / 2]))


def _scored(members: _Members, scores: _Scores, resamples: _Resamples) -> Guesses:
    auc = _auc(members, scores)
    turned = scores if auc >= 0.5 else -scores
    rates = np.array([_hits(members[s], turned[s], _LOW_FALSE_POSITIVE_RATE) for s in resamples])
    grid = np.geomspace(1 / (~members).sum(), 1, 30)
    return {
        "auc": auc,
        "auc_two_sided": max(auc, 1 - auc),
        "auc_interval": _interval(_aucs(members, scores, resamples)),
        "tpr_at_1_percent_fpr": float(_hits(members, turned, _LOW_FALSE_POSITIVE_RATE)),
        "tpr_interval": _interval(rates),
        "roc": {"fpr": list(grid), "tpr": list(_hits(members, turned, grid))},
    }

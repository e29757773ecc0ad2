"""Attacks that try to tell unlearning from retraining. They can refute, but never certify."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, TypeAlias

import jax
import numpy as np
from jaxtyping import Bool, Float, Integer
from numpy.random import Generator
from scipy.special import ndtri
from scipy.stats import rankdata, sem

from avu.certificates.certificate import Retraining, advantage_limit
from avu.core.arrays import Positions, Status, Vector
from avu.core.compilation import compiled
from avu.core.errors import ConvergenceError, InputError
from avu.core.gaussian import Gaussian, compiled_kl
from avu.core.rows import Rows
from avu.models.family import Family
from avu.models.model import row_losses
from avu.reports.report import Attack, Audit, Guesses
from avu.research.evaluation.outcomes import serve
from avu.statistics.estimate import AccumulatedError
from avu.statistics.state import State, Statistic, rung_height
from avu.unlearners.gaussian import Influence, Update
from avu.unlearners.unlearner import Request, Unlearner

if TYPE_CHECKING:
    from avu.models.neural import NeuralClassifier
    from avu.research.neural.comparison import NetworkAuditSetup

# Chosen by hand: the smallest table that an audit tries, the share of a backdoor's effect that may
# be left, and how many backdoors are planted.
MIN_ROWS, _TOLERATED_RESIDUAL, _TRIALS = 40, 0.1, 12

_draws = compiled()(Gaussian.draws)
_Members: TypeAlias = Bool[np.ndarray, "trial row"]
_Scores: TypeAlias = Float[np.ndarray, "trial row"]
_Resamples: TypeAlias = Integer[np.ndarray, "resample trial"]

# Chosen by hand. Several methods are judged at once, so each interval is wide.
_LEVEL, _RESAMPLES, _MIN_TRIALS, _MIN_INFORMED = 0.99, 600, 8, 32
_HIGH_AUC = 0.65
_LOW_FALSE_POSITIVE_RATE = 0.01  # Carlini et al. judge an attack where it is rarely wrong


@dataclass(frozen=True)
class AuditSetup:
    """The learner and the unlearners that an audit attacks, on tables that it may alter.

    Attributes:
        full: The fit to the unaltered table.
        statistic: What is kept of the rows.
        as_request: Pads rows into a request.
        methods: Each unlearner with its rung. `none` and `retrain` are always added.
    """

    full: Retraining
    statistic: Statistic
    as_request: Callable[[Rows], Request]
    methods: Mapping[str, tuple[Unlearner, str]]

    @property
    def model(self) -> Family:
        """The likelihood."""
        return self.full.model

    @property
    def rows(self) -> Rows:
        """The unaltered table, with its padding."""
        return self.full.rows

    @property
    def n_rows(self) -> int:
        """The number of rows, without the padding."""
        return int(np.count_nonzero(self.full.rows.weight))

    def fit(self, rows: Rows) -> Gaussian:
        """Fits these rows from scratch, and raises a `ConvergenceError` if that fails."""
        fit = jax.device_get(self.full.learner.fit(self.model, self.full.prior, rows))
        if fit.status != Status.OK:
            raise ConvergenceError("a fit inside the audit did not converge")
        return fit.posterior

    def centre(self, rows: Rows) -> Vector:
        """Returns the posterior mean for these rows, which serves as a shadow model."""
        return self.fit(rows).mean

    def releases(self, rows: Rows, erased: Positions, rng: Generator) -> dict[str, Vector]:
        """Fits `rows`, erases those at `erased` by each method, and releases one draw from each.

        Returns:
            Each method's draw of the parameters, or NaN if it failed. All share their noise.
        """
        model, learner, prior, _, _ = self.full
        fitted, request = self.fit(rows), self.as_request(rows.take(erased))
        top = max((rung for _, rung in self.methods.values()), key=rung_height)
        stored = replace(self.statistic, rung=top).of(model, learner.smoothing, prior, fitted, rows)
        first, noise = rng.standard_normal((2, fitted.mean.size))
        learned, no_error = np.asarray(_draws(fitted, first)), AccumulatedError.of_fit(0.0)
        released = {"none": _draws(fitted, noise)}
        for name, (method, rung) in self.methods.items():
            before = replace(stored.lowered(rung), draw=learned, accumulated=no_error)
            state, info = jax.device_get(serve(model, method, before, request))
            draw = state.learned if method.moves_draws(rung) else _draws(info.posterior, noise)
            released[name] = draw if info.status == Status.OK else np.full_like(noise, np.nan)
        released["retrain"] = _draws(self.fit(rows.without(erased)), noise)
        return jax.device_get(released)


def mislabelled(model: Family | NeuralClassifier, rows: Rows, index: Positions) -> Rows:
    """Returns the same table, with a wrong target in the rows at `index`."""
    y, present = np.array(rows.y), rows.y[rows.weight > 0]
    if model.target in ("binary", "classes"):
        y[index] = (y[index] + 1) % model.n_labels
    elif rows.known is not None:  # all trials go the other way from most of them
        y[index] = rows.known[index] * (2 * y[index] < rows.known[index])
    else:
        y[index] += np.ceil(3 * present.std()) if model.target == "count" else 3 * present.std()
    return rows._replace(y=y)


class OverEager(Influence):
    """Subtracts the rows five times. It keeps the old covariance, so its result always exists."""

    name = "over_eager"

    def update(self, model: Family, state: State, request: Request) -> Update:
        """Takes the influence step for five copies of each erased row."""
        rows = request.rows._replace(weight=5 * request.rows.weight)
        return super().update(model, state, request._replace(rows=rows))


def best_attack(
    q: Gaussian, refit: Gaussian, rng: Generator, count: int = 20_000
) -> dict[str, float]:
    """Measures the best test of whether one draw came from unlearning or from retraining.

    The attacker knows both distributions, so by the Neyman-Pearson lemma no test beats the
    likelihood ratio. Its advantage is the total variation distance,

        TPR - FPR = E_q max(0, 1 - p(W) / q(W)).

    Args:
        q, refit: The unlearned posterior q, and the retrained one p.
        rng, count: For the draws of q that estimate the expectation.

    Returns:
        The `advantage`, its `standard_error`, and the `limit` that the KL puts on it.
    """
    draws = q.draws(rng.standard_normal((count, q.mean.size)))
    gains = -np.expm1(np.minimum(np.asarray(refit.log_density(draws) - q.log_density(draws)), 0))
    return {
        "advantage": float(gains.mean()),
        "standard_error": float(gains.std() / np.sqrt(count)),
        "limit": advantage_limit(float(compiled_kl(q, refit))),
    }


def powerless(reason: object) -> Audit:
    """Returns the result of an audit that could not tell any methods apart, with the reason."""
    return {"has_power": False, "reason": str(reason), "methods": {}}


def concluded(methods: dict[str, Attack], has_power: bool, doubt: str, **sizes: Any) -> Audit:
    """Returns the result of an audit that ran to its end.

    Args:
        methods: Each method's result, with the verdict that it gets if the audit has power.
        has_power: Whether it told its controls apart. If not, every verdict but "failed" becomes
            "no power".
        doubt: The reason to give if it has no power.
        sizes: Further keys of the `Audit`, such as its number of trials.
    """
    for result in methods.values():
        if not has_power and result["verdict"] != "failed":
            result["verdict"] = "no power"
    audit: Any = {"has_power": has_power, "reason": None if has_power else doubt, **sizes}
    return audit | {"methods": methods}


def poison_audit(setup: AuditSetup, rng: Generator) -> Audit:
    """Plants a backdoor in a few rows, erases them, and measures how much of it is left.

    With L a method's mean loss on fresh rows that carry the trigger and the attacker's label,

        residual = (L_retrain - L_method) / (L_retrain - L_none).

    So it is 0 for retraining, 1 for doing nothing, and negative if the method pushed the other way.

    Args:
        setup: The table and the methods.
        rng: Chooses the rows and the triggers.

    Returns:
        Each method's residual and verdict. The audit has no power unless the backdoor clearly
        works.
    """
    if setup.n_rows < MIN_ROWS:
        return powerless(f"it needs {MIN_ROWS} rows")
    try:
        trials = [_trial(setup, rng) for _ in range(_TRIALS)]
    except ConvergenceError as failure:
        return powerless(failure)
    effects = {name: np.array([t["retrain"] - t[name] for t in trials]) for name in trials[0]}
    errors = {name: sem(effect) for name, effect in effects.items()}
    has_power = bool(effects["none"].mean() > 3 * errors["none"])
    planted, methods = effects["none"].mean() if has_power else np.nan, {}
    for name, effect in effects.items():
        residual, failed = effect.mean() / planted, int(np.isnan(effect).sum())
        found = "caught" if abs(residual) > _TOLERATED_RESIDUAL else "passed"
        verdict = "failed" if failed else found
        methods[name] = Attack(verdict=verdict, failed=failed, residual=residual)
        methods[name]["standard_error"] = errors[name] / planted
    return concluded(methods, has_power, "the poison has no clear effect even on `none`")


def _trial(setup: AuditSetup, rng: Generator) -> dict[str, float]:
    """Each method's loss on fresh triggered rows that carry the attacker's label."""
    model, rows = setup.model, setup.rows
    present = rows.take(slice(setup.n_rows))
    victims = np.arange(setup.n_rows)
    if model.target in ("binary", "classes"):
        victims = victims[present.y == np.bincount(present.y.astype(int)).argmax()]
    count = int(np.clip(0.015 * setup.n_rows, 3, 32))
    planted, fresh = np.split(rng.permutation(victims)[: count + 64], [count])
    trigger = rng.normal(size=rows.x.shape[1])
    trigger *= 2 * present.x.std(0) / np.linalg.norm(trigger)

    def poisoned(index: Positions) -> Rows:
        x = np.array(rows.x)
        x[index] += trigger
        return mislabelled(model, rows._replace(x=x), index)

    released = setup.releases(poisoned(planted), planted, rng)
    losses = row_losses(model, poisoned(fresh).take(fresh), np.stack(list(released.values())))
    return dict(zip(released, np.asarray(losses).mean(1), strict=True))


def membership_audit(
    setup: AuditSetup | NetworkAuditSetup,
    trials: int,
    shadows: int,
    rng: Generator,
    kind: str = "mislabelled",
) -> Audit:
    """Runs a per-example likelihood-ratio membership attack with shadow fits.

    Some rows are mislabelled ("canaries") and some are left as they are ("probes"). In each trial a
    random half of each group joins the table, and the canaries that joined are then erased. From
    one released draw, the attack guesses which rows had joined. It scores row i by

        (m_in - m_out) (c_i - mean c_i) / var c_i,

    where c_i is the draw's confidence in the row, and m_in and m_out are the mean confidences of
    the shadow fits with and without it. After retraining it can only guess at the canaries. An AUC
    below one half is as much a leak as one above it.

    Args:
        setup: The table and the methods.
        trials, shadows: How many trials are scored, and how many shadow fits are made.
        rng: Chooses the rows.
        kind: For "uniform" the canaries keep their labels. For "class" they are also of one class,
            and all of that class is erased with them.

    Returns:
        Each method's AUCs and verdict, with bootstrap intervals over trials.

    References:
        Carlini et al. (2022).
    """
    if setup.n_rows < MIN_ROWS or trials < _MIN_TRIALS:
        return powerless(f"it needs {MIN_ROWS} rows and {_MIN_TRIALS} trials")
    try:
        members, shifts, seen = _play(setup, trials, shadows, rng, kind)
    except (ConvergenceError, InputError) as error:
        return powerless(error)
    # Centring each example on the method's own outputs uses no membership labels, and
    # stops a shift that all canaries share from hiding their differences.
    scores = {name: shifts * (x - x.mean(0)) / (x.var(0) + 1e-12) for name, x in seen.items()}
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
        methods[name] = {"failed": 0, "erased": erased, "retained": retained}
        if trials >= _MIN_INFORMED:
            methods[name] |= _informed(canaries, np.hsplit(seen[name], 2)[0], resamples)
        methods[name] = judged(methods[name])
    controls = methods["none"]["verdict"], methods["retrain"]["verdict"]
    has_power = controls in (("caught", "passed"), ("caught", "inconclusive"))
    sizes = {"level": _LEVEL, "trials": trials, "canaries": canaries.shape[1]}
    return concluded(methods, has_power, "it cannot tell `none` from `retrain`", **sizes)


def judged(result: Any) -> Attack:
    """Adds the verdict of the strongest attack on the erased rows, and that attack's name.

    A method is caught if any attack's interval excludes one half. The informed attacks learn their
    direction from the method itself, so they count only above one half. If none does but some AUC
    is high all the same, there were too few trials to pass it.
    """
    lower, upper = result["erased"]["auc_interval"]
    found = {"erased": (not lower <= 0.5 <= upper, result["erased"]["auc_two_sided"])}
    for name in result.keys() & {"informed", "most_exposed"}:
        found[name] = result[name]["auc_interval"][0] > 0.5, result[name]["auc"]
    caught, auc = found[strongest := max(found, key=found.__getitem__)]
    verdict = "caught" if caught else "inconclusive" if auc >= _HIGH_AUC else "passed"
    return {"verdict": verdict, "strongest": strongest, **result}


def _informed(members: _Members, seen: _Scores, resamples: _Resamples) -> Attack:
    """The first half of the trials are shadows that ran the method itself, and the rest are scored.

    So each row has its own direction, and one that was pushed too far cannot hide one that stayed.
    The most exposed rows are the quarter that those shadows tell apart best.
    """
    half = len(members) // 2
    inside, outside, variance = _by_row(members[:half], seen[:half])
    scores = (inside - outside) * (seen[half:] - (inside + outside) / 2) / variance
    exposed = np.argsort((inside - outside) ** 2 / variance)[-(len(inside) // 4) :]
    again = resamples[:, half:] * len(scores) // len(members)
    inside, outside, variance = _by_row(members, seen)
    # Half of the trials have the row, so a difference of two means has a variance of 4 / trials.
    clear = (inside - outside) / np.sqrt(4 * variance / len(members)) / ndtri((1 + _LEVEL) / 2)
    return {
        "informed": _scored(members[half:], scores, again),
        "most_exposed": _scored(members[half:, exposed], scores[:, exposed], again),
        "shifts": list(inside - outside),
        "stayed": int((clear > 1).sum()),
        "overshot": int((clear < -1).sum()),
    }


def _by_row(members: _Members, seen: _Scores) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Each row's mean where it joined, its mean where it did not, and its variance about those."""
    inside, outside = ((seen * m).sum(0) / np.maximum(m.sum(0), 1) for m in (members, ~members))
    squares = ((seen - np.where(members, inside, outside)) ** 2).sum(0)
    return inside, outside, squares / (len(seen) - 2) + 1e-12


def _play(
    setup: AuditSetup | NetworkAuditSetup, trials: int, shadows: int, rng: Generator, kind: str
) -> tuple[_Members, np.ndarray, dict[str, _Scores]]:
    """Who joined, what joining does to a fit's confidence in a row, and each method's confidences.

    The rows are the canaries, then the probes.
    """
    model, rows, others = setup.model, setup.rows, np.zeros(0, int)
    size = 2 * int(np.clip(0.015 * setup.n_rows, 4, 32))
    targets = rng.choice(setup.n_rows, 2 * size, replace=False)
    if kind == "mislabelled":
        rows = mislabelled(model, rows, targets[:size])
    elif kind == "class":
        inside = rows.y == rows.y[targets[0]]
        own, rest = (rng.permutation(np.flatnonzero(mask)) for mask in (inside, ~inside))
        if min(len(own), len(rest)) < size:
            raise InputError(f"it needs {size} rows in the erased class, and outside it")
        targets, others = np.concatenate([own[:size], rest[:size]]), own[size:]
    watched = rows.take(targets)

    def confidence(draws: list[Vector]) -> _Scores:
        losses = np.asarray(row_losses(model, watched, np.stack(draws)), np.float64)
        if model.target in ("binary", "classes"):  # the logit, which is nearly normal
            return -losses - np.log(-np.expm1(-losses.clip(1e-15)))
        return -losses

    # Every target joins exactly half of the shadow fits.
    joined = rng.permuted(np.tile(np.arange(shadows)[:, None] % 2 == 0, len(targets)), axis=0)
    shadow = confidence([setup.centre(rows.without(targets[~mask])) for mask in joined])
    inside, outside, _ = _by_row(joined, shadow)
    halves = np.tile(np.arange(size) % 2 == 0, (trials, 1))
    members = np.hstack([rng.permuted(halves, axis=1) for _ in range(2)])
    releases = []
    for mask in members:
        erased = np.concatenate([targets[:size][mask[:size]], others])
        releases.append(setup.releases(rows.without(targets[~mask]), erased, rng))
    seen = {name: confidence([release[name] for release in releases]) for name in releases[0]}
    return members, inside - outside, seen


def _auc(members: _Members, scores: _Scores) -> float:
    """Returns the area under the ROC curve, from the Mann-Whitney statistic.

    With P members and N others, it is (mean rank of the members - (P + 1) / 2) / N.
    """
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
    resamples = resamples[members[resamples].any((1, 2)) & ~members[resamples].all((1, 2))]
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

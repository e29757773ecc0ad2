"""Attacks that try to tell unlearning from retraining. They can refute, but never certify."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import jax
import numpy as np
from numpy.random import Generator

from avu.certificates.certificate import Retraining, advantage_limit
from avu.core.arrays import Positions, Status, Vector
from avu.core.gaussian import Gaussian, compiled_kl
from avu.core.rows import Rows
from avu.errors import ConvergenceError
from avu.models.model import Model, row_losses
from avu.reports.outcomes import serve
from avu.reports.report import Attack, Audit
from avu.runtime.compilation import compiled
from avu.unlearners.estimate import Drift
from avu.unlearners.expansion import Request
from avu.unlearners.policy import Method
from avu.unlearners.state import State, Statistic, rung_height
from avu.unlearners.unlearner import Influence, Update

if TYPE_CHECKING:
    from avu.scrubbing.classifier import Classifier

# Chosen by hand: the smallest table that an audit tries, the share of a backdoor's effect that may
# be left, and how many backdoors are planted.
MIN_ROWS, _TOLERATED_RESIDUAL, _TRIALS = 40, 0.1, 12

_draws = compiled()(Gaussian.draws)


@dataclass(frozen=True)
class Laboratory:
    """`methods` gives each unlearner with its rung. `none` and `retrain` are always present."""

    full: Retraining
    keeps: Statistic
    as_request: Callable[[Rows], Request]
    methods: Mapping[str, tuple[Method, str]]

    @property
    def model(self) -> Model:
        return self.full.model

    @property
    def rows(self) -> Rows:
        return self.full.rows

    @property
    def n_rows(self) -> int:
        return int(np.count_nonzero(self.full.rows.weight))

    def fit(self, rows: Rows) -> Gaussian:
        fit = jax.device_get(self.full.learner.fit(self.full.model, self.full.prior, rows))
        if fit.status != Status.OK:
            raise ConvergenceError("a fit inside the audit did not converge")
        return fit.posterior

    def centre(self, rows: Rows) -> Vector:
        return self.fit(rows).mean

    def releases(self, rows: Rows, erased: Positions, rng: Generator) -> dict[str, Vector]:
        """One draw of the parameters from each method, NaN if it failed. All share their noise."""
        model, learner, prior, _, _ = self.full
        fitted, request = self.fit(rows), self.as_request(rows.take(erased))
        top = max((rung for _, rung in self.methods.values()), key=rung_height)
        statistic = replace(self.keeps, rung=top).of(model, learner.smoothing, prior, fitted, rows)
        first, noise = rng.standard_normal((2, fitted.mean.size))
        learned = np.asarray(_draws(fitted, first))
        released = {"none": _draws(fitted, noise)}
        for name, (method, rung) in self.methods.items():
            before = replace(statistic.lowered(rung), draw=learned, drift=Drift(*np.zeros(2)))
            state, info = jax.device_get(serve(model, method, before, request))
            draw = state.learned if method.moves_draws(rung) else _draws(info.posterior, noise)
            released[name] = draw if info.status == Status.OK else np.full_like(noise, np.nan)
        released["retrain"] = _draws(self.fit(rows.without(erased)), noise)
        return jax.device_get(released)


def mislabelled(model: "Model | Classifier", rows: Rows, index: Positions) -> Rows:
    """The same table, with a wrong target in the chosen rows."""
    y, present = np.array(rows.y), rows.y[rows.weight > 0]
    if model.target in ("binary", "classes"):
        y[index] = (y[index] + 1) % max(2, model.n_outputs)
    else:
        y[index] += np.ceil(3 * present.std()) if model.target == "count" else 3 * present.std()
    return rows._replace(y=y)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class OverEager(Influence):
    """Subtracts the rows five times. It keeps the old covariance, so its result always exists."""

    name = "over_eager"

    def update(self, model: Model, state: State, request: Request) -> Update:
        rows = request.rows._replace(weight=5 * request.rows.weight)
        return super().update(model, state, request._replace(rows=rows))


def best_attack(
    q: Gaussian, refit: Gaussian, rng: Generator, count: int = 20_000
) -> dict[str, float]:
    """TPR - FPR of the likelihood-ratio test, which no other test beats (Neyman and Pearson).

    The attacker knows both distributions. Its advantage is E_q max(0, 1 - p / q).
    """
    draws = q.draws(rng.standard_normal((count, q.mean.size)))
    gains = -np.expm1(np.minimum(np.asarray(refit.log_density(draws) - q.log_density(draws)), 0))
    return {
        "advantage": float(gains.mean()),
        "standard_error": float(gains.std() / np.sqrt(count)),
        "limit": advantage_limit(float(compiled_kl(q, refit))),
    }


def powerless(reason: object) -> Audit:
    return {"has_power": False, "reason": str(reason), "methods": {}}


def poison_audit(laboratory: Laboratory, rng: Generator) -> Audit:
    """The residual is 0 if the backdoor works as little as after retraining, and 1 if as well
    as before erasure. It is negative if the method pushed the other way.
    """
    if laboratory.n_rows < MIN_ROWS:
        return powerless(f"it needs {MIN_ROWS} rows")
    try:
        trials = [_trial(laboratory, rng) for _ in range(_TRIALS)]
    except ConvergenceError as failure:
        return powerless(failure)
    effects = {name: np.array([t["retrain"] - t[name] for t in trials]) for name in trials[0]}
    errors = {name: effect.std(ddof=1) / np.sqrt(_TRIALS) for name, effect in effects.items()}
    has_power = bool(effects["none"].mean() > 3 * errors["none"])
    planted, methods = effects["none"].mean() if has_power else np.nan, {}
    for name, effect in effects.items():
        residual, failed = effect.mean() / planted, int(np.isnan(effect).sum())
        found = "caught" if abs(residual) > _TOLERATED_RESIDUAL else "passed"
        verdict = "failed" if failed else found if has_power else "no power"
        methods[name] = Attack(verdict=verdict, failed=failed, residual=residual)
        methods[name]["standard_error"] = errors[name] / planted
    reason = None if has_power else "the poison has no clear effect even on `none`"
    return {"has_power": has_power, "reason": reason, "methods": methods}


def _trial(laboratory: Laboratory, rng: Generator) -> dict[str, float]:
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

    def poisoned(index: Positions) -> Rows:
        x = np.array(rows.x)
        x[index] += trigger
        return mislabelled(model, rows._replace(x=x), index)

    released = laboratory.releases(poisoned(planted), planted, rng)
    losses = row_losses(model, poisoned(fresh).take(fresh), np.stack(list(released.values())))
    return dict(zip(released, np.asarray(losses).mean(1), strict=True))

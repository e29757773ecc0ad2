"""What one method does with one request."""

import time
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from avu.certificates.rerun import compiled_kl
from avu.evaluation.draws import kl_over_draws
from avu.evaluation.study import Case, Study
from avu.models.densities import expected_total_loss
from avu.statistics.statistic import holds_mean
from avu.unlearners.base import Unlearner
from avu.values.gaussian import Gaussian
from avu.values.precision import Array
from avu.values.status import Status


class Outcome(NamedTuple):
    """A failed request has no posterior, and every figure of it is infinite.

    `exact` says that `posterior` is the marginal itself, and not only its first two moments.
    `kl` is the marginal KL for a method that moves draws, and the mean conditional one otherwise.
    """

    kl: float
    marginal: float
    conditional: Array
    posterior: Gaussian | None
    exact: bool
    seconds: float
    test_loss: float | None


def unlearn_case(study: Study, method: Unlearner, case: Case, noise: Array) -> Outcome:
    model = study.full.model
    fitted = study.full.fit.posterior
    reference = case.retraining.fit.posterior
    rung = study.rung_for(method)
    statistic = stored = study.statistic.lowered(rung)
    draw, succeeded = np.asarray(fitted.draws(noise[0])), True
    start = time.perf_counter()
    for request in case.requests:
        result = method.unlearn(model, draw, statistic, request)
        draw = result.draw
        statistic = result.statistic
        succeeded &= int(result.status) == Status.OK
    seconds = time.perf_counter() - start
    moves = method.moves_draws(rung)
    if holds_mean(rung):
        posterior, marginal = result.posterior, float(compiled_kl(result.posterior, reference))
        conditional = np.array([np.inf if moves else marginal])
    else:
        marginal, conditional, posterior = jax.device_get(
            kl_over_draws(method, model, stored, case.requests, fitted, noise, reference)
        )
    kl = marginal if moves else conditional.mean()
    outcome = Outcome(
        float(kl),
        float(marginal),
        conditional,
        jax.device_get(posterior),
        holds_mean(rung),
        seconds,
        None,
    )
    return _completed(study, case, outcome, succeeded)


def retrain_case(study: Study, case: Case) -> Outcome:
    """A fit from scratch. The reference starts from the old fit, so each checks the other."""
    model, learner, prior, rows, reference = case.retraining
    start = time.perf_counter()
    fit = jax.device_get(learner.fit(model, prior, rows))
    seconds = time.perf_counter() - start
    kl = float(compiled_kl(fit.posterior, reference.posterior))
    outcome = Outcome(kl, kl, np.array([kl]), fit.posterior, True, seconds, None)
    return _completed(study, case, outcome, fit.status == Status.OK)


def _completed(study: Study, case: Case, outcome: Outcome, succeeded: bool) -> Outcome:
    n_test = len(study.test.y)
    if not (succeeded and np.isfinite(outcome.kl) and case.retraining.fit.status == Status.OK):
        return Outcome(
            np.inf,
            np.inf,
            np.full_like(outcome.conditional, np.inf),
            None,
            outcome.exact,
            outcome.seconds,
            np.inf if n_test else None,
        )
    if not n_test:
        return outcome
    return outcome._replace(
        test_loss=float(expected_total_loss(study.full.model, outcome.posterior, study.test))
        / n_test
    )


def spread(values: Sequence[float] | Array) -> dict[str, float]:
    """The 95th percentile is one of the values, so that infinite ones need no special case."""
    return {
        "median": float(np.median(values)),
        "mean": float(np.mean(values)),
        "p95": float(np.quantile(values, 0.95, method="higher")),
        "max": float(np.max(values)),
    }


def summarise_outcomes(cases: Sequence[Case], outcomes: Sequence[Outcome]) -> dict[str, Any]:
    kls = np.array([outcome.kl for outcome in outcomes])
    kinds = np.array([case.kind for case in cases])
    losses = [outcome.test_loss for outcome in outcomes if outcome.test_loss is not None]
    return {
        **{f"kl_{name}": value for name, value in spread(kls).items()},
        "failed": sum(outcome.posterior is None for outcome in outcomes),
        "requests": len(outcomes),
        "kl_kind": "exact" if outcomes[0].exact else "estimate",
        "marginal": spread([outcome.marginal for outcome in outcomes]),
        "conditional": spread(np.concatenate([outcome.conditional for outcome in outcomes])),
        "by_kind": {str(kind): spread(kls[kinds == kind]) for kind in dict.fromkeys(kinds)},
        "test_loss": float(np.median(losses)) if losses else None,
        # The first request also pays for compilation, which the median leaves out.
        "seconds": float(np.median([outcome.seconds for outcome in outcomes])),
    }

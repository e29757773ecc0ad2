"""What one method does with one request."""

import time
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.flatten_util import ravel_pytree
from jaxtyping import Float

from avu import functional as F
from avu.certificates.monte_carlo import divergence, draws_of, expected_loss
from avu.core.arrays import Array, Scalar, Status, Vector, Vectors
from avu.core.compilation import compiled
from avu.core.devices import over_devices
from avu.core.errors import InputError
from avu.core.gaussian import Gaussian, kl_divergence
from avu.learners.variational import GaussianLearner
from avu.models.family import Family
from avu.reports.report import MethodRow, spread, summary
from avu.research.evaluation.exact import Rerun
from avu.research.evaluation.study import Case, Study
from avu.statistics.state import State, holds_mean
from avu.store.draws import gaussian_like
from avu.unlearners.policy import Policy
from avu.unlearners.unlearner import Info, Request, Unlearner

# Chosen by hand: the draws of W_l for a user's own distribution, each of which is then sampled.
_OWN_DRAWS = 8


class RequestResult(NamedTuple):
    """A failed request has no posterior, and every figure of it is infinite.

    `exact` says that `posterior` is the marginal itself, and not only its first two moments.
    `kl` is the marginal KL for a method that moves draws, and the mean conditional one otherwise.
    `distribution` is what a user's method returned, if that was not a Gaussian.
    """

    kl: float
    marginal: float
    conditional: Float[Array, " draw"]
    posterior: Gaussian | None
    exact: bool
    seconds: float
    test_loss: float | None = None
    distribution: Any = None


class OverDraws(NamedTuple):
    """The KLs of a method whose result depends on W_l: equation (4), and (5) at each draw."""

    marginal: Scalar
    conditional: Float[Array, " draw"]
    moments: Gaussian  # the marginal's mean and precision


def serve(model: Family, method: Unlearner, state: State, request: Request) -> tuple[State, Info]:
    """Applies a method to one request through `functional.unlearn`, and returns its result."""
    if not isinstance(method, Policy):  # it keeps no estimate, so one program serves every state
        state = replace(state, accumulated=None)
    return F.unlearn(model, state, request, unlearner=method)


def reads_draw(study: Study, method: Unlearner, cases: Sequence[Case]) -> bool:
    """Returns whether a method's result changes with the learned draw W_l.

    If it does, the unlearned distribution is a mixture, and its KL is only an estimate.
    """
    if not holds_mean(rung := study.rung_for(method)):
        return True
    state, model = study.state.lowered(rung), study.full.model
    draws = state.mean + np.random.default_rng(0).standard_normal((2, state.mean.size))
    starts = [replace(state, draw=draw) for draw in draws]
    for case in cases:  # the first one on which the method gives a result
        infos = (serve(model, method, start, case.requests[0])[1] for start in starts)
        first, second = (ravel_pytree((info.posterior, info.distribution))[0] for info in infos)
        if np.isfinite([first, second]).any():
            return not np.array_equal(first, second)
    return False


def unlearn_cases(
    study: Study, method: Unlearner, cases: Sequence[Case], noise: Vectors
) -> list[RequestResult]:
    """Runs one method on each case, in parallel over the devices.

    Args:
        study: The fitted table.
        method: The unlearner.
        cases: The requests, which must have equally many links.
        noise: Standard normal draws, which give W_l if the method reads it.

    Returns:
        For each case, the KL to its refit and the time that it took.
    """
    model, fitted, rung = study.full.model, study.full.fit.posterior, study.rung_for(method)
    stored, moves = study.state.lowered(rung), method.moves_draws(rung)
    exact, outcomes = not reads_draw(study, method, cases), []
    for group in _groups(cases):
        states: Sequence[State] = [replace(stored, draw=fitted.mean)] * len(group)
        worked, start = np.ones(len(group), bool), time.perf_counter()
        for link in zip(*(case.requests for case in group), strict=True):
            calls = ((model, method, *pair) for pair in zip(states, link, strict=True))
            states, results = zip(*jax.device_get(list(over_devices(serve, calls))), strict=True)
            worked &= [result.status == Status.OK for result in results]
        seconds = time.perf_counter() - start
        if any(result.distribution is not None for result in results):
            learned = fitted.mean[None] if exact else fitted.draws(noise[:_OWN_DRAWS])
            outcomes += [_own_outcome(study, method, case, learned, seconds) for case in group]
            continue
        refits = [case.retraining.fit.posterior for case in group]
        figures: Iterable[Any]
        if exact:
            posteriors = [result.posterior for result in results]
            kls = np.array(list(map(F.kl, posteriors, refits)))
            figures = zip(kls, np.where(moves, np.inf, kls)[:, None], posteriors, strict=True)
        else:
            pairs = zip(group, refits, strict=True)
            draws = ((method, model, stored, c.requests, fitted, noise, q) for c, q in pairs)
            figures = map(jax.device_get, over_devices(kl_over_draws, draws))
        for case, succeeded, (marginal, conditional, q) in zip(group, worked, figures, strict=True):
            kl = float(marginal if moves else conditional.mean())
            outcome = RequestResult(kl, float(marginal), conditional, q, exact, seconds)
            outcomes.append(_completed(study, case, outcome, succeeded))
    return outcomes


def final_state(study: Study, method: Unlearner, case: Case, draw: Vector) -> tuple[State, Info]:
    """Serves all of a case's requests from this learned draw, and returns the last result."""
    state = replace(study.state.lowered(study.rung_for(method)), draw=draw)
    for request in case.requests:
        state, info = serve(study.full.model, method, state, request)
    return state, info


def _own_outcome(
    study: Study, method: Unlearner, case: Case, learned: Vectors, seconds: float
) -> RequestResult:
    """Measures a user's own distribution from its draws, at each of some learned draws W_l.

    If it depends on W_l, the mean of (5) stands in for (4), which is never larger.
    """
    if len(case.requests) > 1:
        raise InputError("a distribution of your own does not chain, so set requests.links=1")
    rng, refit = np.random.default_rng(0), case.retraining.fit.posterior
    infos = [final_state(study, method, case, draw)[1] for draw in learned]
    each = [info.posterior if info.distribution is None else info.distribution for info in infos]
    conditional = np.array([divergence(q, refit, rng).value for q in each])
    kl, worked = float(conditional.mean()), all(info.status == Status.OK for info in infos)
    moments = None
    if worked and np.isfinite(kl):
        moments = gaussian_like(np.stack([draws_of(q, rng) for q in each]))
    outcome = RequestResult(kl, kl, conditional, moments, False, seconds, distribution=each[0])
    return _completed(study, case, outcome, worked)


def nuts_outcome(study: Study, case: Case, rerun: Rerun) -> RequestResult:
    """Describes a rerun of NUTS by the Gaussian with its moments."""
    q = gaussian_like(np.asarray(rerun.chains.draws))
    kl = float(F.kl(q, case.retraining.fit.posterior))
    outcome = RequestResult(kl, kl, np.array([kl]), q, False, rerun.seconds)
    return _completed(study, case, outcome, not rerun.chains.problem)


def retrain_cases(study: Study, cases: Sequence[Case]) -> list[RequestResult]:
    """Fits each case's retained rows from scratch, as a method in its own right.

    The reference starts from the old fit instead, so each checks the other.
    """
    model, learner, outcomes = study.full.model, study.full.learner, []
    for group in _groups(cases):
        start = time.perf_counter()
        calls = ((learner, model, case.retraining.prior, case.retraining.rows) for case in group)
        fits = jax.device_get(list(over_devices(GaussianLearner.fit, calls)))
        seconds = time.perf_counter() - start
        for case, fit in zip(group, fits, strict=True):
            kl = float(F.kl(fit.posterior, case.retraining.fit.posterior))
            outcome = RequestResult(kl, kl, np.array([kl]), fit.posterior, True, seconds)
            outcomes.append(_completed(study, case, outcome, fit.status == Status.OK))
    return outcomes


def _groups(cases: Sequence[Case]) -> list[Sequence[Case]]:
    """As many as run at once, so that a group's time is one request's."""
    size = jax.device_count()
    return [cases[start : start + size] for start in range(0, len(cases), size)]


def _completed(study: Study, case: Case, outcome: RequestResult, succeeded: bool) -> RequestResult:
    """With its test loss, or as a failure."""
    q, n_test = outcome.posterior, len(study.test.y)
    if q and succeeded and np.isfinite(outcome.kl) and case.retraining.fit.status == Status.OK:
        q, rng = outcome.distribution or q, np.random.default_rng(0)
        loss = expected_loss(study.full.model, q, study.test, rng).value if n_test else 0.0
    else:
        loss, lost = np.inf, np.full_like(outcome.conditional, np.inf)
        outcome = outcome._replace(kl=np.inf, marginal=np.inf, conditional=lost)
        outcome = outcome._replace(posterior=None, distribution=None)
    return outcome._replace(test_loss=loss / n_test if n_test else None)


def summarise_outcomes(cases: Sequence[Case], outcomes: Sequence[RequestResult]) -> MethodRow:
    """Returns a method's row of the report, over all cases and for each kind of request."""
    kls = np.array([outcome.kl for outcome in outcomes])
    kinds = np.array([case.kind for case in cases])
    losses = [outcome.test_loss for outcome in outcomes if outcome.test_loss is not None]
    return {
        **summary("kl", kls),
        "kl_kind": "exact" if outcomes[0].exact else "estimate",
        "marginal": spread([outcome.marginal for outcome in outcomes]),
        "conditional": spread(np.concatenate([outcome.conditional for outcome in outcomes])),
        "by_kind": {
            str(kind): {**spread(own := kls[kinds == kind]), "failed": int(np.isinf(own).sum())}
            for kind in dict.fromkeys(kinds)
        },
        "test_loss": float(np.median(losses)) if losses else None,
        # The first request also pays for compilation, which the median leaves out.
        "seconds": float(np.median([outcome.seconds for outcome in outcomes])),
    }


@compiled(1)
def kl_over_draws(
    method: Unlearner,
    model: Family,
    statistic: State,
    requests: list[Request],
    fitted: Gaussian,
    noise: Vectors,
    reference: Gaussian,
) -> OverDraws:
    """Estimates the marginal and conditional KLs of a method that reads the learned draw W_l.

    With U the unlearned distribution, q_D the fit and p_r the refit, they are

        (4) KL(E_{W_l} U(. | W_l) || p_r)    and    (5) E_{W_l} KL(U(. | W_l) || p_r).

    A deterministic map f has (5) infinite, and (4) = E[log q_D(W_l) - log det f' - log p_r(f)].
    That needs f to be invertible, so a determinant that is not positive counts as a failure.

    Otherwise (4) = (5) - I(W; W_l). The information is at least that of a Gaussian with the same
    covariances, so the estimate errs upwards. It is exact if the method is affine in W_l.

    Args:
        method, model: The unlearner and the likelihood.
        statistic: T(D) before the request.
        requests: The request's parts, in order.
        fitted: The fit q_D.
        noise: Standard normal draws whose first two moments are exact.
        reference: The refit p_r.

    Returns:
        The estimate of (4), the term of (5) at each draw, and the marginal's moments.

    References:
        Jose and Simeone (2021), A Unified PAC-Bayesian Framework for Machine Unlearning via
        Information Risk Minimization, equations (4) and (5).
    """
    draws = fitted.draws(noise)
    conditional: Float[Array, " draw"]

    def run(draw: Vector) -> tuple[State, Info]:
        state = replace(statistic, draw=draw)
        for request in requests:
            state, info = serve(model, method, state, request)
        return state, info

    if method.moves_draws(statistic.rung):

        def learned(draw: Vector) -> tuple[Vector, tuple[State, Info]]:
            state, info = run(draw)
            return state.learned, (state, info)

        def moved(draw: Vector) -> tuple[Vector, Scalar]:
            jacobian, (state, info) = jax.jacfwd(learned, has_aux=True)(draw)
            sign, log_det = jnp.linalg.slogdet(jacobian)
            valid = (sign > 0) & (info.status == Status.OK)
            return state.learned, jnp.where(valid, log_det, -jnp.inf)

        points, log_dets = jax.lax.map(moved, draws, batch_size=4)
        marginal = jnp.mean(fitted.log_density(draws) - log_dets - reference.log_density(points))
        conditional, covariance = jnp.full(len(draws), jnp.inf), _covariance(points)
    else:
        outputs = jax.lax.map(lambda draw: run(draw)[1].posterior, draws, batch_size=16)
        conditional = jax.vmap(lambda q: kl_divergence(q, reference))(outputs)
        points = outputs.mean
        covariance = _covariance(points) + jax.vmap(lambda q: q.covariance)(outputs).mean(0)
        explained = points.T @ noise / len(noise)
        residual = covariance - explained @ explained.T
        information = (jnp.linalg.slogdet(covariance)[1] - jnp.linalg.slogdet(residual)[1]) / 2
        marginal = jnp.mean(conditional) - information
    marginal = jnp.where(jnp.isfinite(marginal), jnp.maximum(marginal, 0.0), jnp.inf)
    return OverDraws(marginal, conditional, Gaussian(points.mean(0), jnp.linalg.inv(covariance)))


def _covariance(points: Vectors) -> jax.Array:
    return jnp.atleast_2d(jnp.cov(points, rowvar=False, bias=True))

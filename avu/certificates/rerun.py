"""Certificates of the KL to a refit, which is the same learner run again on the retained rows."""

from collections.abc import Sequence
from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
from scipy.stats import binom

from avu.certificates.certificate import ONE_RELEASE, RERUN, Certificate, Retraining, attacker_limit
from avu.certificates.exact_posterior import log_concave_bound
from avu.certificates.monte_carlo import Unlearned, divergence
from avu.core.arrays import Scalar, Status, Vector
from avu.core.compilation import compiled
from avu.core.gaussian import Gaussian, kl_divergence
from avu.core.rows import Rows
from avu.learners.variational import Variational, descend, free_energy
from avu.models.family import Family

# Chosen by hand: the passes of the closer estimate, and the share of future requests to cover.
_MORE_PASSES, _COVERAGE = 8, 0.95


def distance_certificates(
    method: str, q: Gaussian, retraining: Retraining, rng: np.random.Generator, confidence: float
) -> list[Certificate]:
    """Computes the standard certificates of one unlearned Gaussian.

    Args:
        method, q: The unlearning method's name, and its result.
        retraining: The retained rows, and the refit to them.
        rng, confidence: For `log_concave_bound`.

    Returns:
        In order: the exact KL to the refit, the limit that it puts on an attacker, its estimates
        from one pass and from eight, and the bound on the KL to the exact posterior.
    """
    exact = kl_to_refit(method, q, retraining)
    estimates = [kl_from_gradient(method, q, retraining, passes) for passes in (1, _MORE_PASSES)]
    estimates = [replace(estimate, measured=exact.value) for estimate in estimates]
    bound = log_concave_bound(method, q, retraining, rng, confidence)
    return [exact, attacker_limit(exact), *estimates, bound]


def kl_to_refit(
    method: str, q: Unlearned, retraining: Retraining, refit: Unlearned | None = None
) -> Certificate:
    """Certifies KL(q || refit): exactly for two Gaussians, and otherwise by an estimate.

    Args:
        method, q: The unlearning method's name, and its result.
        retraining: It holds the refit. If that did not converge, the figure is withheld.
        refit: What to compare with in place of the refit's Gaussian, such as the refit's flow.

    References:
        Jose and Simeone (2021), A unified PAC-Bayesian framework for machine unlearning via
        information risk minimization, equations (4) and (5), which agree if q ignores W_l.
    """
    needs = ("the refit converged",)
    certificate = Certificate("kl_to_refit", method, "exact", RERUN, assumptions=needs)
    if retraining.fit.status != Status.OK:
        return certificate.withhold("the refit did not converge")
    refit = retraining.fit.posterior if refit is None else refit
    kl, error = divergence(q, refit, np.random.default_rng(0))
    if error is not None:
        certificate = replace(certificate, kind="estimate", standard_error=error)
    return certificate.at(kl)


def kl_from_gradient(
    method: str, q: Gaussian, retraining: Retraining, passes: int = 1
) -> Certificate:
    """Estimates the KL to a refit from a few passes over the retained rows, without refitting.

    The estimate is KL(q || q'), where q' is `passes` natural-gradient steps from q. For one pass it
    is half the squared natural-gradient norm to leading order, and exact for a conjugate model. One
    pass omits the coupling of mean and covariance, which more passes add.

    Args:
        method, q: The unlearning method's name, and its result.
        retraining: The retained rows, with their model, learner and prior. Its fit is not used.
        passes: How many times to read the rows.

    Returns:
        An estimate, which assumes that the KL is below about 0.1.
    """
    model, learner, prior, rows, _ = retraining
    name = "kl_one_pass" if passes == 1 else f"kl_{passes}_passes"
    needs = ("the KL is below about 0.1",)
    certificate = Certificate(name, method, "estimate", RERUN, assumptions=needs)
    return certificate.at(float(_kl_after_passes(model, learner.smoothing, prior, rows, q, passes)))


@compiled(0, 1)
def _kl_after_passes(
    model: Family, smoothing: float, prior: Gaussian, rows: Rows, q: Gaussian, passes: int
) -> Scalar:
    near, energy, *_ = descend(
        lambda at: free_energy(model, prior, rows, at, smoothing), q, Variational(0.0, passes)
    )
    precision = near.precision + energy.excess
    move = jax.scipy.linalg.cho_solve((jnp.linalg.cholesky(precision), True), energy.gradient)
    return kl_divergence(q, Gaussian(near.mean - move, precision))


def future_request_bound(
    method: str, kls: Sequence[float], requests: str, confidence: float
) -> Certificate:
    """Bounds the KL of 95% of future requests, from the KLs of a sample of requests.

    The k-th smallest of N independent KLs lies above their distribution's 95th percentile with the
    probability P(Binomial(N, 0.95) < k). The least k for which that reaches `confidence` is used.

    Args:
        method: The unlearning method's name.
        kls: The KL to a refit for each request. One that failed must be given as infinity.
        requests: Words that say how the requests were drawn, for the certificate's scope.
        confidence: The probability with which the bound must hold.

    Returns:
        The bound. It is withheld if the requests are too few: a confidence of 95% needs 59.

    References:
        Wilks (1941), Determination of sample sizes for setting tolerance limits.
    """
    scope = f"{_COVERAGE:.0%} of future {requests}, each the first on this fit"
    unused = "these requests were not used to choose a checkpoint or a sweep's winner"
    needs = "future requests are drawn as these were", unused
    certificate = Certificate("kl_future_request", method, "bound", RERUN, scope=scope)
    certificate = replace(certificate, confidence=confidence, assumptions=needs)
    rank = int(binom.ppf(confidence, len(kls), _COVERAGE)) + 1
    if rank > len(kls):
        needed = int(np.ceil(np.log1p(-confidence) / np.log(_COVERAGE)))
        return certificate.withhold(f"it needs {needed} requests, and there are {len(kls)}")
    return certificate.at(np.sort(kls)[rank - 1], rank=rank, requests=len(kls))


def point_certificates(
    error: float, gap: Vector, noise: float | None, kl_bound: float
) -> tuple[Certificate, ...]:
    """Describes how far a point is from its refit, and what one noisy release of it shows.

    A release is N(point, noise^2 I), so its KL to a refit's release is |gap|^2 / (2 noise^2).

    Args:
        error: Half the squared distance to the refit, in the refit's Hessian.
        gap: The point less the refit.
        noise: The standard deviation of a release, or None if the model makes none.
        kl_bound: The bound on that KL which was proved without the retained rows.

    Returns:
        The error of the point. With a noise, the KL, an attacker's limit and the bound follow.
    """
    half_square = "half the squared distance to the refit, in the refit's Hessian"
    of_point = Certificate("error_of_point", "this model", "exact", RERUN, half_square).at(error)
    if not noise:
        return (of_point,)
    kl = Certificate("kl_to_refit", "this model", "exact", RERUN, scope=ONE_RELEASE)
    kl = kl.at(float(gap @ gap) / noise**2 / 2)
    bound = replace(kl, name="kl_bound", kind="bound", confidence=1.0, measured=kl.value)
    return of_point, kl, attacker_limit(kl), bound.at(kl_bound)

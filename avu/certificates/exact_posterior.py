"""Certificates of the KL from an unlearned model q to the retained rows' exact posterior.

That posterior's normaliser is unknown. So the KL is estimated by importance sampling, bounded under
log-concavity, or bracketed with NUTS draws. D is all the rows, D_e the erased ones and D_r the
rest. The argument `method` is always the name of the unlearning method that is judged.
"""

from dataclasses import replace
from typing import NamedTuple, TypeAlias

import numpy as np
from jaxtyping import Float
from scipy.stats import multivariate_t

from avu.certificates.certificate import EXACT_POSTERIOR, Certificate, Kind, Retraining
from avu.certificates.monte_carlo import (
    DRAWS,
    Average,
    Unlearned,
    draws_of,
    expected_loss,
    log_density_of,
)
from avu.core.arrays import Array, Matrix, Vectors
from avu.core.averages import MAX_PARETO_K, log_of_mean, smooth
from avu.core.gaussian import Gaussian
from avu.core.rows import Rows
from avu.learners.nuts import Chains
from avu.learners.variational import Conjugate, free_energy
from avu.models.family import BoundedCurvature
from avu.models.model import PerDraw, log_joint_gradients, log_joints

ByChain: TypeAlias = Float[Array, "chain draw"]
# Chosen by hand: the most draws for an average.
_DRAWS = 20_000


class LogMean(NamedTuple):
    """The log of a mean of importance weights, its standard error, and the weights' Pareto k."""

    value: float
    standard_error: float
    pareto_k: float


def log_mean_exp(log_weights: PerDraw) -> LogMean:
    """Returns the log of the mean of independent weights, given their logs, with diagnostics.

    The mean is of the raw weights. Pareto smoothing only supplies k.
    """
    value = log_of_mean(log_weights)
    error = np.exp(log_weights - value).std() / np.sqrt(len(log_weights))
    if not np.isfinite(value):
        return LogMean(value, np.inf, np.inf)
    return LogMean(value, float(error), smooth(log_weights).pareto_k)


def log_evidence(fitted: Retraining, rng: np.random.Generator) -> LogMean:
    """Computes the log marginal likelihood log p(rows) of a fit's rows.

    It is exact for a conjugate model. Otherwise it is estimated by importance sampling from a
    Student t around the fit. Averaging 1 / p(D_e | W) over the full posterior instead would
    overstate p(D_e | D_r), and so understate every KL.

    Args:
        fitted: The rows, which may be all or only the retained ones, and the fit to them.
        rng: For the proposal's draws.
    """
    model, _, prior, rows, fit = fitted
    if model.quadratic:
        exact = Conjugate().fit(model, prior, rows).posterior
        return LogMean(-float(free_energy(model, prior, rows, exact).value), 0.0, -np.inf)
    proposal = multivariate_t(np.zeros(prior.mean.size), df=max(8, prior.mean.size // 2))
    noise = proposal.rvs(_DRAWS, random_state=rng).reshape(_DRAWS, -1)
    log_jacobian = np.linalg.slogdet(fit.posterior.precision)[1] / 2
    joint = np.asarray(log_joints(model, prior, rows, fit.posterior.draws(noise)))
    return log_mean_exp(joint - proposal.logpdf(noise) - log_jacobian)


def information_loss(
    method: str,
    q: Unlearned,
    retraining: Retraining,
    erased: Rows,
    full: LogMean,
    retained: LogMean,
) -> Certificate:
    """Certifies the information that a deletion loses, which is its KL to the exact posterior.

        Delta[q] = E_q log p(D_e|W) + KL(q || p(W|D)) - log p(D_e|D_r) = KL(q || p(W|D_r))

    The first term is the forgetting term and the second the regularising term. Their sum is the
    evidence upper bound (EUBO). Delta is zero only at the optimal deletion rule.

    Args:
        method, q: The unlearning method's name, and its result.
        retraining: The retained rows, with their model and prior.
        erased: D_e.
        full, retained: log p(D) and log p(D_r), from `log_evidence`.

    Returns:
        Delta with its three terms. It is exact for a Gaussian q in a conjugate model, and otherwise
        an estimate. It is withheld if the weights behind either evidence have a heavy tail.

    References:
        Optimal information deletion and Bayes' theorem, equation (5).
    """
    model, _, prior, rows, _ = retraining
    gaussian, rng = isinstance(q, Gaussian), np.random.default_rng(0)
    kind: Kind = "exact" if model.quadratic and gaussian else "estimate"
    needs = "rows are independent given the parameters", f"Pareto k is below {MAX_PARETO_K}"
    certificate = Certificate("information_loss", method, kind, EXACT_POSTERIOR, assumptions=needs)
    tail = np.max([full.pareto_k, retained.pareto_k])
    if not tail < MAX_PARETO_K:
        return certificate.withhold(f"the evidence's importance weights have Pareto k = {tail:.2f}")
    if gaussian:
        energy, error = Average(float(free_energy(model, prior, rows, q).value))
    else:
        energy, error = Average.of(-_log_weights(q, retraining, rng, DRAWS))
    forgetting = -expected_loss(model, q, erased, rng).value
    error = float(np.hypot(error or 0.0, retained.standard_error))
    return replace(certificate, standard_error=error).at(
        energy + retained.value,
        forgetting=forgetting,
        regularising=energy - forgetting + full.value,
        log_predictive=full.value - retained.value,
    )


def log_concave_bound(
    method: str, q: Gaussian, retraining: Retraining, rng: np.random.Generator, confidence: float
) -> Certificate:
    """Bounds KL(q || p) for a log-concave retained posterior p, without its normaliser.

    If the Hessian of -log p is everywhere at least A, the log-Sobolev inequality gives

        KL(q || p) <= E_q |grad log q - grad log p|^2 / 2,    in the norm of A^-1.

    For a quadratic loss, A is the Hessian and the expectation is in closed form. Otherwise A is the
    prior's precision, and an average of N draws would be only an estimate. But the integrand's root
    is Lipschitz, with a constant c that the likelihood's largest curvature gives. So by Gaussian
    concentration, with probability 1 - delta, the expectation's root exceeds the average's by at
    most c (1 + sqrt(2 log(1 / delta))) / sqrt(N).

    Args:
        method, q: The unlearning method's name, and its result.
        retraining: The retained rows, with their model and prior.
        rng: For the draws of q.
        confidence: 1 - delta.

    Returns:
        The bound, which is often loose. It is withheld unless the likelihood is log-concave and its
        curvature is bounded.

    References:
        Bakry and Emery (1985), Diffusions hypercontractives.
    """
    model, _, prior, rows, _ = retraining
    needs = "the likelihood is log-concave", "its curvature is bounded"
    certificate = Certificate(
        "kl_log_concave", method, "bound", EXACT_POSTERIOR, confidence=confidence, assumptions=needs
    )
    if not model.log_concave:
        return certificate.withhold(f"the {model.name} likelihood is not log-concave")
    if not np.isfinite(q.log_normaliser + q.mean.sum()):
        return certificate.at(np.inf)
    root = np.linalg.inv(np.linalg.cholesky(q.precision)).T
    if model.quadratic:
        energy = free_energy(model, prior, rows, q)
        metric: Matrix = np.linalg.inv(np.linalg.cholesky(energy.excess + q.precision))
        of_mean, of_spread = metric @ energy.gradient, metric @ energy.excess @ root
        fisher = (of_mean**2).sum() + (of_spread**2).sum()
        return replace(certificate, confidence=1.0).at(float(fisher) / 2)
    if not isinstance(model, BoundedCurvature):
        return certificate.withhold(f"the {model.name} likelihood's curvature is not bounded")

    ceiling = model.curvature_ceiling(rows)
    metric = np.linalg.inv(np.linalg.cholesky(prior.precision))
    # The loss's Hessian is ceiling / 2, give or take as much again.
    centre = np.linalg.norm(metric @ (prior.precision + ceiling / 2 - q.precision) @ root, 2)
    in_metric = np.linalg.norm(metric @ ceiling @ metric.T, 2)
    swing = np.sqrt(in_metric * np.linalg.norm(root.T @ ceiling @ root, 2))
    count = int(np.clip(2e7 / len(rows.y), 32, _DRAWS))
    moves = rng.standard_normal((count, q.mean.size)) @ root.T
    slopes = np.asarray(log_joint_gradients(model, prior, rows, q.mean + moves))
    average = (((slopes + moves @ q.precision) @ metric.T) ** 2).sum(1).mean()
    margin = (centre + swing / 2) * (1 + np.sqrt(-2 * np.log1p(-confidence))) / np.sqrt(count)
    return certificate.at((np.sqrt(average) + margin) ** 2 / 2, without_sampling_margin=average / 2)


def kl_bracket(
    method: str,
    q: Unlearned | None,
    retraining: Retraining,
    chains: Chains,
    rng: np.random.Generator,
    n_draws: int = DRAWS,
) -> list[Certificate]:
    """Estimates a distribution's KL to the retained posterior p, from below and from above.

    With w = p(W, D_r) / q(W), neither end needs the normaliser of p:

        lower:  log mean_q w - mean_q log w,    too low on average, by Jensen's inequality
        upper:  mean_p log w - mean_q log w  =  KL(q || p) + KL(p || q)

    Args:
        method, q: The unlearning method's name, and its result, which is None after a failure.
        retraining: The retained rows, with their model and prior.
        chains: Draws of p.
        rng, n_draws: For the draws of q.

    Returns:
        The lower and the upper end, with standard errors. The upper is withheld if the chains did
        not converge. Both are infinite after a failure.
    """
    both_ways = "KL(unlearned || reference) + KL(reference || unlearned)"
    lower = Certificate("kl_bracket_lower", method, "estimate", EXACT_POSTERIOR)
    upper = Certificate("kl_bracket_upper", method, "estimate", EXACT_POSTERIOR, both_ways)
    upper = replace(upper, assumptions=("NUTS converged",))
    under_q = np.full(1, np.nan) if q is None else _log_weights(q, retraining, rng, n_draws)
    if not np.isfinite(under_q).all():
        return [lower.at(np.inf), upper.at(np.inf)]
    log_mean, average = log_of_mean(under_q), Average.of(under_q)
    error = Average.of(np.exp(under_q - log_mean) - under_q).standard_error
    lower = replace(lower.at(log_mean - average.value), standard_error=error)
    if chains.problem:
        return [lower, upper.withhold(chains.problem)]
    under_p = _log_weights_at(q, retraining, np.concatenate(chains.draws))
    if not np.isfinite(under_p).all():
        return [lower, upper.at(np.inf)]
    errors = average.standard_error or 0.0, _error_of_mean(under_p.reshape(len(chains.draws), -1))
    upper = upper.at(float(under_p.mean()) - average.value)
    return [lower, replace(upper, standard_error=float(np.hypot(*errors)))]


def _log_weights(
    q: Unlearned, retraining: Retraining, rng: np.random.Generator, count: int
) -> np.ndarray:
    """Gives log p(W, D_r) - log q(W) at fresh draws of q."""
    return _log_weights_at(q, retraining, draws_of(q, rng, count))


def _log_weights_at(q: Unlearned, retraining: Retraining, points: Vectors) -> np.ndarray:
    model, _, prior, rows, _ = retraining
    return np.asarray(log_joints(model, prior, rows, points)) - log_density_of(q, points)


def _error_of_mean(chains: ByChain) -> float:
    from numpyro.diagnostics import effective_sample_size  # slow to import

    spread = chains.std()
    return float(spread / np.sqrt(effective_sample_size(chains))) if spread > 1e-14 else 0.0

"""Averages of importance weights, with a check on their tail."""

from typing import NamedTuple

import numpy as np
from scipy.stats import multivariate_t

from avu.certificates.certificate import Retraining
from avu.learners.conjugate import Conjugate
from avu.learners.free_energy import free_energy
from avu.models.densities import log_joints
from avu.values.pareto import log_of_mean, smooth
from avu.values.precision import Array


class LogMean(NamedTuple):
    value: float
    standard_error: float
    pareto_k: float


def log_mean_exp(log_weights: Array) -> LogMean:
    value = log_of_mean(log_weights)
    error = np.exp(log_weights - value).std() / np.sqrt(len(log_weights))
    if not np.isfinite(value):
        return LogMean(float(value), np.inf, np.inf)
    return LogMean(float(value), float(error), smooth(log_weights).pareto_k)


def log_evidence(fitted: Retraining, rng: np.random.Generator, count: int = 20_000) -> LogMean:
    """log p(rows): exact for a conjugate model, else by importance sampling around the fit.

    The proposal has Student tails. Averaging 1 / p(D_e|W) over the full posterior instead
    would overstate p(D_e|D_r), and so understate every KL.
    """
    model, _, prior, rows, fit = fitted
    if model.quadratic:
        exact = Conjugate().fit(model, prior, rows).posterior
        return LogMean(-float(free_energy(model, prior, rows, exact).value), 0.0, -np.inf)
    proposal = multivariate_t(np.zeros(prior.mean.size), df=max(8, prior.mean.size // 2))
    noise = proposal.rvs(count, random_state=rng).reshape(count, -1)
    log_jacobian = np.linalg.slogdet(fit.posterior.precision)[1] / 2
    joint = np.asarray(log_joints(model, prior, rows, fit.posterior.draws(noise)))
    return log_mean_exp(joint - proposal.logpdf(noise) - log_jacobian)

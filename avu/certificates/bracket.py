"""KL to the exact posterior, between two Monte Carlo estimates."""

from dataclasses import replace

import numpy as np

from avu.certificates.certificate import EXACT_POSTERIOR, Certificate, Retraining
from avu.learners.nuts import Chains
from avu.models.densities import log_joints
from avu.values.gaussian import Gaussian
from avu.values.pareto import log_of_mean
from avu.values.precision import Array


def kl_bracket(
    method: str, q: Gaussian, retraining: Retraining, chains: Chains, rng: np.random.Generator
) -> list[Certificate]:
    if chains.problem:
        return [end.withhold(chains.problem) for end in blank_ends(method)]

    def log_weights(draws: Array) -> Array:
        return np.asarray(
            log_joints(retraining.model, retraining.prior, retraining.rows, draws)
            - q.log_density(draws)
        )

    exact = chains.draws.reshape(-1, q.mean.size)
    under_q = log_weights(q.draws(rng.standard_normal(exact.shape)))
    return bracket_ends(
        method, *(part.reshape(len(chains.draws), -1) for part in (under_q, log_weights(exact)))
    )


def blank_ends(method: str) -> list[Certificate]:
    lower = Certificate("kl_bracket_lower", method, "estimate", EXACT_POSTERIOR)
    upper = replace(
        lower,
        name="kl_bracket_upper",
        direction="KL(unlearned || reference) + KL(reference || unlearned)",
        assumptions=("NUTS converged",),
    )
    return [lower, upper]


def bracket_ends(method: str, under_q: Array, under_p: Array) -> list[Certificate]:
    """From log w = log p(W, D_r) / q(W), shaped (chain, draw). No normaliser is needed:

    lower end:  log mean_q w - mean_q log w, which is too low on average, by Jensen's inequality
    upper end:  KL(q || p) + KL(p || q) = mean_p log w - mean_q log w
    """
    lower, upper = blank_ends(method)
    if not np.isfinite(under_q.sum() + under_p.sum()):
        return [lower.at(np.inf), upper.at(np.inf)]
    log_mean = log_of_mean(under_q)
    lower_error = _error_of_mean(np.exp(under_q - log_mean) - under_q)
    upper_error = np.hypot(_error_of_mean(under_q), _error_of_mean(under_p))
    return [
        replace(lower.at(log_mean - under_q.mean()), standard_error=lower_error),
        replace(upper.at(under_p.mean() - under_q.mean()), standard_error=float(upper_error)),
    ]


def _error_of_mean(chains: Array) -> float:
    from numpyro.diagnostics import effective_sample_size

    spread = chains.std()
    return float(spread / np.sqrt(effective_sample_size(chains))) if spread > 1e-14 else 0.0

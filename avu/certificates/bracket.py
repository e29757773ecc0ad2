"""KL to the exact posterior, between two Monte Carlo estimates."""

from dataclasses import replace

import numpy as np
from scipy.special import logsumexp

from avu.certificates.certificate import EXACT_POSTERIOR, Certificate, Retraining
from avu.learners.nuts import Chains
from avu.models.densities import log_joints
from avu.values.gaussian import Gaussian
from avu.values.precision import Array


def kl_bracket(
    method: str, q: Gaussian, retraining: Retraining, chains: Chains, rng: np.random.Generator
) -> list[Certificate]:
    """With w = p(W, D_r) / q(W), so that no normaliser is needed:

    lower end:  log mean_q w - mean_q log w, which is too low on average, by Jensen's inequality
    upper end:  KL(q || p) + KL(p || q) = mean_p log w - mean_q log w
    """
    from numpyro.diagnostics import effective_sample_size

    lower = Certificate("kl_bracket_lower", method, "estimate", EXACT_POSTERIOR)
    upper = replace(
        lower,
        name="kl_bracket_upper",
        direction="KL(unlearned || reference) + KL(reference || unlearned)",
        assumptions=("NUTS converged",),
    )
    if chains.problem:
        return [end.withhold(chains.problem) for end in (lower, upper)]

    def log_weights(draws: Array) -> Array:
        return np.asarray(
            log_joints(retraining.model, retraining.prior, retraining.rows, draws)
            - q.log_density(draws)
        )

    exact = chains.draws.reshape(-1, q.mean.size)
    under_q, under_p = log_weights(q.draws(rng.standard_normal(exact.shape))), log_weights(exact)
    log_mean = logsumexp(under_q) - np.log(len(exact))
    lower_error = np.std(np.exp(under_q - log_mean) - under_q) / np.sqrt(len(exact))
    effective = (
        effective_sample_size(under_p.reshape(len(chains.draws), -1)) if under_p.std() > 0 else 1
    )
    upper_error = np.sqrt(under_q.var() / len(exact) + under_p.var() / effective)
    return [
        replace(lower.at(log_mean - under_q.mean()), standard_error=float(lower_error)),
        replace(upper.at(under_p.mean() - under_q.mean()), standard_error=float(upper_error)),
    ]

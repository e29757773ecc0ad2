"""The strongest attack on one draw, beside the limit that the KL sets for it."""

import numpy as np

from avu.certificates.attacker import advantage_limit
from avu.certificates.rerun import compiled_kl
from avu.values.gaussian import Gaussian


def best_attack(
    q: Gaussian, refit: Gaussian, rng: np.random.Generator, count: int = 20_000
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

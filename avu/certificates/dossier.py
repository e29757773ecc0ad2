"""The certificates that one Gaussian result can be given, for evaluation and for `certify`."""

from dataclasses import replace

import numpy as np

from avu.certificates.attacker import attacker_limit
from avu.certificates.certificate import Certificate, Retraining
from avu.certificates.log_concave import log_concave_bound
from avu.certificates.rerun import kl_from_gradient, kl_to_refit
from avu.values.gaussian import Gaussian

_MORE_PASSES = 8


def distance_certificates(
    method: str, q: Gaussian, retraining: Retraining, rng: np.random.Generator, confidence: float
) -> list[Certificate]:
    """The exact KL to the refit comes first."""
    exact = kl_to_refit(method, q, retraining)
    estimates = [kl_from_gradient(method, q, retraining, passes) for passes in (1, _MORE_PASSES)]
    return [
        exact,
        attacker_limit(exact),
        *(replace(estimate, measured=exact.value) for estimate in estimates),
        log_concave_bound(method, q, retraining, rng, confidence),
    ]

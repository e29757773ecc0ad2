"""A bound on the KL of a request that has not arrived yet."""

from collections.abc import Sequence

import numpy as np
from scipy.stats import binom

from avu.certificates.certificate import RERUN, Certificate


def future_request_bound(
    method: str, kls: Sequence[float], requests: str, confidence: float, coverage: float = 0.95
) -> Certificate:
    """The k-th smallest of N independent KLs, for the least k with P(Binomial(N, coverage) < k)
    at least `confidence`, lies above the `coverage` quantile with that confidence (Wilks 1941).

    A failed request enters as infinity.
    """
    certificate = Certificate(
        "kl_future_request",
        method,
        "bound",
        RERUN,
        confidence=confidence,
        scope=f"{coverage:.0%} of future {requests}, each the first on this fit",
        assumptions=(
            "future requests are drawn as these were",
            "these requests were not used to choose a checkpoint or a sweep's winner",
        ),
    )
    rank = int(binom.ppf(confidence, len(kls), coverage)) + 1
    if rank > len(kls):
        needed = int(np.ceil(np.log1p(-confidence) / np.log(coverage)))
        return certificate.withhold(f"it needs {needed} requests, and there are {len(kls)}")
    return certificate.at(np.sort(kls)[rank - 1], rank=rank, requests=len(kls))

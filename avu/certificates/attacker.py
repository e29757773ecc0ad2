"""What a KL means for someone who tries to tell unlearning from retraining."""

import math
from dataclasses import replace

from avu.certificates.certificate import Certificate


def advantage_limit(kl: float) -> float:
    """TPR - FPR <= min(sqrt(KL / 2), sqrt(1 - exp(-KL))): Pinsker; Bretagnolle and Huber (1979)."""
    kl = max(kl, 0.0)
    return min(math.sqrt(kl / 2), math.sqrt(-math.expm1(-kl)))


def attacker_limit(kl: Certificate) -> Certificate:
    """Only an exact KL or a bound gives a bound. An estimate gives an estimate."""
    certificate = Certificate(
        "attacker_advantage",
        kl.method,
        "estimate" if kl.kind == "estimate" else "bound",
        kl.reference,
        direction="true-positive rate less false-positive rate",
        scope=kl.scope,
        confidence=1.0 if kl.kind == "exact" else kl.confidence,
        assumptions=(
            *kl.assumptions,
            "the attacker sees one draw of the parameters: not the posterior's mean or covariance, "
            "averaged predictions, the stored statistic or an earlier model",
        ),
    )
    if kl.value is None:
        return replace(certificate, withheld=kl.withheld)
    return certificate.at(advantage_limit(kl.value), vacuous_from=0.99)

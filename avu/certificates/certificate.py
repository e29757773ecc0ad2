"""A figure with what a reader needs in order not to over-read it, and its meaning for attacks."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Literal, NamedTuple

from avu.core.gaussian import Gaussian
from avu.core.rows import Rows
from avu.learners.learner import Fit
from avu.learners.variational import GaussianLearner
from avu.models.family import Family

RERUN, EXACT_POSTERIOR, POPULATION = "learner rerun", "exact posterior", "population"
# The scope of a figure about the noisy point that a model at its mode releases.
ONE_RELEASE = "one release"


@dataclass(frozen=True)
class Certificate:
    """Only the kinds `exact` and `bound` certify anything. An `estimate` may err either way.

    Attributes:
        name, method: Which figure this is, and the unlearning method that it judges.
        reference, direction, scope: What it is measured against, which way, and for which requests.
        value, withheld: The figure; or None, and the assumption that failed.
        confidence, standard_error: The probability that a bound holds; an estimate's error.
        assumptions, terms: What it rests on, and the parts that it was computed from.
        vacuous: Whether it is too large to say anything.
        measured: A direct measurement of what the figure is about, where there is one.
    """

    name: str
    method: str
    kind: Literal["exact", "bound", "estimate"]
    reference: str
    direction: str = "KL(unlearned || reference)"
    scope: str = "this request"
    value: float | None = None
    confidence: float | None = None
    standard_error: float | None = None
    assumptions: tuple[str, ...] = ()
    withheld: str | None = None
    vacuous: bool = False
    measured: float | None = None
    terms: Mapping[str, float] = field(default_factory=dict)

    def withhold(self, reason: str) -> "Certificate":
        """A copy with no value, for this reason."""
        return replace(self, value=None, withheld=reason)

    def at(self, value: float, vacuous_from: float = math.inf, **terms: float) -> "Certificate":
        """A copy with this value and these terms. A NaN counts as infinite."""
        value = math.inf if math.isnan(value) else float(value)
        vacuous = self.kind != "exact" and value >= vacuous_from
        terms = {key: float(term) for key, term in terms.items()}
        return replace(self, value=value, vacuous=vacuous, terms=terms)


class Retraining(NamedTuple):
    """The retained rows and the fit to them. An auditor has this; an unlearner never does."""

    model: Family
    learner: GaussianLearner
    prior: Gaussian
    rows: Rows
    fit: Fit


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

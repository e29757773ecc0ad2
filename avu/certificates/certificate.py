"""The record of one certified figure, and the limit that a KL puts on a membership attack."""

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
Kind = Literal["exact", "bound", "estimate"]


@dataclass(frozen=True)
class Certificate:
    """A figure, with what it measures, what it assumes and how sure it is.

    Attributes:
        name: Which figure this is, such as "kl_to_refit".
        method: The unlearning method that it judges.
        kind: Only "exact" and "bound" certify anything. An "estimate" may err either way.
        reference: What it is measured against: the learner run again, the exact posterior or the
            population.
        direction: The quantity in words, which for a KL includes the order of its arguments.
        scope: The requests, releases or rows that it covers.
        value: The figure, or None if it is withheld.
        confidence: The probability with which a bound holds.
        standard_error: The Monte Carlo error of an estimate.
        assumptions: What it rests on.
        withheld: Why there is no value, or None.
        vacuous: Whether it is too large to say anything.
        measured: A direct measurement of what the figure is about, where there is one.
        terms: The parts that it was computed from, by name.
    """

    name: str
    method: str
    kind: Kind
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
        """Returns a copy that has no value, and gives this reason why."""
        return replace(self, value=None, withheld=reason)

    def at(self, value: float, vacuous_from: float = math.inf, **terms: float) -> "Certificate":
        """Returns a copy with its value filled in.

        Args:
            value: The figure. A NaN counts as infinite.
            vacuous_from: The value from which a bound or an estimate is marked as vacuous.
            terms: The parts that it was computed from. They replace any earlier ones.
        """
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
    """Bounds the advantage of any test between two distributions, given their KL in nats.

        TPR - FPR <= min(sqrt(KL / 2), sqrt(1 - exp(-KL)))

    TPR and FPR are the test's true-positive and false-positive rates on one draw. The first term is
    Pinsker's inequality.

    References:
        Bretagnolle and Huber (1979), Estimation des densites: risque minimax.
    """
    kl = max(kl, 0.0)
    return min(math.sqrt(kl / 2), math.sqrt(-math.expm1(-kl)))


def attacker_limit(kl: Certificate) -> Certificate:
    """Turns a certificate of a KL into one of a membership attack's advantage.

    The attacker sees one draw of the parameters, and tests whether the erased rows were ever used.

    Args:
        kl: A certificate whose value is a KL in nats.

    Returns:
        The certificate of its `advantage_limit`. That is a bound if `kl` is exact or a bound, an
        estimate if `kl` is one, and withheld if `kl` is.
    """
    kind: Kind = "estimate" if kl.kind == "estimate" else "bound"
    confidence = 1.0 if kl.kind == "exact" else kl.confidence
    meaning = "true-positive rate less false-positive rate"
    one_draw = (
        "the attacker sees one draw of the parameters: not the posterior's mean or covariance, "
        "averaged predictions, the stored statistic or an earlier model"
    )
    limit = Certificate("attacker_advantage", kl.method, kind, kl.reference, meaning, kl.scope)
    limit = replace(limit, confidence=confidence, assumptions=(*kl.assumptions, one_draw))
    if kl.value is None:
        return replace(limit, withheld=kl.withheld)
    return limit.at(advantage_limit(kl.value), vacuous_from=0.99)

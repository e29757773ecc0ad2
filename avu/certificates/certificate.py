"""A figure, with everything that a reader needs in order not to over-read it."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Literal, NamedTuple

from avu.learners.base import Fit, Learner
from avu.models.base import Model
from avu.values.gaussian import Gaussian
from avu.values.rows import Rows

RERUN, EXACT_POSTERIOR, POPULATION = "learner rerun", "exact posterior", "population"
FORWARD = "KL(unlearned || reference)"
THIS_REQUEST = "this request"


@dataclass(frozen=True)
class Certificate:
    """Only the kinds `exact` and `bound` certify anything. An `estimate` may err either way.

    If an assumption fails, `value` is None and `withheld` says which. `measured` is a direct
    measurement of what the figure is about, where there is one.
    """

    name: str
    method: str
    kind: Literal["exact", "bound", "estimate"]
    reference: str
    direction: str = FORWARD
    scope: str = THIS_REQUEST
    value: float | None = None
    confidence: float | None = None
    standard_error: float | None = None
    assumptions: tuple[str, ...] = ()
    withheld: str | None = None
    vacuous: bool = False
    measured: float | None = None
    terms: Mapping[str, float] = field(default_factory=dict)

    def withhold(self, reason: str) -> "Certificate":
        return replace(self, value=None, withheld=reason)

    def at(self, value: float, vacuous_from: float = math.inf, **terms: float) -> "Certificate":
        """Fill in the value. One that could not be computed counts as infinite."""
        value = math.inf if math.isnan(value) else float(value)
        vacuous = self.kind != "exact" and value >= vacuous_from
        return replace(
            self,
            value=value,
            vacuous=vacuous,
            terms={key: float(term) for key, term in terms.items()},
        )


class Retraining(NamedTuple):
    """The retained rows and the fit to them. An auditor has this; an unlearner never does."""

    model: Model
    learner: Learner
    prior: Gaussian
    rows: Rows
    fit: Fit

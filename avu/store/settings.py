"""The user's choices for a fit, which a model stores and a refit repeats."""

import math
import numbers
from dataclasses import dataclass
from typing import Any, Self

from avu.core.errors import InputError
from avu.models.coding import INTERCEPT_SCALE
from avu.models.heads import HEADS
from avu.models.linear import Ridge
from avu.store.adopted import Adopted

STATISTICS = ("auto", "gaussian", "sketch", "cubic")
SMALLEST_SCALE, LARGEST_SCALE = 1e-10, 1e10


@dataclass(frozen=True)
class Settings:
    """The arguments of `fit` that a model keeps.

    Attributes:
        model, prior_scale, intercept_scale, standardize, statistic, noise: As for `fit`.
        at_mode: Whether the learner was "mode".
        scales_indicators: Whether standardising also covers columns that hold only 0 and 1.
        adopted: What is kept of the scikit-learn estimator, if the model came from `adopt`.
    """

    model: str
    prior_scale: float
    standardize: bool
    statistic: str
    at_mode: bool = False
    noise: float | None = None
    intercept_scale: float = INTERCEPT_SCALE
    scales_indicators: bool = False
    adopted: Adopted | None = None

    @classmethod
    def of_new_fit(
        cls,
        model: str,
        prior_scale: Any,
        intercept_scale: Any,
        standardize: Any,
        statistic: str,
        at_mode: bool = False,
        noise: Any = None,
    ) -> Self:
        """Makes them from the arguments of `fit`, as a user gave them."""
        if intercept_scale is None:
            intercept_scale = math.inf if at_mode else INTERCEPT_SCALE
        prior_scale, intercept_scale, noise = (
            float(value) if isinstance(value, numbers.Real) else value
            for value in (prior_scale, intercept_scale, noise)
        )
        choices = bool(standardize), statistic, at_mode, noise
        return cls(model, prior_scale, *choices, intercept_scale)

    def __post_init__(self) -> None:
        if not (self.adopted and self.prior_scale == math.inf):  # an estimator with no penalty
            _check_scale("prior_scale", self.prior_scale)
        if not (self.at_mode and self.intercept_scale == math.inf):
            _check_scale("intercept_scale", self.intercept_scale, ", or infinite at the mode")
        if self.statistic not in STATISTICS:
            raise InputError(
                f"unknown statistic {self.statistic!r}; choose from {', '.join(STATISTICS)}"
            )
        if not self.at_mode:
            if self.noise is not None or self.model == Ridge.name:
                raise InputError("noise, and the ridge model, are for learner='mode'")
        elif self.model == "linear":
            raise InputError(
                "learner='mode' cannot fit the noise of a linear model; leave the learner as it "
                "is, or choose --model ridge, which takes the noise to have a variance of 1"
            )
        elif self.model not in HEADS:
            raise InputError(f"learner='mode' fits {', '.join(HEADS)} models, not {self.model}")
        elif self.standardize:
            raise InputError(
                "learner='mode' does not standardise: scales that come from the rows would cost "
                "O(d^3) at each request, and void the proof. Leave standardize out, and divide the "
                "columns by constants that were chosen without these rows"
            )
        elif self.statistic != "auto":
            raise InputError("learner='mode' has a statistic of its own; leave statistic as auto")
        if self.noise is not None and not (isinstance(self.noise, float) and 0 < self.noise < 1e50):
            raise InputError(f"noise must be a positive standard deviation, not {self.noise!r}")
        changing = self.adopted and (self.adopted.follows_rows or self.prior_scale == math.inf)
        if self.noise and (changing or self.model == "poisson"):
            raise InputError(
                "the bound is proved only for a ridge, logistic or softmax model with a fixed "
                "penalty and fixed weights; leave noise out"
            )


def _check_scale(name: str, scale: object, alternative: str = "") -> None:
    if not (isinstance(scale, int | float) and SMALLEST_SCALE <= scale <= LARGEST_SCALE):
        raise InputError(f"{name} must be a number from 1e-10 to 1e10{alternative}, not {scale!r}")

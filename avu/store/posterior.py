"""A stored model's posterior, as a user reads it."""

import functools
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from avu.statistics.curvature import Curvature


@dataclass(frozen=True, eq=False)
class Posterior:
    """The mean and covariance of a fitted model's parameters.

    A regression's are in the units of the raw columns, whether or not the fit standardised them. A
    NumPyro model's are on the unconstrained scale.

    Attributes:
        names: The name of each parameter, in the order of the arrays.
        mean: The posterior mean, or for a model at its mode that point.
        covariance: The posterior covariance, or at the mode the inverse of the Hessian.
    """

    names: list[str]
    mean: NDArray[np.float64]
    covariance: NDArray[np.float64]

    @property
    def sd(self) -> NDArray[np.float64]:
        """Each parameter's standard deviation."""
        return np.sqrt(self.covariance.diagonal())


class WidePosterior(Posterior):
    """A posterior whose covariance can take gigabytes, and so is built when first read."""

    def __init__(self, names: list[str], mean: NDArray[np.float64], curvature: Curvature):
        vars(self).update(names=names, mean=mean, _curvature=curvature)

    @functools.cached_property
    def covariance(self) -> NDArray[np.float64]:
        return vars(self)["_curvature"].covariance

    @property
    def sd(self) -> NDArray[np.float64]:
        return np.sqrt(vars(self)["_curvature"].variances)

    def __repr__(self) -> str:
        return f"<avu posterior of {len(self.names):,} parameters, at its mode>"

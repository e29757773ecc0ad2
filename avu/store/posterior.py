"""A stored model's posterior, as a user reads it."""

import functools
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from avu.statistics.curvature import Curvature


@dataclass(frozen=True, eq=False)
class Posterior:
    """The parameters' mean and covariance: in the raw columns' units, or unconstrained."""

    names: list[str]
    mean: NDArray[np.float64]
    covariance: NDArray[np.float64]


class WidePosterior(Posterior):
    """Its covariance can take gigabytes, so it is made when it is first read."""

    def __init__(self, names: list[str], mean: NDArray[np.float64], curvature: Curvature):
        vars(self).update(names=names, mean=mean, _curvature=curvature)

    @functools.cached_property
    def covariance(self) -> NDArray[np.float64]:
        return vars(self)["_curvature"].covariance

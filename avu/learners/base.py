"""The contract that every learner meets."""

import abc
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

from avu.models.base import Model
from avu.values.compilation import compiled
from avu.values.gaussian import Gaussian
from avu.values.precision import Array
from avu.values.rows import Rows


class Fit(NamedTuple):
    posterior: Gaussian
    status: Array
    n_passes: Array
    squared_gradient_norm: Array


@dataclass(frozen=True)
class Learner(abc.ABC):
    """Retraining is the same call with the erased rows' weights set to zero.

    A subclass is a frozen dataclass, registered as a pytree, that gives `solve`.
    """

    name: ClassVar[str]
    # 1 if derivatives are averaged over the posterior, 0 if they are taken at its mean.
    smoothing: ClassVar[float] = 1.0

    @abc.abstractmethod
    def solve(self, model: Model, prior: Gaussian, rows: Rows, start: Gaussian | None) -> Fit:
        """The fit, as a traceable function."""

    @compiled(1)
    def fit(self, model: Model, prior: Gaussian, rows: Rows, start: Gaussian | None = None) -> Fit:
        return self.solve(model, prior, rows, start)

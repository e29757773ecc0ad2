"""Everything that a stored model knows about its rows: sums, never the rows themselves."""

import functools
from dataclasses import dataclass

import numpy as np

from avu.certificates.drift import Drift
from avu.errors import InputError
from avu.models.base import Model
from avu.models.linear import Linear
from avu.models.logistic import Logistic
from avu.models.poisson import Poisson
from avu.models.softmax import Softmax
from avu.statistics.statistic import Statistic
from avu.stored.sums import ColumnSums
from avu.tables.schema import Schema
from avu.tasks.scaling import rescaled
from avu.values.affine import Scaling
from avu.values.gaussian import Gaussian
from avu.values.precision import Array
from avu.values.rows import Rows

MODELS: dict[str, Model] = {
    model.name: model for model in (Logistic(), Softmax(), Linear(), Poisson())
}
STATISTICS = ("auto", "gaussian", "cubic")


@dataclass(frozen=True)
class Settings:
    model: str
    prior_scale: float
    standardize: bool
    statistic: str

    def __post_init__(self) -> None:
        if not isinstance(self.model, str) or self.model not in MODELS:
            raise InputError(f"unknown model {self.model!r}; choose from {', '.join(MODELS)}")
        if not isinstance(self.prior_scale, int | float) or not 1e-10 <= self.prior_scale <= 1e10:
            raise InputError(
                f"prior_scale must be a number from 1e-10 to 1e10, not {self.prior_scale!r}"
            )
        if self.statistic not in STATISTICS:
            raise InputError(
                f"unknown statistic {self.statistic!r}; choose from {', '.join(STATISTICS)}"
            )


@dataclass(frozen=True)
class Frame:
    """The coordinates of a fit. They follow from the rows that are in it now, and no others."""

    settings: Settings
    schema: Schema
    sums: ColumnSums
    class_counts: tuple[int, ...]

    @property
    def model(self) -> Model:
        return self.schema.sized(MODELS[self.settings.model])

    @property
    def prior(self) -> Gaussian:
        return Gaussian.isotropic(
            self.model.n_parameters(len(self.sums.first) - 1), self.settings.prior_scale
        )

    @functools.cached_property
    def moments(self) -> Scaling:
        return self.sums.moments()

    @property
    def flat(self) -> Array:
        """The columns of x that standardising turns into zeros."""
        constant = self.moments.scale[:-1] == 0
        constant[0] = False
        return constant & self.settings.standardize

    @functools.cached_property
    def scaling(self) -> Scaling:
        scaled = np.full(len(self.sums.first), self.settings.standardize)
        scaled[0], scaled[-1] = False, scaled[-1] and self.model.scales_target
        centre, scale = self.moments
        return Scaling(np.where(scaled, centre, 0.0), np.where(scaled & (scale > 0), scale, 1.0))

    def scaled(self, raw: Rows) -> Rows:
        """Rows that are in the fit, in its coordinates."""
        rows = rescaled(raw, self.scaling)
        return rows._replace(x=rows.x * ~self.flat)

    def require_fittable(self, context: str, remedy: str) -> None:
        if self.sums.n_rows == 0:
            raise InputError(f"{context} no rows; to erase every row, delete the model file")
        for label, count in zip(self.schema.classes or [], self.class_counts, strict=True):
            if count == 0:
                raise InputError(f"{context} no row of the class {label!r}; {remedy}")
        if self.model.scales_target and self.moments.scale[-1] == 0:
            raise InputError(
                f"{context} a constant target {self.schema.target!r}, so its noise cannot be fitted"
            )


def class_counts(schema: Schema, raw: Rows) -> tuple[int, ...]:
    return tuple(int((raw.y == code).sum()) for code in range(len(schema.classes or [])))


@dataclass(frozen=True)
class State:
    frame: Frame
    statistic: Statistic
    drift: Drift

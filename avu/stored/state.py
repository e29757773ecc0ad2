"""Everything that a stored model knows about its rows: sums, never the rows themselves."""

import functools
import operator
import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import TYPE_CHECKING, cast

import numpy as np

from avu.certificates.drift import Drift
from avu.errors import InputError
from avu.models.autoregressive import MAX_ORDER, Autoregressive
from avu.models.base import Model
from avu.models.linear import Linear
from avu.models.logistic import Logistic
from avu.models.poisson import Poisson
from avu.models.softmax import Softmax
from avu.statistics.statistic import Statistic
from avu.stored.sums import ColumnSums
from avu.tables.limits import check_limit
from avu.tables.schema import Schema
from avu.values.affine import Scaling
from avu.values.gaussian import Gaussian
from avu.values.precision import Array
from avu.values.rows import Rows

if TYPE_CHECKING:
    from avu.programs.model import Program

MODELS: dict[str, Model] = {
    model.name: model for model in (Logistic(), Softmax(), Linear(), Poisson())
}
STATISTICS = ("auto", "gaussian", "sketch", "cubic")


def built_in(name: object) -> Model:
    if isinstance(name, str) and name in MODELS:
        return MODELS[name]
    if isinstance(name, str) and (match := re.fullmatch(r"ar([1-9]\d?)", name)):
        check_limit(int(match[1]), MAX_ORDER, "lags", "choose a lower order")
        return Autoregressive(int(match[1]))
    raise InputError(
        f"unknown model {name!r}; choose from {', '.join(MODELS)}, an autoregression such as ar2, "
        "or your own as file.py:name"
    )


@dataclass(frozen=True)
class Settings:
    model: str
    prior_scale: float
    standardize: bool
    statistic: str

    def __post_init__(self) -> None:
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
    own_model: Model | None = None

    @classmethod
    def of(
        cls, settings: Settings, schema: Schema, raw: Iterable[Rows], own_model: Model | None = None
    ) -> "Frame":
        sums, counts = zip(*((ColumnSums.of(r), class_counts(schema, r)) for r in raw), strict=True)
        totals = functools.reduce(operator.add, sums), tuple(map(sum, zip(*counts, strict=True)))
        frame = cls(settings, schema, *totals, own_model)
        frame.require_fittable("the table has", "a fit needs every class")
        return frame

    @functools.cached_property
    def model(self) -> Model:
        return self.own_model or self.schema.sized(built_in(self.settings.model))

    @property
    def program(self) -> "Program | None":
        """The model, if it is a NumPyro function."""
        return None if self.model.built_in else cast("Program", self.model)

    @property
    def n_columns(self) -> int:
        return len(self.sums.first) - 1

    @property
    def names(self) -> list[str]:
        return self.schema.parameter_names(self.model)

    @functools.cached_property
    def prior(self) -> Gaussian:
        return self.model.prior(self.n_columns, self.settings.prior_scale)

    @functools.cached_property
    def moments(self) -> Scaling:
        return self.sums.moments()

    @functools.cached_property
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
        rows = self.scaling.apply(raw)
        rows.x[:, self.flat] = 0.0
        return self.model.arranged(rows, raw)

    def to_raw(self, parameters: Array) -> Array:
        matrix, shift = self.model.reparametrisation(self.scaling.inverse())
        return parameters @ matrix.T + shift

    def require_fittable(self, context: str, remedy: str) -> None:
        if self.sums.n_rows == 0:
            raise InputError(f"{context} no rows; to erase every row, delete the model file")
        for label, count in zip(self.schema.classes or [], self.class_counts, strict=True):
            if count == 0 and self.program is None:
                raise InputError(f"{context} no row of the class {label!r}; {remedy}")
        if self.model.scales_target and self.moments.scale[-1] == 0:
            raise InputError(
                f"{context} a constant target {self.schema.target!r}, so its noise cannot be fitted"
            )


def class_counts(schema: Schema, raw: Rows) -> tuple[int, ...]:
    return tuple(int(np.count_nonzero(raw.y == code)) for code in range(len(schema.classes or [])))


@dataclass(frozen=True)
class State:
    """`draws`, shaped (chain, draw, parameter), are there if the posterior is held as draws."""

    frame: Frame
    statistic: Statistic
    drift: Drift
    draws: Array | None = None

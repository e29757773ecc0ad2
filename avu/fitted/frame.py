"""Everything that a stored model knows about its rows: sums, never the rows themselves."""

import functools
import math
import operator
import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, cast

import numpy as np
from jaxtyping import Bool, Float

from avu.core.arrays import Array, Vectors
from avu.core.gaussian import Gaussian
from avu.core.rows import Affine, Rows, Scaling
from avu.errors import InputError
from avu.learners.nuts import CHAINS
from avu.models.autoregressive import MAX_ORDER, Autoregressive
from avu.models.catalogue import MODELS
from avu.models.linear import Ridge
from avu.models.model import Model
from avu.tables.schema import Schema
from avu.tables.table import check_limit, whole
from avu.unlearners.state import State

if TYPE_CHECKING:
    from avu.models.numpyro_program import Program

Draws = Float[np.ndarray, "chain draw d"]
Mask = Bool[np.ndarray, " k"]

HEADS = ("logistic", "softmax", Ridge.name)
STATISTICS = ("auto", "gaussian", "sketch", "cubic")
# Every float64 is a whole multiple of 2^-1130, the sums' unit. Stored files depend on both figures.
_FRACTION_BITS, _SIGNIFICANT_BITS = 1130, 36
# With these, a sum of products of two digits stays within the 53 bits of a float.
_DIGIT_BITS, _BLOCK = 20, 2**13


def canonical(values: Array) -> np.ndarray:
    """Round to about 11 digits, because CSV readers disagree on the last. Whole numbers stay."""
    mantissa, exponent = np.frexp(values)
    rounded = np.ldexp(np.rint(np.ldexp(mantissa, _SIGNIFICANT_BITS)), exponent - _SIGNIFICANT_BITS)
    return np.where(values == np.rint(values), values, rounded) + 0.0


@dataclass(frozen=True)
class ColumnSums:
    """Sums and sums of squares of each column of x and, last, of the target, as exact integers.

    Subtracting a row from an exact sum leaves no rounding residue of it. It also gives the right
    scale after a huge outlier has gone, and a variance of exactly zero for a constant column.
    """

    first: tuple[int, ...]
    second: tuple[int, ...]

    @classmethod
    def of(cls, rows: Rows) -> "ColumnSums":
        values = np.vstack([rows.x.T, rows.y])
        first, second = np.zeros((2, len(values)), object)
        for start in range(0, len(rows.y), _BLOCK):
            digits, exponents = _digits(canonical(values[:, start : start + _BLOCK]))
            places = np.array([1 << _DIGIT_BITS * k for k in range(digits.shape[1])][::-1], object)
            # A column that needs fewer digits than the others ends in zeros, which may be cut.
            up, down = (
                np.maximum(sign * (exponents + _FRACTION_BITS), 0).astype(object)
                for sign in (1, -1)
            )
            first += (_whole(digits.sum(2)) @ places) << up >> down
            second += (_whole(digits @ digits.mT) @ places @ places) << 2 * up >> 2 * down
        return cls(tuple(first), tuple(second))

    @classmethod
    def counting(cls, rows: Rows, indicators: Mask) -> "ColumnSums":
        """Only of the columns of zeros and ones, which is all that fixed scales need."""
        counts = np.zeros(len(indicators) + 1, int)
        counts[:-1][indicators] = rows.x[:, indicators].sum(0)
        first = tuple(count << _FRACTION_BITS for count in counts.tolist())
        return cls(first, tuple(total << _FRACTION_BITS for total in first))

    def __add__(self, other: "ColumnSums") -> "ColumnSums":
        return self._combined(operator.add, other)

    def __sub__(self, other: "ColumnSums") -> "ColumnSums":
        return self._combined(operator.sub, other)

    def _combined(self, operation: Callable[[int, int], int], other: "ColumnSums") -> "ColumnSums":
        first = map(operation, self.first, other.first)
        return ColumnSums(tuple(first), tuple(map(operation, self.second, other.second)))

    def select(self, columns: Mask) -> "ColumnSums":
        kept = [*np.flatnonzero(columns), -1]
        return ColumnSums(tuple(self.first[i] for i in kept), tuple(self.second[i] for i in kept))

    @property
    def n_rows(self) -> int:
        return self.first[0] >> _FRACTION_BITS

    def moments(self) -> Scaling:
        """Means and population standard deviations. A constant column has a scale of zero."""
        n, unit = self.n_rows, self.first[0]
        squared_unit, pairs = unit**2, zip(self.first, self.second, strict=True)
        scales = [math.sqrt((n * square - total**2) / squared_unit) for total, square in pairs]
        return Scaling(np.array([total / unit for total in self.first]), np.array(scales))


def _digits(values: Float[np.ndarray, "column row"]) -> tuple[np.ndarray, np.ndarray]:
    """Each column as whole digits, shaped (column, digit, row), and its last digit's exponent."""
    exponents, digits = np.frexp(np.abs(values).max(1, keepdims=True))[1], list[np.ndarray]()
    while not digits or values.any():
        exponents = exponents - _DIGIT_BITS
        digits.append(np.rint(np.ldexp(values, -exponents)))
        values = values - np.ldexp(digits[-1], exponents)
    return np.stack(digits, 1), exponents[:, 0]


def _whole(values: np.ndarray) -> np.ndarray:
    return values.astype(np.int64).astype(object)


def built_in(name: object) -> Model:
    if isinstance(name, str) and name in MODELS:
        return MODELS[name]
    if name == Ridge.name:
        return Ridge()
    if isinstance(name, str) and (match := re.fullmatch(r"ar([1-9]\d?)", name)):
        check_limit(int(match[1]), MAX_ORDER, "lags", "choose a lower order")
        return Autoregressive(int(match[1]))
    raise InputError(
        f"unknown model {name!r}; choose from {', '.join(MODELS)}, an autoregression such as ar2, "
        "or your own as file.py:name"
    )


@dataclass(frozen=True)
class Settings:
    """The user's choices, which a refit repeats."""

    model: str
    prior_scale: float
    standardize: bool
    statistic: str
    at_mode: bool = False
    noise: float | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.prior_scale, int | float) or not 1e-10 <= self.prior_scale <= 1e10:
            raise InputError(
                f"prior_scale must be a number from 1e-10 to 1e10, not {self.prior_scale!r}"
            )
        if self.statistic not in STATISTICS:
            raise InputError(
                f"unknown statistic {self.statistic!r}; choose from {', '.join(STATISTICS)}"
            )
        if not self.at_mode:
            if self.noise is not None or self.model == Ridge.name:
                raise InputError("noise, and the ridge model, are for learner='mode'")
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


@dataclass(frozen=True)
class Frame:
    """The coordinates of a fit. They follow from the rows that are in it now, and no others."""

    settings: Settings
    schema: Schema
    sums: ColumnSums
    class_counts: tuple[int, ...]
    own_model: Model | None = None
    # For a NumPyro model: how many rows have each code, by the position of each column of codes.
    tallies: dict[str, tuple[int, ...]] = field(default_factory=dict)

    @classmethod
    def of(
        cls, settings: Settings, schema: Schema, raw: Iterable[Rows], own_model: Model | None = None
    ) -> "Frame":
        model = own_model or built_in(settings.model)
        each = ((_sums(settings, schema, model, rows), _counts(schema, rows)) for rows in raw)
        sums, counts = zip(*each, strict=True)
        totals = functools.reduce(operator.add, sums), tuple(map(sum, zip(*counts, strict=True)))
        frame = cls(settings, schema, *totals, own_model)
        frame = (
            replace(frame, tallies=frame.program.tallies(whole(raw))) if frame.program else frame
        )
        frame.require_fittable("the table has", "a fit needs every class")
        return frame

    def without(self, raw: Rows) -> "Frame":
        """It still has a column for each level that has just lost its last row."""
        counts = tuple(map(operator.sub, self.class_counts, _counts(self.schema, raw)))
        sums = self.sums - _sums(self.settings, self.schema, self.model, raw)
        leaving = self.program.tallies(raw) if self.program else {}
        tallies = {
            k: tuple(map(operator.sub, self.tallies[k], gone)) for k, gone in leaving.items()
        }
        return replace(self, sums=sums, class_counts=counts, tallies=tallies)

    @property
    def empty_groups(self) -> Mask:
        grouping = self.program.layout.grouping if self.program else ()
        return np.equal(self.tallies[str(grouping[0])] if grouping else [], 0)

    @functools.cached_property
    def model(self) -> Model:
        return self.own_model or self.schema.sized(built_in(self.settings.model))

    @property
    def program(self) -> "Program | None":
        """The model, if it is a NumPyro function."""
        return None if self.model.built_in else cast("Program", self.model)

    @property
    def series(self) -> Autoregressive | None:
        """The model, if its rows depend on one another."""
        return self.model if isinstance(self.model, Autoregressive) else None

    @property
    def n_columns(self) -> int:
        return len(self.sums.first) - 1

    @property
    def n_parameters(self) -> int:
        return self.model.n_parameters(self.n_columns)

    @property
    def total_weight(self) -> float:
        return float(self.sums.n_rows)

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
    def flat(self) -> Mask:
        """The columns of x that standardising turns into zeros."""
        constant = np.equal(self.moments.scale[:-1], 0)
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
        return self.series.arranged(rows, raw) if self.series else rows

    @property
    def unscaling(self) -> Affine:
        """The map from the fit's parameters to those of the raw columns."""
        return self.model.reparametrisation(self.scaling.inverse())

    def to_raw(self, parameters: Vectors) -> np.ndarray:
        if self.settings.at_mode:
            return np.asarray(parameters)
        matrix, shift = self.unscaling
        return np.asarray(parameters @ matrix.T + shift)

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


def _sums(settings: Settings, schema: Schema, model: Model, raw: Rows) -> ColumnSums:
    """What is standardised is the part of a target that its offset leaves."""
    if settings.at_mode:
        return ColumnSums.counting(raw, schema.indicators)
    if model.scales_target and raw.offset.any():
        raw = raw._replace(y=canonical(raw.y) - canonical(raw.offset))
    return ColumnSums.of(raw)


def _counts(schema: Schema, raw: Rows) -> tuple[int, ...]:
    return tuple(int(np.count_nonzero(raw.y == code)) for code in range(len(schema.classes or [])))


@dataclass(frozen=True)
class Snapshot:
    """A model at one time. It has `draws` if the posterior is held as draws."""

    frame: Frame
    statistic: State
    draws: Draws | None = None

    @property
    def draws_per_chain(self) -> int:
        """For a new run of NUTS that takes as many draws as there are now."""
        return 0 if self.draws is None else self.draws[..., 0].size // CHAINS

    @property
    def kl_bound(self) -> float:
        return math.inf

    @functools.cached_property
    def kl_estimate(self) -> float:
        assert self.statistic.drift is not None
        return float(self.statistic.drift.kl)

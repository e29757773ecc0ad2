"""The contract that every model meets, and the densities that follow from it."""

from __future__ import annotations

import abc
import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, ClassVar, Literal, NamedTuple, Protocol, runtime_checkable

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Bool, Float

from avu.core.arrays import (
    Array,
    Design,
    Matrices,
    Matrix,
    PerDraw,
    PerRow,
    Positions,
    Scalar,
    Tensor,
    Vector,
    Vectors,
    selected,
)
from avu.core.gaussian import Gaussian
from avu.core.rows import CHUNK, Affine, Rows, Scaling
from avu.errors import InputError
from avu.runtime.compilation import compiled

POINTS = 16
# Wide enough for log odds, and for the log of any amount up to a trillion.
INTERCEPT_SCALE = 10.0


@dataclass(frozen=True)
class Model(abc.ABC):
    """A prior, and a per-row negative log likelihood ("loss"). Instances are static under `jit`.

    A subclass gives `losses` and `expected_loss`. The derivatives then come from automatic
    differentiation, unless it has a faster way. What only some models can do is in the small
    protocols below.
    """

    name: ClassVar[str]
    target: ClassVar[Literal["binary", "classes", "count", "positive", "real"]] = "real"
    log_concave: ClassVar[bool] = False
    quadratic: ClassVar[bool] = False
    # Whether the order of its classes matters.
    ordered: ClassVar[bool] = False
    # Whether standardising a table covers its target.
    scales_target: ClassVar[bool] = False
    # Whether the curvature fades as the parameters grow, which makes the origin a special point.
    saturates: ClassVar[bool] = False
    # False for a user's function, which sets its own prior and reads raw columns.
    built_in: ClassVar[bool] = True
    # False if its code is a user's, which can change without its name changing.
    packaged: ClassVar[bool] = True

    # What a model is.

    def prior(self, n_columns: int, scale: float, intercept_scale: float | None = None) -> Gaussian:
        """The prior, or its Gaussian part if `log_prior` has more to it.

        Args:
            n_columns: The width of the design matrix.
            scale: The standard deviation of each parameter.
            intercept_scale: If given, that of the first coefficient of each linear predictor.
        """
        scales = np.full(self.n_parameters(n_columns), float(scale))
        scales[: self.n_outputs * n_columns : n_columns] = intercept_scale or scale
        return Gaussian(np.zeros(len(scales)), np.diag(1 / scales**2))

    def log_prior(self, prior: Gaussian, parameters: Vector) -> Scalar:
        return prior.log_density(parameters)

    @abc.abstractmethod
    def losses(self, parameters: Vector, rows: Rows) -> PerRow:
        """-log p(row | parameters) for each row, without its weight."""

    @abc.abstractmethod
    def expected_loss(self, mean: Vector, covariance: Matrix, rows: Rows) -> Scalar:
        """The weighted sum of the losses, averaged over N(mean, covariance) without sampling."""

    def targets(self, rows: Rows) -> Any:
        """What a row's loss reads besides its predictors."""
        return rows.y

    @property
    def lineage(self) -> str:
        """Trained weights carry over between models that agree in this."""
        return self.name

    @property
    def ungrouped(self) -> Model:
        """The same densities, without what was found out about them, so that code is shared."""
        return self

    # How its parameters relate to a table.

    @property
    def n_outputs(self) -> int:
        """How many linear predictors each row has."""
        return 1

    @property
    def n_labels(self) -> int:
        """How many classes its target has, if it has any."""
        return max(2, self.n_outputs)

    def with_classes(self, n_classes: int) -> Model:
        """This model for a target with so many classes, where that makes a difference."""
        return self

    def with_trials(self) -> Model:
        """This model for counts of successes, each out of a known number of trials."""
        raise InputError(f"trials belong to the logistic and probit models, not to {self.name}")

    def possible(self, y: PerRow) -> Bool[Array, " n"]:
        """Which targets are in range. Half a unit of slack leaves room for finite differences."""
        lowest = {"real": -np.inf, "positive": 0.0}.get(self.target, -0.5)
        highest = self.n_labels - 0.5 if self.target in ("binary", "classes") else np.inf
        return (y > lowest) & (y < highest)

    def n_parameters(self, n_columns: int) -> int:
        return n_columns * self.n_outputs

    def parameter_names(self, columns: list[str], classes: list[str]) -> list[str]:
        return columns

    def initial_mean(self, rows: Rows) -> Float[jax.Array, " d"]:
        """Where a fit starts."""
        return jnp.zeros(self.n_parameters(rows.x.shape[1]))

    def anchors(self, n_columns: int) -> Vector:
        """A mask of the parameters that move every row's curvature at once: the intercepts."""
        places = np.arange(self.n_parameters(n_columns))
        return ((places % n_columns == 0) & (places < n_columns * self.n_outputs)).astype(float)

    def reparametrisation(self, scaling: Scaling) -> Affine:
        """The map to the parameters that describe the same fit once `scaling` is applied."""
        block = np.diag(scaling.scale[:-1])
        block[0, 1:] = scaling.centre[1:-1]
        matrix, width = np.eye(self.n_parameters(len(block))), len(block)
        for start in range(0, self.n_outputs * width, width):
            matrix[start : start + width, start : start + width] = block
        return Affine(matrix, np.zeros(len(matrix)))

    # Its derivatives, averaged over N(mean, covariance).

    @property
    def chunk(self) -> int:
        """How many rows are summed at once."""
        return CHUNK

    def moments(self, mean: Vector, covariance: Matrix, rows: Rows) -> Moments:
        """Sums over the rows of E[loss], E[gradient] and E[Hessian]."""
        return sum_over_chunks(partial(self.chunk_moments, mean, covariance), rows, self.chunk)

    def higher(self, mean: Vector, covariance: Matrix, rows: Rows) -> Higher:
        """Sums over the rows of T and Q[S]."""

        def of(chunk: Rows) -> Higher:
            at = mean, covariance, chunk
            return Higher(self.chunk_third(*at), self.chunk_fourth_trace(*at))

        return sum_over_chunks(of, rows, self.chunk)

    def with_penalty(self, data: Any, mean: Vector, covariance: Matrix) -> Any:
        """Add to the rows' `Moments` or `Higher` what the prior has beyond its Gaussian part."""
        return data

    def n_third_sums(self, n_columns: int) -> int:
        """How many sums over the rows the third derivative holds that the Hessian does not."""
        return math.comb(self.n_parameters(n_columns) + 2, 3)

    def chunk_moments(self, mean: Vector, covariance: Matrix, rows: Rows) -> Moments:
        value, gradient = jax.value_and_grad(self.expected_loss)(mean, covariance, rows)
        return Moments(value, gradient, jax.hessian(self.expected_loss)(mean, covariance, rows))

    def chunk_third(self, mean: Vector, covariance: Matrix, rows: Rows) -> Tensor:
        return jax.jacfwd(lambda at: self.chunk_moments(at, covariance, rows).hessian)(mean)

    def chunk_fourth_trace(self, mean: Vector, covariance: Matrix, rows: Rows) -> Matrix:
        """By Price's theorem, halving S lowers the Hessian by Q[S] / 4."""
        wide, narrow = (self.chunk_moments(mean, covariance / k, rows).hessian for k in (1, 2))
        return 4 * (wide - narrow)


class Moments(NamedTuple):
    """A loss and its first two derivatives, each averaged over a Gaussian."""

    value: Scalar
    gradient: Vector
    hessian: Matrix


class Higher(NamedTuple):
    """The expected third derivative T, and the fourth summed against the covariance, Q[S].

    This is the dense `ThirdDerivative`, whose protocol explains the methods.
    """

    third: Tensor
    fourth_trace: Matrix

    @property
    def coverage(self) -> float:
        return 1.0

    def opened(self, precision: Matrix, prior: Gaussian) -> Higher:
        return self

    def of_rows(self, model: Model, mean: Vector, covariance: Matrix, rows: Rows) -> Higher:
        return model.higher(mean, covariance, rows)

    def plus(self, other: Higher, sign: float = 1.0) -> Higher:
        return Higher(*(own + sign * part for own, part in zip(self, other, strict=True)))

    def along(self, vectors: Vectors) -> Matrices:
        # T is symmetric, and is quickest read along its rows.
        return jnp.tensordot(vectors, self.third, 1) if vectors.ndim > 1 else self.third @ vectors

    def against(self, matrices: Matrices) -> Vectors:
        return jnp.tensordot(matrices, self.third, 2)

    def settled(self, posterior: Gaussian) -> Higher:
        return self

    def transformed(self, transform: Callable[[Array], Array]) -> Higher:
        return Higher(*map(transform, self))

    def select(self, sources: Positions) -> Higher:
        return self.transformed(lambda part: selected(part, sources))


@runtime_checkable
class Simulates(Protocol):
    """A model that can make up targets, so that a network can be trained for it."""

    def simulate(self, rng: np.random.Generator, scores: Design) -> tuple[PerRow, ...]:
        """Targets, offsets and anything `known`, from `n_outputs` standardised signals."""


@runtime_checkable
class Responds(Protocol):
    """A model whose target's mean is a function of one linear predictor, and not the predictor."""

    def response(self, predictor: PerRow) -> PerRow:
        """E[y | the predictor]."""

    def mean_response(self, mean: PerRow, variance: PerRow) -> PerRow:
        """The same for a predictor that is N(mean, variance)."""


@runtime_checkable
class Classifies(Protocol):
    """A model of more than two classes."""

    def mean_probabilities(self, mean: Vector, covariance: Matrix, rows: Rows) -> Design:
        """Each row's probability of each class, averaged over N(mean, covariance)."""


@runtime_checkable
class BoundedCurvature(Protocol):
    def curvature_ceiling(self, rows: Rows) -> Matrix:
        """A matrix that no Hessian of the summed loss exceeds."""


def sum_over_chunks(total_of: Callable[[Rows], Any], rows: Rows, size: int = CHUNK) -> Any:
    """Keep the temporaries of a long table to the size of one chunk, and skip mere padding."""
    n = len(rows.y)
    if n <= size:
        return total_of(rows)

    def split(part: Array) -> Array:
        part = jnp.pad(part, [(0, -n % size)] + [(0, 0)] * (part.ndim - 1))
        return part.reshape(-1, size, *part.shape[1:])

    # Traced once, for its shapes and for the loop.
    total_of = jax.jit(total_of)

    def add(total: Any, chunk: Rows) -> tuple[Any, None]:
        def more() -> Any:
            return jax.tree.map(jnp.add, total, total_of(chunk))

        # A row of weight zero adds nothing, but the sum has a gradient in that weight.
        needed = (chunk.weight != 0).any() | (chunk.x != 0).any()
        return jax.lax.cond(needed, more, lambda: total), None

    zero = jax.tree.map(jnp.zeros_like, jax.eval_shape(total_of, rows.take(slice(size))))
    return jax.lax.scan(add, zero, rows.each(split))[0]


def total_loss(model: Model, rows: Rows, parameters: Vector) -> Scalar:
    """-log p(rows | W)."""
    return rows.weight @ jnp.where(rows.weight != 0, model.losses(parameters, rows), 0.0)


def log_joint(model: Model, prior: Any, rows: Rows, parameters: Vector) -> Scalar:
    """log p(W, rows): the posterior density, before it is normalised."""
    return model.log_prior(prior, parameters) - total_loss(model, rows, parameters)


@compiled(0)
def total_losses(model: Model, rows: Rows, draws: Vectors) -> PerDraw:
    return _each_draw(partial(total_loss, model, rows), rows, draws)


@compiled(0)
def log_joints(model: Model, prior: Gaussian, rows: Rows, draws: Vectors) -> PerDraw:
    return _each_draw(partial(log_joint, model, prior, rows), rows, draws)


@compiled(0)
def log_joint_gradients(model: Model, prior: Gaussian, rows: Rows, draws: Vectors) -> Vectors:
    return _each_draw(jax.grad(partial(log_joint, model, prior, rows)), rows, draws)


def energy_slopes(model: Model, prior: Any, rows: Rows, points: Vectors) -> tuple[PerDraw, Vectors]:
    """-log p(W, rows) and its gradient. Callers pass `POINTS` at a time, and share the program."""
    return _energy_slopes(model.ungrouped, prior, rows, points)


@compiled(0)
def _energy_slopes(model: Model, prior: Any, rows: Rows, points: Vectors) -> Any:
    energy = jax.value_and_grad(lambda point: -log_joint(model, prior, rows, point))
    return jax.lax.map(energy, points) if len(rows.y) > 1024 else jax.vmap(energy)(points)


def _each_draw(function: Callable[[Vector], Array], rows: Rows, draws: Vectors) -> Array:
    # Pairs of a draw and a row at a time: chosen by hand, to keep the temporaries small.
    return jax.lax.map(function, draws, batch_size=max(1, 2**18 // len(rows.y)))


@compiled(0)
def row_losses(model: Model, rows: Rows, draws: Vectors) -> Float[Array, "draw n"]:
    """-log p(row | W)."""
    return jax.vmap(lambda draw: model.losses(draw, rows))(draws)


def class_losses(model: Model, rows: Rows, parameters: Vector) -> Float[Array, "n k"]:
    """-log p(y = k | W) for each row and class."""

    def of(label: Scalar) -> PerRow:
        return model.losses(parameters, rows._replace(y=jnp.full_like(rows.offset, label)))

    return jax.vmap(of, out_axes=1)(jnp.arange(model.n_labels))


@compiled(0)
def expected_total_loss(model: Model, q: Gaussian, rows: Rows) -> Scalar:
    """-E_q log p(rows | W)."""
    return model.moments(q.mean, q.covariance, rows).value


@compiled(0)
def parameters_read(model: Model, rows: Rows, point: Vector) -> Bool[Array, "n d"]:
    """Which parameters each row's loss depends on. At a random `point`, no slope is 0 by chance."""
    slopes = jax.vmap(lambda row: jax.grad(total_loss, 2)(model, row, point))
    return (slopes(rows.each(lambda part: part[:, None])) != 0) & (rows.weight != 0)[:, None]


def scaling_of(model: Model, rows: Rows, scales_indicators: bool = True) -> Scaling:
    """Weighted means and population standard deviations. A constant column keeps a scale of 1.

    Unless `scales_indicators`, a column that holds only 0 and 1 is left as it is.
    """
    values, share = np.column_stack([rows.x, rows.y - rows.offset]), rows.weight / rows.weight.sum()
    centre = np.asarray(share @ values)
    scale = np.sqrt(share @ (values - centre) ** 2)
    scale[scale <= 1e-12 * np.abs(centre)] = 1.0
    left = np.asarray(np.isin(values, (0, 1)).all(0) & (not scales_indicators))
    left[0], left[-1] = True, not model.scales_target
    return Scaling(np.where(left, 0.0, centre), np.where(left, 1.0, scale))


def refit_prior(
    model: Model, prior: Gaussian, retained: Rows, scales_indicators: bool = True
) -> Gaussian:
    """`prior` on the retained rows standardised afresh, written in their present coordinates."""
    return model.reparametrisation(scaling_of(model, retained, scales_indicators)).pull_back(prior)

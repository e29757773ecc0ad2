"""A model's loss and its derivatives, averaged over a Gaussian and summed over the rows.

In this file and those that use it, m and S are the Gaussian's mean and covariance. T is the third
derivative of the summed loss, and Q the fourth. T[v] is T contracted with a vector, which leaves a
matrix, and Q[S] is Q contracted with S.
"""

from __future__ import annotations

import abc
import functools
import math
import operator
from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp

from avu.core.arrays import (
    Array,
    Matrices,
    Matrix,
    Positions,
    Scalar,
    Tensor,
    Vector,
    Vectors,
    combined,
    selected,
)
from avu.core.compilation import compiled, tracing
from avu.core.gaussian import Gaussian
from avu.core.rows import CHUNK, Rows
from avu.models.model import Model


class Expectations(Model):
    """A model whose loss can be averaged over a Gaussian without sampling.

    A subclass gives `expected_loss`. The derivatives then come from automatic differentiation,
    unless it has a faster way to sum them over one chunk of rows.

    Attributes:
        log_concave: Whether the loss is convex in the parameters.
        quadratic: Whether the loss is a quadratic, so that a Newton step is exact.
        saturates: Whether the curvature fades as the parameters grow, which makes the origin a
            special point.
        redescending: Whether a row's pull may fade as it is fitted worse, so that outliers can give
            the loss several optima.
        in_numpy: Whether its derivatives are closed forms that also run `uncompiled`.
    """

    log_concave: ClassVar[bool] = False
    quadratic: ClassVar[bool] = False
    saturates: ClassVar[bool] = False
    redescending: ClassVar[bool] = False
    in_numpy: ClassVar[bool] = False

    @abc.abstractmethod
    def expected_loss(self, mean: Vector, covariance: Matrix, rows: Rows) -> Scalar:
        """Gives the weighted sum of the rows' losses, averaged over N(mean, covariance)."""

    @property
    def chunk(self) -> int:
        """How many rows are summed at once."""
        return CHUNK

    def moments(self, mean: Vector, covariance: Matrix, rows: Rows) -> Moments:
        """Sums the loss, its gradient and its Hessian over the rows.

        Args:
            mean, covariance: The Gaussian to average over. With a covariance of zero, the
                derivatives are those at the mean.
            rows: Any number of them.

        Returns:
            The three expectations.
        """
        return sum_over_chunks(
            functools.partial(self.chunk_moments, mean, covariance), rows, self.chunk
        )

    def higher(self, mean: Vector, covariance: Matrix, rows: Rows) -> DenseThirdOrder:
        """Sums T and Q[S] over the rows. The arguments are those of `moments`."""

        def of(chunk: Rows) -> DenseThirdOrder:
            at = mean, covariance, chunk
            return DenseThirdOrder(self.chunk_third(*at), self.chunk_fourth_trace(*at))

        return sum_over_chunks(of, rows, self.chunk)

    def with_penalty(self, data: Any, mean: Vector, covariance: Matrix) -> Any:
        """Adds to the rows' `moments` or `higher` what the prior has beyond its Gaussian part."""
        return data

    def n_third_sums(self, n_columns: int) -> int:
        """Counts the sums over the rows that T holds and the Hessian does not."""
        return math.comb(self.n_parameters(n_columns) + 2, 3)

    def chunk_moments(self, mean: Vector, covariance: Matrix, rows: Rows) -> Moments:
        """Gives `moments` for one chunk. Derivatives in the mean pass through the average."""
        value, gradient = jax.value_and_grad(self.expected_loss)(mean, covariance, rows)
        return Moments(value, gradient, jax.hessian(self.expected_loss)(mean, covariance, rows))

    def chunk_third(self, mean: Vector, covariance: Matrix, rows: Rows) -> Tensor:
        """Gives T for one chunk, as the derivative of the expected Hessian in the mean."""
        return jax.jacfwd(lambda at: self.chunk_moments(at, covariance, rows).hessian)(mean)

    def chunk_fourth_trace(self, mean: Vector, covariance: Matrix, rows: Rows) -> Matrix:
        """Gives Q[S] for one chunk, as 4 (H(S) - H(S / 2)), where H is the expected Hessian.

        By Price's theorem dH/dS is Q / 2, so halving S lowers the Hessian by about Q[S] / 4.

        References:
            Price (1958), A useful theorem for nonlinear devices having Gaussian inputs.
        """
        wide, narrow = (self.chunk_moments(mean, covariance / k, rows).hessian for k in (1, 2))
        return 4 * (wide - narrow)


class Moments(NamedTuple):
    """A loss and its first two derivatives, each averaged over a Gaussian."""

    value: Scalar
    gradient: Vector
    hessian: Matrix


class DenseThirdOrder(NamedTuple):
    """The expected third derivative T, and the fourth summed against the covariance, Q[S].

    This is the dense `ThirdDerivative`, whose protocol explains the methods.
    """

    third: Tensor
    fourth_trace: Matrix

    @property
    def coverage(self) -> float:
        return 1.0

    def opened(self, precision: Matrix, prior: Gaussian) -> DenseThirdOrder:
        return self

    def of_rows(
        self, model: Expectations, mean: Vector, covariance: Matrix, rows: Rows
    ) -> DenseThirdOrder:
        return model.higher(mean, covariance, rows)

    def plus(self, other: DenseThirdOrder, sign: float = 1.0) -> DenseThirdOrder:
        return DenseThirdOrder(*(own + sign * part for own, part in zip(self, other, strict=True)))

    def along(self, vectors: Vectors) -> Matrices:
        # T is symmetric, and is quickest read along its rows.
        if vectors.ndim == 1:
            return self.third @ vectors
        return combined(vectors, self.third)

    def against(self, matrices: Matrices) -> Vectors:
        return matrices.reshape(*matrices.shape[:-2], -1) @ self.third.reshape(-1, len(self.third))

    def settled(self, posterior: Gaussian) -> DenseThirdOrder:
        return self

    def transformed(self, transform: Callable[[Array], Array]) -> DenseThirdOrder:
        return DenseThirdOrder(*map(transform, self))

    def select(self, sources: Positions) -> DenseThirdOrder:
        return self.transformed(lambda part: selected(part, sources))


def sum_over_chunks(total_of: Callable[[Rows], Any], rows: Rows, size: int = CHUNK) -> Any:
    """Sums a function over chunks of rows, so that a long table needs only one chunk's temporaries.

    Args:
        total_of: Gives a pytree of sums over the rows that it is given.
        rows: A chunk that is mere padding is skipped.
        size: The number of rows in a chunk.

    Returns:
        The same pytree for all the rows.
    """
    n = len(rows.y)
    if n <= size:
        return total_of(rows)
    if not tracing():
        plus = functools.partial(jax.tree.map, operator.add)
        return functools.reduce(plus, map(total_of, rows.pieces(size)))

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


@compiled(0)
def block_moments(model: Expectations, mean: Vector, covariance: Matrix, rows: Rows) -> Moments:
    """Gives the model's `moments` as one compiled call, for a pass that the host drives."""
    return model.moments(mean, covariance, rows)


@compiled(0)
def expected_total_loss(model: Expectations, q: Gaussian, rows: Rows) -> Scalar:
    """Gives -E_q log p(rows | W)."""
    return model.moments(q.mean, q.covariance, rows).value

"""Regressions whose loss also depends on a few shape parameters: a noise, a shape or cutpoints.

A row's loss depends on the parameters only through its predictor and those shapes. So it is
averaged and differentiated in that small space, and the results are mapped back to the model's
parameters by the chain rule.
"""

import abc
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
from jax.scipy.linalg import solve_triangular
from jaxtyping import Float

from avu.core.arrays import Array, Design, Matrix, PerRow, Scalar, Tensor, Vector, tiny
from avu.core.averages import Rule, gauss_hermite, power_of_two, sobol
from avu.core.rows import CHUNK, Rows
from avu.models.automatic import pulled_back
from avu.models.expectations import Moments
from avu.models.family import Family
from avu.models.glm import SAFE_EXPONENT

# A value at each node of the rule for the shapes, and the shapes at those nodes.
PerNode: TypeAlias = Float[Array, " node"]
Shapes: TypeAlias = Float[Array, "p node"]

# Chosen by hand. Every row informs the shapes, so they vary little, and few nodes are enough.
_PER_SHAPE, _FOR_PREDICTOR = {0: 1, 1: 5, 2: 3, 3: 3}, 15


class ConditionalPredictors(NamedTuple):
    """The Gaussian of a row's k linear parts, given the shapes at each quadrature node.

    Only the means depend on the node.
    """

    means: Float[Array, "k node"]
    covariance: Float[Array, "k k"]


@dataclass(frozen=True)
class Shaped(Family):
    """A model with a loss l(y, x.w + offset, s), whose shapes s are its last parameters.

    A subclass gives `link_loss`, and `smoothed` too if it has a better way than quadrature.
    """

    shape_name: ClassVar[str] = "log_shape"

    @abc.abstractmethod
    def link_loss(self, y: Any, predictor: Array, shapes: Shapes) -> Array:
        """Gives one row's loss at each quadrature node, which is the last axis."""

    def smoothed(self, y: Any, mean: PerNode, variance: PerNode, shapes: Shapes) -> PerNode:
        """Averages one row's loss over a predictor that is N(mean, variance), at each node."""
        nodes, weights = gauss_hermite(1, _FOR_PREDICTOR)
        return weights @ self.link_loss(y, mean + jnp.sqrt(variance + tiny() ** 2) * nodes, shapes)

    @property
    def n_shapes(self) -> int:
        """How many shape parameters follow the coefficients."""
        return 1

    def designs(self, x: Design) -> Float[Array, "n k c"]:
        """Splits each row of x into the designs of k linear parts. By default there is one.

        The predictor is offset + sum_k loadings_k(s) designs_k.w.
        """
        return x[:, None]

    def loadings(self, shapes: Shapes) -> Float[Array, "k node"]:
        """Gives the factor, a function of the shapes, on each linear part of the predictor."""
        return jnp.ones((1, shapes.shape[1]))

    @property
    def chunk(self) -> int:
        """How many rows are summed at once. More shapes take more memory, so they get fewer."""
        return max(8, CHUNK // power_of_two((1 + self.n_shapes) ** 2))

    def n_parameters(self, n_columns: int) -> int:
        return n_columns + self.n_shapes

    def parameter_names(self, columns: list[str], classes: list[str]) -> list[str]:
        return [*columns, self.shape_name]

    def losses(self, parameters: Vector, rows: Rows) -> PerRow:
        width = rows.x.shape[1]
        shapes = parameters[width:, None]
        predictors = self.designs(rows.x) @ parameters[:width] @ self.loadings(shapes)
        of_row = jax.vmap(lambda y, predictor: self.link_loss(y, predictor, shapes))
        return of_row(self.targets(rows), predictors + rows.offset[:, None])[:, 0]

    def conditioned(
        self, mean: Vector, covariance: Matrix, x: Design
    ) -> tuple[ConditionalPredictors, Shapes, PerNode]:
        """Conditions each row's linear parts on the shapes, at quadrature nodes for those.

        For (w, s) ~ N(m, S),

            w | s ~ N( m_w + S_ws S_ss^-1 (s - m_s), S_ww - S_ws S_ss^-1 S_sw ).

        Returns:
            The conditional Gaussians, without the offsets and stacked over the rows of x; the
            shapes at each node; and each node's weight.
        """
        width, designs = x.shape[1], self.designs(x)
        nodes, weights = _rule(self.n_shapes)
        root = jnp.linalg.cholesky(covariance[width:, width:] + tiny() * jnp.eye(self.n_shapes))
        slopes = solve_triangular(root, covariance[width:, :width], lower=True).T
        rest = covariance[:width, :width] - slopes @ slopes.T
        means = (designs @ mean[:width])[:, :, None] + designs @ slopes @ nodes.T
        spreads = ((designs @ rest)[:, :, None] * designs[:, None]).sum(-1)
        return ConditionalPredictors(means, spreads), mean[width:, None] + root @ nodes.T, weights

    def expected_loss(self, mean: Vector, covariance: Matrix, rows: Rows) -> Scalar:
        return self._each_row(lambda loss: loss, mean, covariance, rows).sum()

    def chunk_moments(self, mean: Vector, covariance: Matrix, rows: Rows) -> Moments:
        def derivatives(loss: Callable[[Vector], Scalar]) -> Callable[[Vector], Any]:
            def slope(shift: Vector) -> tuple[Vector, Any]:
                value, gradient = jax.value_and_grad(loss)(shift)
                return gradient, (value, gradient)

            return jax.jacfwd(slope, has_aux=True)

        hessian, (value, gradient) = self._each_row(derivatives, mean, covariance, rows)
        lift = self._lift(rows.x)
        return Moments(value.sum(), jnp.tensordot(gradient, lift, 2), pulled_back(hessian, lift))

    def chunk_third(self, mean: Vector, covariance: Matrix, rows: Rows) -> Tensor:
        third = self._each_row(lambda loss: jax.jacfwd(jax.hessian(loss)), mean, covariance, rows)
        lift = self._lift(rows.x)
        slices = lift[:, None].mT @ third @ lift[:, None]
        return jnp.tensordot(lift, slices, ((0, 1), (0, 1)))

    def _each_row(
        self, derive: Callable[..., Any], mean: Vector, covariance: Matrix, rows: Rows
    ) -> Any:
        """Applies `derive` to each row's weighted expected loss, and evaluates the result.

        The loss is written as a function of a shift in the row's linear parts and in the shapes,
        and is evaluated at no shift.
        """
        given, shapes, weights = self.conditioned(mean, covariance, rows.x)
        n_parts = given.means.shape[1]

        def of(y: Any, offset: Scalar, weight: Scalar, own: ConditionalPredictors) -> Any:
            def loss(shift: Vector) -> Scalar:
                moved = shapes + shift[n_parts:, None]
                loadings = self.loadings(moved)
                centre = (loadings * (own.means + shift[:n_parts, None])).sum(0) + offset
                spread = (loadings[:, None] * own.covariance[:, :, None] * loadings).sum((0, 1))
                return weight * (self.smoothed(y, centre, spread.clip(0), moved) * weights).sum()

            return derive(loss)(jnp.zeros(n_parts + self.n_shapes))

        # A masked row must not overflow: zero times infinity is NaN.
        reach = jnp.where(rows.weight != 0, jnp.inf, SAFE_EXPONENT)[:, None, None]
        given = ConditionalPredictors(*(part.clip(-reach, reach) for part in given))
        return jax.vmap(of)(self.targets(rows), rows.offset, rows.weight, given)

    def _lift(self, x: Design) -> Float[Array, "n r d"]:
        """Gives the gradient in the parameters of each row's linear parts, and of each shape."""
        (n, width), p = x.shape, self.n_shapes
        parts = jnp.pad(self.designs(x), ((0, 0), (0, 0), (0, p)))
        shapes = jnp.broadcast_to(jnp.eye(p, width + p, width), (n, p, width + p))
        return jnp.hstack([parts, shapes])


def _rule(size: int) -> Rule:
    if size in _PER_SHAPE:
        return gauss_hermite(size, _PER_SHAPE[size])
    return sobol(size, power_of_two(2 * size))

"""The derivatives of a model with crossed factors, in its fixed effects, scales and kept effects.

One factor is integrated out, so the loss is a sum over its groups. The other factors' effects are
parameters, after the fixed effects and the scales, and enter each row's predictor through a sparse
design W. With each group's Hessian in its predictors written as diag(d) - c c', the Hessian in
those linear parameters is

    H = W' diag(d) W - C'C,    where C has a line c'W for each group and each of its effects.
"""

from typing import TYPE_CHECKING, Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from avu.core.arrays import Design, Matrix, PerRow, Scalar, Vector
from avu.core.compilation import compiled
from avu.core.rows import Rows
from avu.models.mixed.model import Mixed
from avu.models.mixed.quadrature import Integral

if TYPE_CHECKING:
    from scipy.sparse import csr_array


class _InPredictors(NamedTuple):
    """The loss's derivatives in the predictors and the scales. `d` and `c` are as above."""

    value: Scalar
    slopes: PerRow
    gradient: Vector
    crossed: Design
    hessian: Matrix
    d: PerRow
    c: Design
    groups: PerRow


class Derivatives:
    """The loss of some whole groups, and its derivatives at a point.

    Args:
        model: A model with kept factors.
        levels: How many levels each of those has.
        point: The fixed effects, the scales and the kept effects.
        rows: The groups' rows, which may be padded.

    Attributes:
        value, gradient, hessian: Summed over the groups with their signs. The Hessian is sparse.
    """

    def __init__(self, model: Mixed, levels: tuple[int, ...], point: Vector, rows: Rows):
        from scipy import sparse  # slow to import

        (n, p), known, size = rows.x.shape, model.known(rows), len(point)
        shared = model.n_parameters(p)
        places = model.kept_effects(np.arange(shared, size), levels)
        # Each row's entries of W, first the dense ones.
        self._values = np.hstack([rows.x, *(known.z[i] for i in places)])
        columns = [own[known.codes[:, i].astype(int)] for i, own in places.items()]
        self._columns = np.hstack([np.broadcast_to(np.arange(p), (n, p)), *columns])
        starts = np.arange(n + 1) * self._values.shape[1]
        entries = self._values.ravel(), self._columns.ravel(), starts
        self.design = design = sparse.csr_array(entries, (n, size))
        self._at = model, design @ point + rows.offset, point[p:shared], rows
        self._own = own = _InPredictors(*jax.device_get(_in_predictors(*self._at)))

        q, signs = own.c.shape[1], np.sign(rows.weight)
        self._lines = own.groups[:, None] * q + np.arange(q)

        def low_rank(c: Design) -> "csr_array":
            entries = c.ravel(), self._lines.ravel(), np.arange(n + 1) * q
            return (sparse.csr_array(entries, (n, self._lines.max() + 1)).T @ design).tocsr()

        self._low_rank = low_rank(own.c)
        hessian = design.T @ (design * (signs * own.d)[:, None])
        hessian -= self._low_rank.T @ low_rank(signs[:, None] * own.c)
        self.value, self.gradient = float(own.value), own.slopes @ design
        self.gradient[p:shared] = own.gradient
        border = design.T @ own.crossed
        border[p:shared] = own.hessian / 2
        of_scales = sparse.csr_array(border) @ sparse.eye_array(shared - p, size, k=p)
        self.hessian = hessian + of_scales + of_scales.T

    def smoothing_gradient(self, covariance: Matrix) -> Vector:
        """Gives the gradient of tr(S H) / 2, which averaging over a covariance S adds to the loss.

        It is for groups of positive weight, and S must be zero in the scales.
        """
        (model, _, _, rows), values, columns = self._at, self._values, self._columns
        p = rows.x.shape[1]
        variances = ((rows.x @ covariance[:p, :p]) * rows.x).sum(1)
        for a in range(p, values.shape[1]):
            within = covariance[columns[:, a, None], columns] * values
            variances += values[:, a] * (within.sum(1) + within[:, :p].sum(1))
        across = (self._low_rank @ covariance)[self._lines[:, :, None], columns[:, None]]
        shares = variances / 2, -(across * values[:, None]).sum(2)
        slopes, of_scales = jax.device_get(_pulled_back(*self._at, shares))
        gradient = slopes @ self.design
        gradient[p : model.n_parameters(p)] = of_scales
        return gradient


@compiled(0)
def _in_predictors(model: Mixed, predictor: PerRow, scales: Vector, rows: Rows) -> Any:
    groups = model.nesting(rows)

    def loss(predictor: PerRow, scales: Vector) -> Any:
        integral = Integral(model.integrand(predictor, scales, rows, groups))
        return jnp.sign(groups.weights) @ integral.losses, integral.factored_hessian()

    def slopes(scales: Vector) -> Any:
        (value, factors), gradients = jax.value_and_grad(loss, (0, 1), True)(predictor, scales)
        return gradients, (value, gradients, factors)

    second, (value, first, factors) = jax.jacfwd(slopes, has_aux=True)(scales)
    return value, *first, *second, *factors, groups.of_rows[0]


@compiled(0)
def _pulled_back(model: Mixed, predictor: PerRow, scales: Vector, rows: Rows, shares: Any) -> Any:
    def factors(predictor: PerRow, scales: Vector) -> Any:
        integrand = model.integrand(predictor, scales, rows, model.nesting(rows))
        return Integral(integrand).factored_hessian()

    return jax.vjp(factors, predictor, scales)[1](shares)

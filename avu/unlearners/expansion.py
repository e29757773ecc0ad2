"""The retained rows' loss as a Taylor series, found by subtracting the erased rows from T(D)."""

from dataclasses import dataclass

import jax.numpy as jnp
from jax.scipy.linalg import solve_triangular

from avu.core.arrays import Matrices, Matrix, Scalar, Vector, Vectors, tiny
from avu.core.gaussian import Gaussian
from avu.models.expectations import Moments
from avu.models.family import Family
from avu.statistics.rowwise import downdated
from avu.statistics.state import OpenDerivative, State
from avu.unlearners.unlearner import Request


@dataclass(frozen=True)
class Expansion:
    """Derivatives of the retained free energy, in coordinates where its Hessian is I.

    With P = L L' the downdated precision, a parameter w has coordinates L'(w - origin). There
    the Newton step is N(newton_step, I). Every term is taken at the same point, the old fit.
    """

    model: Family
    state: State
    request: Request
    origin: Vector
    old_precision: Matrix
    old_covariance: Matrix
    erased: Moments
    precision: Matrix
    factor: Matrix
    whitener: Matrix
    negative_gradient: Vector
    higher: OpenDerivative | None
    erased_higher: OpenDerivative | None
    # For the universal network, which has further terms and is not told the kind of likelihood.
    universal: bool = False

    @property
    def newton_step(self) -> Vector:
        """The Newton step delta, which is the whitened `negative_gradient` of the retained rows."""
        return self.whitener @ self.negative_gradient

    @property
    def n_erased(self) -> Scalar:
        """A row that is added counts too, since this is the size of the request."""
        return jnp.abs(self.request.rows.weight).sum()

    @property
    def n_retained(self) -> Scalar:
        return self.state.n_rows - self.request.rows.n_rows

    @property
    def retained(self) -> OpenDerivative:
        """The retained rows' higher derivatives, in the model's own coordinates."""
        assert self.higher is not None, "only the cubic statistic holds third derivatives"
        return self.higher

    @property
    def identity(self) -> Matrix:
        return jnp.eye(self.origin.size)

    @property
    def widening(self) -> Matrix:
        """dS: the Newton step's covariance less the old one."""
        return self.identity - self.factor.T @ self.old_covariance @ self.factor

    @property
    def data_share(self) -> Matrix:
        """The part of the precision that comes from the retained rows."""
        return self.whiten(self.precision - self.request.prior.precision)

    def whiten(self, hessians: Matrices) -> Matrices:
        return congruent(self.whitener, hessians)

    def third_along(self, vectors: Vectors) -> Matrices:
        """T_r[v], a matrix for each vector. Whitening T itself would cost d^4."""
        return self.whiten(self.retained.along(vectors @ self.whitener))

    def third_against(self, matrices: Matrices, erased: bool = False) -> Vectors:
        """T_r[B], a vector for each matrix; or the same for the `erased` rows' T."""
        higher = self.erased_higher if erased else self.higher
        assert higher is not None
        return higher.against(self.whitener.T @ matrices @ self.whitener) @ self.whitener.T

    def erased_moments_at(self, step: Vector, widening: Matrix) -> tuple[Vector, Matrix]:
        """The erased rows' gradient and Hessian after the mean and covariance have moved."""
        mean = self.origin + step @ self.whitener
        covariance = self.old_covariance + self.whitener.T @ widening @ self.whitener
        moved = self.model.moments(mean, self.state.smoothing * covariance, self.request.rows)
        return self.whitener @ moved.gradient, self.whiten(moved.hessian)

    def gaussian(self, step: Vector, log_precision: Matrix | None = None) -> Gaussian:
        """N(step, exp(-log_precision)), in the model's own coordinates."""
        precision = self.precision
        if log_precision is not None:
            root = self.factor @ matrix_exponential(log_precision / 2)
            precision = root @ root.T
        return Gaussian(self.origin + step @ self.whitener, precision)


def expand(model: Family, state: State, request: Request) -> Expansion:
    """Downdate at the stored posterior, or at the draw W_l if T(D) holds no mean.

    The retained rows' gradient is the whole objective's, which is zero at an optimum, less that of
    the erased rows.

    Args:
        model, state, request: As an unlearner is given them.

    Returns:
        The series about the old fit.
    """
    import chex  # slow to import, and needed only while tracing

    draw = state.learned
    chex.assert_rank(list(request.rows[:4]), [2, 1, 1, 1])
    chex.assert_shape([draw, request.prior.mean], (model.n_parameters(request.rows.x.shape[1]),))
    old_prior, prior, higher, erased_higher = state.prior, request.prior, None, None
    if state.mean is None:
        origin = draw
        erased = model.moments(draw, jnp.zeros_like(prior.precision), request.rows)
        old_precision, removed = _curvature_without_mean(state, request, erased.hessian)
        old_covariance = Gaussian(origin, old_precision).covariance
    else:
        origin, old_precision = state.posterior
        old_covariance = state.posterior.covariance
        spread = state.smoothing * old_covariance
        erased = model.moments(origin, spread, request.rows)
        removed = erased.hessian
        if state.higher is not None:
            whole = state.higher.opened(old_precision, old_prior)
            erased_higher, higher = downdated(whole, model, origin, spread, request.rows)
    precision = old_precision - removed + (prior.precision - old_prior.precision)
    swap = old_prior.precision @ (origin - old_prior.mean) - prior.precision @ (origin - prior.mean)
    swap = swap if state.gradient is None else swap - state.gradient
    factor = jnp.linalg.cholesky(precision)
    whitener = solve_triangular(factor, jnp.eye(origin.size), lower=True)
    return Expansion(
        model=model,
        state=state,
        request=request,
        origin=origin,
        old_precision=old_precision,
        old_covariance=old_covariance,
        erased=erased,
        precision=precision,
        factor=factor,
        whitener=whitener,
        negative_gradient=erased.gradient + swap,
        higher=higher,
        erased_higher=erased_higher,
    )


def congruent(matrix: Matrix, symmetric: Matrices) -> Matrices:
    """A S A' for each symmetric S. Written so, a stack needs only two products, both long."""
    return (symmetric @ matrix.T).mT @ matrix.T


def _curvature_without_mean(
    state: State, request: Request, hessian: Matrix
) -> tuple[Matrix, Matrix]:
    """The old precision, and how much of it to remove, given the erased rows' Hessian at W_l."""
    if state.curvature is not None:
        precision = state.precision
    else:
        # The erased rows are the only sample of the curvature. Few rows fix only its diagonal.
        m, diagonal = request.rows.weight.sum(), jnp.abs(jnp.diagonal(hessian))
        guess = 2.0 * (diagonal > 0).sum()
        per_row = (m * hessian + guess * jnp.diag(diagonal)) / jnp.maximum(m * (m + guess), 1.0)
        precision = state.prior.precision + (state.n_rows - m) * per_row + hessian
    return precision, capped_share(precision, hessian, 0.9)


def capped_share(precision: Matrix, hessian: Matrix, limit: float) -> Matrix:
    """Near a draw, the erased rows' Hessian can exceed the stored total. This shrinks it to at most
    `limit` of that, smoothly, so that the map of draws stays differentiable.
    """
    share = jnp.linalg.matrix_power(jnp.linalg.solve(precision, hessian) / limit, 4)
    return hessian / (1 + jnp.vdot(share, share.T)) ** 0.125


def matrix_exponential(matrix: Matrix) -> Matrix:
    """exp(M) for symmetric M, as a fourth-order series of M / 8 squared three times.

    The result is positive definite for any M. Its relative error is below 3e-6 |M|^5.
    """
    identity, scaled = jnp.eye(len(matrix)), matrix / 8
    square = scaled @ scaled
    result = identity + scaled + square @ (identity / 2 + scaled / 6 + square / 24)
    return jnp.linalg.matrix_power(result, 8)


def cubic_step(expansion: Expansion) -> tuple[Vector, Matrix]:
    """The mean u and the log precision M, in the expansion's coordinates.

    To third order, Gaussian VI on the retained rows has u = delta - T[u u' + S - S_old] / 2
    and S^-1 = I + T[u]. One substitution from the Newton step delta, damped, gives

        e = -T[delta delta' + dS - T[delta]] / 2,    u = delta + e / sqrt(1 + |e|^2 / |delta|^2),
        M = T[u] / sqrt(1 + |T[u]|_F^2 / 4).

    A Laplace fit's mean does not depend on its covariance, so there e = -T[delta delta'] / 2.
    """
    delta = expansion.newton_step
    widening = expansion.state.smoothing * (expansion.widening - expansion.third_along(delta))
    correction = -0.5 * expansion.third_against(jnp.linalg.outer(delta, delta) + widening)
    step = delta + correction / jnp.sqrt(
        1 + correction @ correction / (delta @ delta + tiny() ** 2)
    )
    change = expansion.third_along(step)
    return step, change / jnp.sqrt(1 + jnp.square(change).sum() / 4)

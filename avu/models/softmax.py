"""Multinomial logistic regression."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Self

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float

from avu.core.arrays import Array, Design, Matrix, PerRow, Scalar, Tensor, Vector
from avu.core.averages import Rule, gauss_hermite, sobol
from avu.core.rows import Rows
from avu.models.expectations import Moments
from avu.models.family import Family
from avu.models.glm import simulate_labels, unordered_pairs


@dataclass(frozen=True)
class Softmax(Family):
    """Multinomial logistic regression: y ~ Categorical(softmax(W x)).

    The parameters are one block of coefficients for each class. Expectations use one fixed cubature
    rule, which is the same in the fit and in every request.
    """

    n_classes: int = 3

    name = "softmax"
    target = "classes"
    log_concave = True
    saturates = True

    @property
    def n_outputs(self) -> int:
        return self.n_classes

    def with_classes(self, n_classes: int) -> Self:
        return type(self)(n_classes)

    def n_third_sums(self, n_columns: int) -> int:
        return math.comb(self.n_classes + 1, 3) * math.comb(n_columns + 2, 3)

    def parameter_names(self, columns: list[str], classes: list[str]) -> list[str]:
        return [f"{label}:{column}" for label in classes for column in columns]

    def losses(self, parameters: Vector, rows: Rows) -> PerRow:
        logits = rows.x @ parameters.reshape(self.n_classes, -1).T
        return jax.nn.logsumexp(logits, axis=1) - (logits * self._indicators(rows)).sum(1)

    def expected_loss(self, mean: Vector, covariance: Matrix, rows: Rows) -> Scalar:
        return self.chunk_moments(mean, covariance, rows).value

    def log_probabilities(
        self, mean: Vector, covariance: Matrix, x: Design
    ) -> tuple[Float[Array, "n k node"], Float[Array, " node"]]:
        """Gives each row's log class probabilities at the cubature nodes for its logits.

        Returns:
            The log probabilities for W ~ N(mean, covariance), and the weights of the nodes.
        """
        k, d = self.n_classes, x.shape[1]
        nodes, weights = _cubature(k - 1)
        # Softmax ignores a shift of all the logits, so k - 1 contrasts carry the whole integral.
        contrasts = np.linalg.qr(np.eye(k)[:, :-1] - 1 / k)[0]
        by_class = covariance.reshape(k, d, k, d)
        blocks = jnp.einsum("ar,aibj,bs->irsj", contrasts, by_class, contrasts)
        spread = _by_pairs(lambda r, s: ((x @ blocks[:, r, s]) * x).sum(-1), k - 1)
        factor = jnp.linalg.cholesky(spread.transpose(2, 0, 1) + 1e-13 * jnp.eye(k - 1))
        logits = (x @ mean.reshape(k, d).T)[:, :, None] + contrasts @ factor @ nodes.T
        return jax.nn.log_softmax(logits, axis=1), weights

    def mean_probabilities(self, mean: Vector, covariance: Matrix, rows: Rows) -> Design:
        log_p, weights = self.log_probabilities(mean, covariance, rows.x)
        return jnp.exp(log_p) @ weights

    def chunk_moments(self, mean: Vector, covariance: Matrix, rows: Rows) -> Moments:
        log_p, weights = self.log_probabilities(mean, covariance, rows.x)
        p, labels = jnp.exp(log_p), self._indicators(rows)
        first = p @ weights
        curvature = first[:, :, None] * jnp.eye(self.n_classes) - (p * weights) @ p.mT
        weighted_x = rows.weight[:, None] * rows.x

        def block(a: Array, b: Array) -> Matrix:
            return (curvature[:, a, b, None] * rows.x).T @ weighted_x

        hessian = _by_pairs(block, self.n_classes).transpose(0, 2, 1, 3)
        value = -rows.weight @ ((log_p @ weights) * labels).sum(1)
        gradient = (first - labels).T @ weighted_x
        return Moments(value, gradient.ravel(), hessian.reshape(mean.size, mean.size))

    def chunk_third(self, mean: Vector, covariance: Matrix, rows: Rows) -> Tensor:
        """Gives the expected third derivative, from the third cumulant of a class indicator.

        With d_ab for Kronecker's delta, the third derivative of log-sum-exp in the logits is

            p_a d_ab d_ac - (d_ab p_a p_c + d_ac p_a p_b + d_bc p_a p_b) + 2 p_a p_b p_c.
        """
        log_p, weights = self.log_probabilities(mean, covariance, rows.x)
        p, eye = jnp.exp(log_p), np.eye(self.n_classes)
        paired = jnp.einsum("ab,nbc->nabc", eye, (p * weights) @ p.mT)
        cumulant = (
            jnp.einsum("na,ab,ac->nabc", p @ weights, eye, eye)
            - (paired + paired.transpose(0, 1, 3, 2) + paired.transpose(0, 3, 1, 2))
            + 2 * jnp.einsum("nabq,ncq->nabc", p[:, :, None] * p[:, None], p * weights)
        )
        cubes = jnp.einsum("n,ni,nj,nk->nijk", rows.weight, rows.x, rows.x, rows.x)
        return jnp.einsum("nabc,nijk->aibjck", cumulant, cubes).reshape((mean.size,) * 3)

    def curvature_ceiling(self, rows: Rows) -> Matrix:
        """Bounds the Hessian, using diag(p) - p p' <= (I - 1 1' / K) / 2 for K classes.

        References:
            Boehning (1992), Multinomial logistic regression algorithm.
        """
        centring = np.eye(self.n_classes) - 1 / self.n_classes
        return np.kron(centring / 2, rows.gram)

    def simulate(self, rng: np.random.Generator, scores: Design) -> tuple[PerRow, PerRow]:
        return simulate_labels(rng, scores / np.sqrt(2)), np.zeros(len(scores))

    def _indicators(self, rows: Rows) -> Float[Array, "n k"]:
        return (rows.y[:, None] == jnp.arange(self.n_classes)).astype(rows.x.dtype)


def _by_pairs(entry: Callable[[Array, Array], Array], size: int) -> Array:
    """Evaluates a symmetric entry(a, b) for every pair, in a loop if that saves memory."""
    first, second, place = unordered_pairs(size)
    if size <= 4:
        return jax.vmap(entry)(first, second)[place]
    return jax.lax.map(lambda pair: entry(*pair), (first, second))[place]


def _cubature(size: int) -> Rule:
    """Gives a rule whose size was chosen by hand, to keep rows cheap as classes are added."""
    if size <= 3:
        return gauss_hermite(size, {1: 48, 2: 11, 3: 5}[size])
    return sobol(size, 64 if size <= 12 else 256)

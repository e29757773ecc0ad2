"""Negative binomial, gamma, Student t and ordinal regression."""

import abc
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Self

import jax.numpy as jnp
import numpy as np
import scipy  # which loads its slow `stats` on first use
from jax.nn import softplus
from jax.scipy.special import gammaln
from jaxtyping import Float

from avu.core.arrays import Array, Design, Matrix, PerRow, Scalar, Vector
from avu.core.rows import Rows
from avu.models.glm import Logistic, LogLink
from avu.models.linear import UnknownNoise
from avu.models.shaped import PerNode, Shaped, Shapes


@dataclass(frozen=True)
class Dispersed(Shaped):
    """A family with one shape parameter, which sets how far y strays from its mean."""

    @abc.abstractmethod
    def outcome(self, predictor: Array, shape: Array) -> Any:
        """Gives the distribution of y as one of SciPy's, for a shape on the log scale."""


@dataclass(frozen=True)
class NegativeBinomial(LogLink, Dispersed):
    """Negative binomial regression, for overdispersed counts.

    The mean is mu = exp(x.w + offset) and the variance is mu + mu^2 / exp(s), where s is the last
    parameter.
    """

    name = "negative_binomial"
    target = "count"

    def link_loss(self, y: Scalar, predictor: Array, shapes: Shapes) -> Array:
        size, odds = jnp.exp(shapes[0]), predictor - shapes[0]
        ways = gammaln(y + size) - gammaln(size) - gammaln(y + 1)
        return y * softplus(-odds) + size * softplus(odds) - ways

    def outcome(self, predictor: Array, shape: Array) -> Any:
        return scipy.stats.nbinom(np.exp(shape), 1 / (1 + np.exp(predictor - shape)))


@dataclass(frozen=True)
class Gamma(LogLink, Dispersed):
    """Gamma regression, for positive amounts.

    The mean is mu = exp(x.w + offset) and the variance is mu^2 / exp(s), where s is the last
    parameter.
    """

    name = "gamma"
    target = "positive"

    def link_loss(self, y: Scalar, predictor: Array, shapes: Shapes) -> Array:
        shape, log_y = jnp.exp(shapes[0]), jnp.log(jnp.where(y > 0, y, 1.0))  # padding has y = 0
        excess = log_y - predictor
        return shape * (jnp.exp(excess) - excess - shapes[0]) + gammaln(shape) + log_y

    def outcome(self, predictor: Array, shape: Array) -> Any:
        return scipy.stats.gamma(np.exp(shape), scale=np.exp(predictor - shape))

    def simulate(self, rng: np.random.Generator, scores: Design) -> tuple[PerRow, ...]:
        """Simulates amounts with gamma or log-normal noise."""
        n, shape = len(scores), np.exp(rng.uniform(-0.7, 3))
        noises = rng.gamma(shape, 1 / shape, n), rng.lognormal(0, min(1, shape**-0.5), n)
        signal = rng.uniform(0.1, 1.3) * 4 * np.tanh(scores[:, 0] / 4)
        return np.exp(rng.uniform(-2, 5) + signal) * noises[rng.integers(2)], np.zeros(n)


@dataclass(frozen=True)
class StudentT(UnknownNoise, Dispersed):
    """Robust regression, in which (y - x.w - offset) / exp(s) has Student's t distribution.

    The log scale s is the last parameter. The degrees of freedom are fixed, and four is the usual
    choice for a robust fit.

    References:
        Lange, Little and Taylor (1989), Robust Statistical Modeling Using the t Distribution.
    """

    degrees: float = 4.0

    name = "student_t"
    redescending = True
    shape_name = "log_sigma"

    def link_loss(self, y: Scalar, predictor: Array, shapes: Shapes) -> Array:
        half, residual = self.degrees / 2, (y - predictor) * jnp.exp(-shapes[0])
        constant = math.lgamma(half) - math.lgamma(half + 0.5) + math.log(2 * half * math.pi) / 2
        return (half + 0.5) * jnp.log1p(residual**2 / self.degrees) + shapes[0] + constant

    def outcome(self, predictor: Array, shape: Array) -> Any:
        return scipy.stats.t(self.degrees, predictor, np.exp(shape))


@dataclass(frozen=True)
class Ordinal(Shaped):
    """The proportional odds model, for ordered classes.

    With the cutpoints c_k,

        P(y > k) = sigmoid(x.w + offset - c_k).

    The intercept stands for the first cutpoint, so c_0 = 0. The shape parameters are the logarithms
    of the gaps c_k - c_(k-1), which keeps the cutpoints in order.

    References:
        McCullagh (1980), Regression Models for Ordinal Data.
    """

    n_classes: int = 3

    name = "ordinal"
    target = "classes"
    ordered = saturates = True

    @property
    def n_labels(self) -> int:
        return self.n_classes

    @property
    def n_shapes(self) -> int:
        return self.n_classes - 2

    def with_classes(self, n_classes: int) -> Self:
        return type(self)(n_classes)

    def parameter_names(self, columns: list[str], classes: list[str]) -> list[str]:
        return [*columns, *(f"log_gap:{label}" for label in classes[1:-1])]

    def link_loss(self, y: Scalar, predictor: Array, shapes: Shapes) -> Array:
        return self._loss(softplus, y, predictor, shapes)

    def smoothed(self, y: Scalar, mean: PerNode, variance: PerNode, shapes: Shapes) -> PerNode:
        def bend(at: Array) -> Array:
            return Logistic().link_derivatives(np.zeros(1), at, variance)[0]

        return self._loss(bend, y, mean, shapes)

    def mean_probabilities(self, mean: Vector, covariance: Matrix, rows: Rows) -> Design:
        given, shapes, weights = self.conditioned(mean, covariance, rows.x)
        centres = given.means + rows.offset[:, None, None] - _cutpoints(shapes)
        variances = jnp.broadcast_to(given.covariance.clip(0), centres.shape)
        above = Logistic().mean_response(centres.ravel(), variances.ravel()).reshape(centres.shape)
        return -jnp.diff(above @ weights, prepend=1.0, append=0.0).clip(max=0)

    def simulate(self, rng: np.random.Generator, scores: Design) -> tuple[PerRow, ...]:
        """Simulates classes of uneven sizes, cut from a score with logistic or normal noise."""
        n = len(scores)
        noise = (rng.logistic if rng.random() < 0.6 else rng.normal)(size=n)
        latent = np.exp(rng.uniform(-1, 2)) * scores[:, 0] + noise
        shares = np.cumsum(rng.dirichlet(np.full(self.n_classes, 3.0)))[:-1]
        return np.digitize(latent, np.quantile(latent, shares)).astype(float), np.zeros(n)

    def _loss(
        self, bend: Callable[[Array], Array], y: Scalar, predictor: Array, shapes: Shapes
    ) -> Array:
        """Gives -log P(y), where `bend` is softplus or its average over a Gaussian predictor.

        The probability of a class between two cutpoints factorises, so its log needs no
        subtraction:

            sigmoid(a) - sigmoid(a - gap) = sigmoid(a) sigmoid(gap - a) (1 - exp(-gap)).
        """
        own, cutpoints = (jnp.rint(y) == jnp.arange(self.n_classes))[:, None], _cutpoints(shapes)
        lower, upper = (own[1:] * cutpoints).sum(0), (own[:-1] * cutpoints).sum(0)
        between = (own[1:-1] * jnp.log(-jnp.expm1(-jnp.exp(shapes)))).sum(0)
        return ~own[0] * bend(lower - predictor) + ~own[-1] * bend(predictor - upper) - between


def _cutpoints(shapes: Shapes) -> Float[Array, "cut node"]:
    return np.tri(len(shapes) + 1, len(shapes), -1) @ jnp.exp(shapes)

"""Likelihoods that exist only to be trained on, so that one network meets every kind of loss.

Random smooth losses stand for users' own, and random intercepts for hierarchical models.
"""

from dataclasses import dataclass
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.special import ndtr
from jaxtyping import Float
from scipy import special

from avu.core.arrays import Array, Design, Matrix, PerRow, Scalar, Vector
from avu.core.errors import InputError
from avu.core.gaussian import Gaussian
from avu.core.rows import Rows
from avu.models.catalogue import MODELS
from avu.models.expectations import DenseThirdOrder, Moments
from avu.models.family import Family
from avu.models.glm import SAFE_EXPONENT, Binomial, GeneralisedLinear, Logistic, Poisson
from avu.models.linear import Linear
from avu.models.shaped import PerNode, Shaped, Shapes
from avu.research.training.simulation import (
    Problem,
    Shape,
    Simulator,
    Source,
    log_uniform,
    simulate_columns,
    standardised,
)

# A row's amplitude, slope and centre for each of the curves below.
CurveSettings: TypeAlias = Float[Array, "n curve 3"]
_SOFTPLUS, _EXPONENTIAL, _HINGE, _WELL, _LINE = range(5)
# The columns of a grouped table that are not groups: the intercept and up to four features.
_FIXED = 5


def _curves(z: PerRow, variance: PerRow) -> Float[Array, "curve 4 n"]:
    """Averages five curves, and their first three derivatives, over a normal input.

    The curves are softplus(z), exp(z), a smooth squared hinge whose second derivative is Phi(z),
    the well -phi(z), and z. Smoothing the hinge or the well only rescales its input to t = z /
    sqrt(1 + variance), so their averages have closed forms.

    Args:
        z, variance: The input's mean and variance, for each row and curve.

    Returns:
        For each curve, its averaged value and derivatives at each row.
    """
    z, variance = z.T, variance.T
    width = jnp.sqrt(1 + variance[_HINGE : _WELL + 1])
    t = z[_HINGE : _WELL + 1] / width
    density, mass = jnp.exp(-(t**2) / 2) / np.sqrt(2 * np.pi), ndtr(t[0])
    ramp = z[_HINGE] * mass + width[0] * density[0]
    hinge = (z[_HINGE] * ramp + width[0] ** 2 * mass) / 2, ramp, mass, density[0] / width[0]
    hermite = -1, t[1], 1 - t[1] ** 2, t[1] ** 3 - 3 * t[1]
    zero = jnp.zeros_like(mass)
    return jnp.array(
        [
            Logistic().link_derivatives(zero, z[_SOFTPLUS], variance[_SOFTPLUS]),
            [jnp.exp(z[_EXPONENTIAL] + variance[_EXPONENTIAL] / 2)] * 4,
            hinge,
            [part * density[1] / width[1] ** (k + 1) for k, part in enumerate(hermite)],
            [z[_LINE], zero + 1, zero, zero],
        ]
    )


@dataclass(frozen=True)
class RandomLoss(GeneralisedLinear):
    """l(t) = sum_j a_j curve_j(b_j (t - c_j)). Each row's a, b and c are its `known` values.

    So one compiled program serves every such likelihood. y only tells requests a row's class.
    """

    name = "random"

    def targets(self, rows: Rows) -> Any:
        """Returns each row's settings of the curves, which take the place of a target."""
        return rows.known

    def link_loss(self, y: CurveSettings, predictor: PerRow) -> PerRow:
        """Returns each row's loss l(t) at its linear predictor t."""
        return self.link_derivatives(y, predictor, jnp.zeros_like(predictor))[0]

    def link_derivatives(
        self, y: CurveSettings, mean: PerRow, variance: PerRow
    ) -> tuple[PerRow, ...]:
        """Returns l and its first three derivatives, averaged over t ~ N(mean, variance).

        The derivative of order k is sum_j a_j b_j^k curve_j^(k)(b_j (t - c_j)).
        """
        amplitude, slope, centre = y[..., 0], y[..., 1], y[..., 2]
        curves = _curves(slope * (mean[:, None] - centre), slope**2 * variance[:, None])
        return tuple(((amplitude * slope**k).T * curves[:, k]).sum(0) for k in range(4))

    def initial_mean(self, rows: Rows) -> Float[jax.Array, " d"]:
        """Starts the fit where counts that follow the exponential curve would have their mean."""
        known: Any = rows.known
        counts = rows._replace(y=(known[:, _EXPONENTIAL, 0] > 0) * rows.y.clip(0) + 0.5)
        return Poisson().initial_mean(counts) * (known[0, _EXPONENTIAL, 1] == 1)

    def simulate(self, rng: np.random.Generator, scores: Design) -> tuple[PerRow, ...]:
        """Draws a kind of loss, and returns targets, offsets and each row's settings of the curves.

        Like every range in the simulators, these were chosen by hand to vary the tables.
        """
        kinds = _classification, _binomial, _counts, _robust, _exponential_family
        settings = np.zeros((len(scores), 5, 3))
        settings[:, _LINE, 1] = 1.0
        kind = kinds[rng.choice(len(kinds), p=[0.25, 0.12, 0.3, 0.13, 0.2])]
        return *kind(rng, scores, settings), settings


def _set(settings: Any, curve: int, amplitude: Any, slope: Any = 1.0, centre: Any = 0.0) -> None:
    settings[:, curve] = np.stack(np.broadcast_arrays(amplitude, slope, centre), -1)


def _classification(rng: np.random.Generator, scores: Design, settings: Any) -> tuple[PerRow, ...]:
    """Each class has its own loss, as under a skewed link. A squared hinge is close to probit."""
    y, offset = Logistic().simulate(rng, scores)
    symmetric, label = rng.random() < 0.6, y.astype(int)
    for curve in [[_HINGE], [_SOFTPLUS], [_HINGE, _SOFTPLUS]][rng.choice(3, p=[0.45, 0.4, 0.15])]:
        sizes = np.exp(rng.normal(0, 0.3, (3, 2)))[:, label * (not symmetric)]
        sign, hinged = 1 - 2 * y, curve == _HINGE
        _set(settings, curve, sizes[0], sign * sizes[1] / (1 + hinged), -sign * hinged * sizes[2])
    if rng.random() < 0.15:  # the zeros of a complementary log-log link
        settings[label == 0, :_LINE] = 0.0
        _set(settings, _EXPONENTIAL, 1 - y, 0.999 * (1 - y))
    return y, offset


def _binomial(rng: np.random.Generator, scores: Design, settings: Any) -> tuple[PerRow, ...]:
    y, offset, trials = Binomial(Logistic()).simulate(rng, scores)
    _set(settings, _SOFTPLUS, trials)
    _set(settings, _LINE, -y)
    return y / trials, offset


def _counts(rng: np.random.Generator, scores: Design, settings: Any) -> tuple[PerRow, ...]:
    y, offset = Poisson().simulate(rng, scores)
    _set(settings, _EXPONENTIAL, 1.0)
    _set(settings, _LINE, -y)
    return y, offset


def _robust(rng: np.random.Generator, scores: Design, settings: Any) -> tuple[PerRow, ...]:
    """A smooth absolute or tilted error, sometimes with a well that makes it non-convex."""
    y, offset = Linear().simulate(rng, scores)
    y, slope = standardised(y), log_uniform(rng, 0.7, 8)
    _set(settings, _SOFTPLUS, amplitude := log_uniform(rng, 0.5, 4), slope, y)
    _set(settings, _LINE, -amplitude * slope * rng.beta(4, 4))
    _set(settings, _WELL, amplitude * rng.choice([0, 1, 3]), slope / 2, y)
    return y, offset


def _exponential_family(
    rng: np.random.Generator, scores: Design, settings: Any
) -> tuple[PerRow, ...]:
    """A(t) - y t for a random convex A, and a y of mean A' and of any dispersion."""
    n = len(scores)
    t = log_uniform(rng, 0.2, 1.5) * 4 * np.tanh(scores[:, 0] / 4) + rng.normal()
    mean, variance = np.zeros((2, n))
    for curve in rng.permutation(3)[: rng.integers(1, 4)]:
        a, b = log_uniform(rng, 0.3, 30), rng.choice([-1, 1]) * rng.uniform(0.4, 1.5)
        c = rng.normal()
        _set(settings, curve, a, b, c)
        z = b * (t - c)
        chance, mass = special.expit(z), special.ndtr(z)
        ramp = z * mass + np.exp(-(z**2) / 2) / np.sqrt(2 * np.pi)
        first, second = [(chance, chance * (1 - chance)), (np.exp(z),) * 2, (ramp, mass)][curve]
        mean, variance = mean + a * b * first, variance + a * b**2 * second
    y = mean + log_uniform(rng, 0.5, 4) * np.sqrt(variance) * rng.standard_t(rng.uniform(3, 20), n)
    _set(settings, _LINE, -y)
    return y, np.zeros(n)


@dataclass(frozen=True)
class RandomIntercepts(Shaped):
    """Each column after the first few is a group, whose effect is N(0, exp(s_0)).

    A `centred` model has the effects as parameters, and otherwise the effects over their scale.
    A `normal` one has a noise exp(s_1). Any other has the loss a softplus(t) + b exp(t) - y t, for
    `known` a and b.
    """

    centred: bool
    normal: bool

    name = "random_intercepts"

    @property
    def n_shapes(self) -> int:
        """The number of log scales: the effects', and the noise's if there is one."""
        return 1 + self.normal

    def targets(self, rows: Rows) -> Any:
        """Returns the targets with each row's a and b."""
        return rows.y, rows.known

    def designs(self, x: Design) -> Float[Array, "n k c"]:
        """Splits the fixed columns from the groups', unless the model is centred."""
        fixed = np.arange(x.shape[1]) < _FIXED
        return x[:, None] if self.centred else x[:, None] * np.stack([fixed, ~fixed])

    def loadings(self, shapes: Shapes) -> Float[Array, "k node"]:
        """Returns the factor of each design: 1, and exp(s_0) for the groups' if it is apart."""
        return jnp.exp(np.arange(2.0 - self.centred)[:, None] * shapes[0])

    def link_loss(self, y: Any, predictor: Array, shapes: Shapes) -> Array:
        """Returns each row's loss at its linear predictor and the log scales."""
        return self.smoothed(y, predictor, jnp.zeros_like(predictor), shapes)

    def smoothed(self, y: Any, mean: PerNode, variance: PerNode, shapes: Shapes) -> PerNode:
        """Averages each row's loss over t ~ N(mean, variance), at fixed log scales.

        normal:       ((y - mean)^2 + variance) exp(-2 s_1) / 2 + s_1
        otherwise:    a E softplus(t) + b exp(mean + variance / 2) - y mean
        """
        y, (trials, exposure) = y
        if self.normal:
            return ((y - mean) ** 2 + variance) * jnp.exp(-2 * shapes[1]) / 2 + shapes[1]
        bend = Logistic().link_derivatives(np.zeros(1), mean, variance)[0]
        rate = jnp.exp((mean + variance / 2).clip(max=SAFE_EXPONENT))
        return trials * bend + exposure * rate - y * mean

    def anchors(self, n_columns: int) -> Vector:
        """Marks the log scales among the parameters, as a NumPyro model does."""
        return (np.arange(self.n_parameters(n_columns)) >= n_columns).astype(float)

    def log_prior(self, prior: Gaussian, parameters: Vector) -> Scalar:
        """Returns the log prior, in which a centred model's effects are N(0, exp(s_0))."""
        penalty = self._penalty(parameters, jnp.zeros_like(prior.precision))
        return prior.log_density(parameters) - self.centred * penalty

    def with_penalty(self, data: Any, mean: Vector, covariance: Matrix) -> Any:
        """Adds a centred model's hierarchical prior to the rows' expected loss and derivatives."""
        if not self.centred:
            return data
        hessian = jax.hessian(self._penalty)
        value, gradient = jax.value_and_grad(self._penalty)(mean, covariance)
        own: Any = Moments(value, gradient, hessian(mean, covariance))
        if isinstance(data, DenseThirdOrder):
            fourth = 4 * (own.hessian - hessian(mean, covariance / 2))
            own = DenseThirdOrder(jax.jacfwd(hessian)(mean, covariance), fourth)
        return jax.tree.map(jnp.add, data, own)

    def _penalty(self, mean: Vector, covariance: Matrix) -> Scalar:
        """E[-log N(effects; 0, exp(s))], less the standard normal that the prior already has."""
        at = mean.size - self.n_shapes
        effects, spread = mean[_FIXED:at], jnp.trace(covariance[_FIXED:at, _FIXED:at])
        tilted = ((effects - 2 * covariance[_FIXED:at, at]) ** 2).sum() + spread
        precision = jnp.exp(2 * covariance[at, at] - 2 * mean[at])
        return (precision * tilted - effects @ effects - spread) / 2 + effects.size * mean[at]


@dataclass(frozen=True)
class GroupedTables(Source):
    """Tables for `RandomIntercepts`: uneven groups, with normal, binary or counted outcomes."""

    min_rows: int

    def draw(self, rng: np.random.Generator, model: Family, shape: Shape) -> Problem:
        """Simulates a few features, one grouping with its effects, and an outcome."""
        assert isinstance(model, RandomIntercepts)
        fewest = min(max(self.min_rows, shape.rows // 4), shape.rows)
        n = round(log_uniform(rng, fewest, shape.rows))
        features, scores = simulate_columns(rng, n, int(rng.integers(1, _FIXED)), 1)
        width = shape.n_columns(model) - _FIXED
        count = width if model.centred else rng.integers(-(-width // 3), width + 1)
        sizes = rng.lognormal(0, rng.uniform(0.1, 1.4), count)
        group = rng.choice(count, n, p=sizes / sizes.sum())
        effects = log_uniform(rng, 0.15, 2) * rng.standard_t(rng.uniform(4, 30), count)
        t = rng.uniform(0, 1.2) * scores[:, 0] + effects[group] + rng.normal()
        t, known = 5 * np.tanh(t / 5), np.zeros((n, 2))
        noisy = t + rng.choice([0, 0, 0.5]) * rng.normal(size=n)
        if model.normal:
            y = t + log_uniform(rng, 0.3, 2) * rng.standard_t(rng.uniform(4, 30), n)
        elif rng.random() < 0.65:
            known[:, 0] = np.ceil(rng.random(n) * rng.choice([1, 1, 10, 50]))
            y = rng.binomial(known[:, 0].astype(int), special.expit(noisy))
        else:
            known[:, 1] = log_uniform(rng, 0.3, 10)
            y = rng.poisson(known[:, 1] * np.exp(noisy))
        x = np.zeros((n, _FIXED + width))
        x[:, 0], x[:, 1 : 1 + features.shape[1]] = 1.0, standardised(features)
        x[np.arange(n), _FIXED + group] = 1.0
        return Problem(Rows.of(x, y, None, known), 1.0, False)


_FOR_TRAINING: dict[str, Family] = {
    "random": RandomLoss(),
    "centred": RandomIntercepts(centred=True, normal=False),
    "centred_normal": RandomIntercepts(centred=True, normal=True),
    "noncentred": RandomIntercepts(centred=False, normal=False),
    "noncentred_normal": RandomIntercepts(centred=False, normal=True),
}


def named_model(name: str) -> Family:
    """Returns a built-in likelihood, or one of those that exist only to be trained on."""
    known = MODELS | _FOR_TRAINING
    if name not in known:
        raise InputError(f"unknown model {name!r} in tasks.shapes; choose from {', '.join(known)}")
    return known[name]


def source_for(model: Family, usual: Source) -> Source:
    """Returns a source of grouped tables for a hierarchical model, and otherwise `usual`."""
    if isinstance(model, RandomIntercepts) and isinstance(usual, Simulator):
        return GroupedTables(usual.min_rows)
    return usual

"""Integrates out the effects of nested groups, by adaptive Gauss-Hermite quadrature.

A row's predictor is t + z.v, where v holds its groups' effects and has a standard normal prior. The
nodes are centred on the effects' conditional mode, and spread by the curvature there. They are held
fixed under differentiation. So each derivative of the log integral is itself a quadrature, of a
cumulant under the effects' conditional posterior.

References:
    Pinheiro and Chao (2006), Efficient Laplacian and adaptive Gaussian quadrature algorithms for
    multilevel generalized linear mixed models.
"""

import itertools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float

from avu.core.arrays import Array, Design, Matrix, PerRow
from avu.core.averages import Rule, gauss_hermite
from avu.models.mixed.elimination import Nesting, substituted

# Nodes along each axis, by the number of effects that a row reads. They are chosen by hand.
_PER_AXIS = {1: 33, 2: 9, 3: 5, 4: 3}
_STRETCHED, _REACH = 25, 16.0
MAX_EFFECTS = max(_PER_AXIS)
# Newton's method squares its error, so after so short a step the mode is exact to rounding.
_SHORT, _MAX_STEPS = 1e-7, 200


def _rule(size: int, per_axis: int) -> Rule:
    """Gives a rule for a standard normal. With many nodes it reaches far beyond Gauss-Hermite's.

    A group whose few outcomes all agree has a posterior with one steep side, and one as wide as the
    prior. So the nodes are then even in asinh(v / 3), which puts them close together at the centre.
    """
    if per_axis < _STRETCHED:
        return gauss_hermite(size, per_axis)
    even = np.linspace(-1, 1, per_axis) * np.arcsinh(_REACH / 3)
    line = 3 * np.sinh(even)
    weights = np.prod(
        list(itertools.product(np.cosh(even) * np.exp(-(line**2) / 2), repeat=size)), 1
    )
    return Rule(np.array(list(itertools.product(line, repeat=size))), weights / weights.sum())


class Integrand(NamedTuple):
    """The rows' likelihood, as a function of their groups' effects.

    Attributes:
        loss: Gives each row's loss, times its weight, at predictors of the shape (row, node).
        predictor, z: Each row's t and z.
        nesting: The groups.
        quadratic: Whether the loss is a quadratic, so that one step and three nodes are exact.
    """

    loss: Callable[[Array], Array]
    predictor: PerRow
    z: Design
    nesting: Nesting
    quadratic: bool

    def slopes(self, predictors: Array) -> tuple[Array, Array]:
        """Gives the first and second derivatives of `loss`."""
        first = jax.grad(lambda at: self.loss(at).sum())
        return jax.jvp(first, (predictors,), (jnp.ones_like(predictors),))

    def shifts(self, effects: Float[Array, "q n a"]) -> Float[Array, "n a"]:
        """Gives z.v for each row and each value of the effects."""
        return (self.z.T[:, :, None] * effects).sum(0)

    def mode(self) -> tuple[Float[Array, "q n 1"], list[Array]]:
        """Finds the effects' conditional mode. No gradient passes through it.

        A Newton step that would move a predictor by m is cut by the factor log(1 + m) / m. That
        lowers any loss whose third derivative is at most its second (Bach 2010).

        Returns:
            The mode as each row reads it, and the Cholesky factor there, as `substituted` takes it.

        References:
            Bach (2010), Self-concordant analysis for logistic regression.
        """
        predictor, z = jax.lax.stop_gradient((self.predictor, self.z))
        nesting, shares, shifts = self.nesting, self.nesting.shares(), self._replace(z=z).shifts

        def advance(search: Any) -> Any:
            effects, _, _, count = search
            slope, curvature = self.slopes(predictor[:, None] + shifts(effects))
            descent = -slope * z - shares * effects[..., 0].T
            outer = curvature[:, :, None] * z[:, :, None] * z[:, None, :]
            products = nesting.summed(jnp.concatenate([outer, descent[:, :, None]], 2))
            lines = nesting.by_row(nesting.eliminated(products.transpose(1, 2, 0)))
            step = substituted(lines, [line[:, -1:] for line in lines])
            if self.quadratic:
                return effects + step, lines, 0.0, count
            moves, top = jnp.abs(shifts(step)) * (curvature != 0), nesting.of_rows[-1]
            move = jax.ops.segment_max(moves, top, nesting.size)[top] + 1e-30
            return effects + step * jnp.log1p(move) / move, lines, move.max(), count + 1

        def unfinished(search: Any) -> Any:
            return (search[2] > _SHORT) & (search[3] < _MAX_STEPS)

        n, q = z.shape
        start = jnp.zeros((q, n, 1)), [jnp.ones((n, q + 1 - i)) for i in range(q)], jnp.inf, 0
        end: Any = (
            advance(start) if self.quadratic else jax.lax.while_loop(unfinished, advance, start)
        )
        return jax.lax.stop_gradient(end[:2])


class Integral:
    """The integral of an `Integrand` over the effects, with its derivatives in the predictors.

    Args:
        integrand: What to integrate.
        finer: Whether to take twice the nodes along each axis, as a check.

    Attributes:
        losses: -log of each outermost group's marginal likelihood.
    """

    def __init__(self, integrand: Integrand, finer: bool = False):
        nesting, q = integrand.nesting, integrand.z.shape[1]
        per_axis = 3 if integrand.quadratic else _PER_AXIS[q] * (1 + finer)
        nodes, (mode, lines) = _rule(q, per_axis).nodes.T, integrand.mode()
        self._integrand, self._effects = integrand, mode + substituted(lines, nodes[:, None])
        self._predictors = integrand.predictor[:, None] + integrand.shifts(self._effects)
        # The prior over the density of the nodes. An effect's rows each take a share of its term.
        pivots = jnp.stack([line[:, :1] for line in lines])
        ratios = (self._effects**2 - nodes[:, None] ** 2) / 2 + jnp.log(pivots)
        of_prior = (nesting.shares().T[:, :, None] * ratios).sum(0)
        losses = nesting.summed(integrand.loss(self._predictors) + of_prior)
        # For each depth, the posterior of its nodes given those of the depths around it.
        self._chances: list[Array] = []
        for depth, width in enumerate(nesting.widths):
            weights = np.log(_rule(width, per_axis).weights)[:, None]
            logs = weights - losses.reshape(nesting.size, len(weights), -1)
            totals = jax.nn.logsumexp(logs, 1)
            self._chances.append(jnp.exp(logs - totals[:, None]))
            losses = nesting.outwards(-totals, depth)
        self.losses = losses[:, 0]

    def hessian(self, x: Design) -> Matrix:
        """Gives the Hessian of the signed sum of `losses` in b, where the predictors gain x.b.

        It is the posterior mean of the rows' Hessian, less the posterior variance of their gradient
        (Louis 1982). That variance is a sum over the depths.

        References:
            Louis (1982), Finding the observed information matrix when using the EM algorithm.
        """
        nesting, (slopes, curvatures) = self._integrand.nesting, self._slopes()
        scores, deviations = nesting.summed(slopes[:, :, None] * x[:, None]), []
        for depth, chances in enumerate(self._chances):
            scores = scores.reshape(*chances.shape, -1)
            mean = (chances[..., None] * scores).sum(1)
            deviations.append((scores - mean[:, None]).reshape(-1, x.shape[1]))
            scores = nesting.outwards(mean, depth)
        joint: Array = jnp.sign(nesting.weights)[:, None]
        variance: Array = np.zeros(())
        for depth, chances in reversed(list(enumerate(self._chances))):
            joint = (chances * nesting.inwards(joint, depth)[:, None]).reshape(nesting.size, -1)
            variance = variance + deviations[depth].T @ (joint.reshape(-1, 1) * deviations[depth])
        curvature = (joint[nesting.of_rows[0]] * curvatures).sum(1)
        return x.T @ (curvature[:, None] * x) - variance

    def factored_hessian(self) -> tuple[PerRow, Float[Array, "n q"]]:
        """Gives each group's Hessian in its rows' predictors as diag(d) - c c', for one depth.

        Here d is the posterior mean of each row's curvature, and c is the covariance of its slope
        with the whitened effects. That is exact for a quadratic loss. Otherwise it leaves out the
        small part of the slopes' variance that is not linear in the effects.
        """
        nesting, (slopes, curvatures) = self._integrand.nesting, self._slopes()
        chances = self._chances[0][nesting.of_rows[0], :, 0]

        def mean(values: Array) -> Array:
            return (chances * values).sum(1, keepdims=True)

        basis = [jnp.ones_like(chances)]
        for effect in self._effects:
            for known in basis:
                effect = effect - mean(effect * known) * known
            basis.append(effect / jnp.sqrt(mean(effect**2)))
        return mean(curvatures)[:, 0], jnp.hstack([mean(slopes * known) for known in basis[1:]])

    def _slopes(self) -> tuple[Array, Array]:
        return self._integrand.slopes(self._predictors)

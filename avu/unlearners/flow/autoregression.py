"""An autoregressive flow: the invertible map that bends a Gaussian.

The map takes standard normal noise e to whitened parameters u, one axis at a time:

    u_k = shift_k + exp(log_scale_k) m_k(e_k).

The shift, the scale and the skew of m_k depend only on the earlier axes, and m_k is increasing and
onto. So the Jacobian is triangular with a positive diagonal, and the map is invertible everywhere,
whatever its coefficients are. Both directions are in closed form, and cost O(d^3) for each point.

References:
    Papamakarios, Pavlakou and Murray (2017), Masked autoregressive flow for density estimation.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float

from avu.core.arrays import Array, Matrix, PerDraw, Scalar, Vector, Vectors
from avu.core.compilation import compiled


class Marginal(NamedTuple):
    """An increasing map of one axis, which changes first its tails and then its skew.

        v = e sqrt((1 + a e^2) / (1 + b e^2))
        m = v + r (sqrt(1 + c^2 v^2) - 1) / c,    c = 2 skew / r

    Near zero that is e + skew e^2 + (a - b) e^3 / 2. Far out it is linear, so it never folds.

    Attributes:
        heavier, lighter: a and b, which are positive.
        asymmetry: r, between 0 and 1. The slopes of the second map tend to 1 - r and 1 + r.
    """

    heavier: Any
    lighter: Any
    asymmetry: Any

    def forward(self, e: PerDraw, skew: PerDraw) -> tuple[PerDraw, PerDraw]:
        """Returns m and dm/de."""
        above, below = 1 + self.heavier * e * e, 1 + self.lighter * e * e
        stretch = jnp.sqrt(above / below)
        v = e * stretch
        tilt = 2 * skew * v
        root = jnp.sqrt(1 + (tilt / self.asymmetry) ** 2)
        slope = stretch * (1 + 1 / below - 1 / above) * (1 + tilt / root)
        return v + v * tilt / (1 + root), slope

    def inverse(self, m: PerDraw, skew: PerDraw) -> PerDraw:
        """Returns e. Each map is undone by the root of a quadratic, in a form that keeps digits."""
        r = self.asymmetry
        y = 2 * skew * m / r
        v = m * (1 - r * (y + 2 * r) / (1 + jnp.sqrt(1 + y * (y + 2 * r)))) / (1 - r * r)
        b = 1 - self.lighter * v * v
        total = jnp.abs(b) + jnp.sqrt(b * b + 4 * self.heavier * v * v)
        far = total * self.lighter / (2 * self.heavier * jnp.maximum(1 - b, 1))
        return v * jnp.sqrt(jnp.where(b > 0, 2 / total, far))


class Conditioner(NamedTuple):
    """How each axis's map depends on the earlier axes. Every array has one entry for each axis k.

    Let x hold the earlier axes' values, times `gain`, and zeros from k on. For each of m symmetric
    matrices A_l, let P_l be x' A_l x less its mean, and B_l be (A_l x)_k. Then

        (shift, log scale, skew) = constant + linear x + quadratic P + (cubic . P B, 0, 0).

    The first d matrices are the slices of the third derivative, so the terms in P can cancel a
    cubic in the log density. Those in P B can cancel a quartic sum_l w_l (u' A_l u)^2.

    Attributes:
        forms: Row k of each A_l.
        gain, constant, linear, quadratic, cubic: As above.
        damping: For x, the shift and the log scale. Each value v becomes v / sqrt(1 + damping v^2),
            so all are bounded and the flow's tails are Gaussian.
        marginal: The map of the axis's own noise.
    """

    forms: Float[Array, "d m d"]
    gain: Vector
    constant: Float[Array, "d 3"]
    linear: Float[Array, "d 3 d"]
    quadratic: Float[Array, "d 3 m"]
    cubic: Float[Array, "d m"]
    damping: Float[Array, "d 3"]
    marginal: Marginal


class Flow(NamedTuple):
    """The distribution of mean + root u, where u is the autoregressive map of normal noise.

    It is a pytree, and has the methods `draws` and `log_density` of a `Gaussian`.

    Attributes:
        mean: That of the Gaussian which it bends.
        root, whitener: A square root of that Gaussian's covariance, and its inverse.
        log_determinant: log |det root|.
        conditioner: The map's coefficients.
    """

    mean: Vector
    root: Matrix
    whitener: Matrix
    log_determinant: Scalar
    conditioner: Conditioner

    def draws(self, noise: Vectors) -> Vectors:
        """Turns each vector of standard normal noise into a draw."""
        return _draws(self, noise)

    def log_density(self, points: Vectors) -> Float[Array, "*stack"]:
        """Returns the log density at a point, or at each of a stack of points."""
        return self.inverted(points)[1]

    def inverted(self, points: Vectors) -> tuple[Vectors, Float[Array, "*stack"]]:
        """Returns the noise that `draws` would turn into each point, and the log density there."""
        return _inverted(self, points)

    def mapped(self, matrix: Matrix, shift: Vector) -> "Flow":
        """Returns the flow of matrix W + shift, on the host."""
        return Flow(
            matrix @ self.mean + shift,
            matrix @ self.root,
            np.linalg.solve(matrix.T, self.whitener.T).T,
            self.log_determinant + np.linalg.slogdet(matrix)[1],
            self.conditioner,
        )


@compiled()
def _draws(flow: Flow, noise: Vectors) -> Vectors:
    whitened, _ = _sweep(flow.conditioner, noise.reshape(-1, noise.shape[-1]), inverse=False)
    return (flow.mean + whitened @ flow.root.T).reshape(noise.shape)


@compiled()
def _inverted(flow: Flow, points: Vectors) -> tuple[Vectors, Float[Array, "*stack"]]:
    size = flow.mean.size
    whitened = (points - flow.mean).reshape(-1, size) @ flow.whitener.T
    noise, log_slopes = _sweep(flow.conditioner, whitened, inverse=True)
    log_normal = -((noise**2).sum(1) + size * float(np.log(2 * np.pi))) / 2
    log_density = log_normal - log_slopes - flow.log_determinant
    return noise.reshape(points.shape), log_density.reshape(points.shape[:-1])


def _sweep(conditioner: Conditioner, given: Vectors, inverse: bool) -> tuple[Vectors, PerDraw]:
    """Maps noise to whitened values, or back, and gives log det du/de at each point.

    The points lie along the last axis while it runs, so that each operation is a long vector's.
    """
    dtype, (count, size) = conditioner.gain.dtype, given.shape

    def step(carry: Any, axis: tuple[Scalar, Conditioner, PerDraw]) -> tuple[Any, Any]:
        (x, forms), (k, own, value) = carry, axis
        slopes, linear = jnp.split(jnp.concatenate([own.forms, own.linear]) @ x, [len(forms)])
        shift, log_scale, skew = own.constant[:, None] + linear + own.quadratic @ forms
        # Taking off the skew keeps the mean, as the Hermite polynomial e^2 - 1 does.
        shift = _damped(shift - skew + own.cubic @ (forms * slopes), own.damping[1])
        scale = jnp.exp(_damped(log_scale, own.damping[2]))
        e = own.marginal.inverse((value - shift) / scale, skew) if inverse else value
        moved, slope = own.marginal.forward(e, skew)
        u = value if inverse else shift + scale * moved
        seen = own.gain * _damped(u, own.damping[0])
        forms += 2 * seen * slopes + own.forms[:, k, None] * (seen**2 - own.gain**2)
        return (x.at[k].set(seen), forms), (e if inverse else u, scale * slope)

    start = jnp.zeros((size, count), dtype), jnp.zeros((conditioner.forms.shape[1], count), dtype)
    axes = jnp.arange(size), conditioner, given.T.astype(dtype)
    found, slopes = jax.lax.scan(step, start, axes)[1]
    return found.T, jnp.log(slopes).sum(0)


def _damped(value: PerDraw, damping: Scalar) -> PerDraw:
    return value * jax.lax.rsqrt(1 + damping * value * value)

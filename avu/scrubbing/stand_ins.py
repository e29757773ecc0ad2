"""Stand-ins for the retained rows, drawn from sums that forget exactly."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float

from avu.core.arrays import Array, Code
from avu.core.compilation import compiled
from avu.core.rows import Rows

# Chosen by hand: above this many squares in all, only each input's own square is kept.
_MAX_SQUARES = 2**25


class Moments(NamedTuple):
    """For each class, the count of its rows, their sum, and the sum of their (outer) squares."""

    counts: Float[Array, " k"]
    sums: Float[Array, "k c"]
    squares: Float[Array, "k c *c"]

    def less(self, erased: "Moments") -> "Moments":
        return jax.tree.map(lambda whole, part: whole - part, self, erased)


def moments_of(rows: Rows, n_classes: int, statistic: str) -> Moments:
    """On the host and in float64, so that no trace of a subtracted row is left by rounding."""
    full = statistic == "kronecker" and n_classes * rows.x.shape[1] ** 2 <= _MAX_SQUARES
    classes = (rows.x[(rows.y == k) & (rows.weight > 0)].astype(float) for k in range(n_classes))
    parts = [(len(x), x.sum(0), x.T @ x if full else (x**2).sum(0)) for x in classes]
    return Moments(*map(np.array, zip(*parts, strict=True)))


@compiled(1)
def stand_ins(moments: Moments, count: int, seed: Code) -> Rows:
    """About `count` rows, from a Gaussian for each class that has that class's moments.

    The classes take turns, and the draws come in mirrored pairs. The rows' weights, of mean 1,
    restore each class's share.
    """
    n_classes, n_inputs = moments.sums.shape
    noise = jax.random.normal(
        jax.random.key(seed), (n_classes, -(-count // (2 * n_classes)), n_inputs), jnp.float32
    )

    def of_class(part: tuple[Moments, Array]) -> Array:
        (n, total, squares), normal = part
        mean, squares = total / jnp.maximum(n, 1), squares / jnp.maximum(n, 1)
        if squares.ndim == 1:
            spread = normal * jnp.sqrt(jnp.maximum(squares - mean**2, 0))
        else:
            jitter = (1e-6 * jnp.diag(squares).max() + 1e-9) * jnp.eye(n_inputs)
            root = jnp.linalg.cholesky(squares - mean[:, None] * mean + jitter)
            spread = normal @ root.T.astype(normal.dtype)
        return (mean + jnp.stack([spread, -spread], 1).reshape(-1, n_inputs)).astype(normal.dtype)

    x = jax.lax.map(of_class, (moments, noise)).swapaxes(0, 1)
    y = jnp.tile(jnp.arange(n_classes), len(x))
    weight = (moments.counts / moments.counts.mean())[y].astype(x.dtype)
    return Rows(x.reshape(-1, n_inputs), y.astype(x.dtype), 0 * weight, weight)

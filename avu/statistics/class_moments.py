"""Each class's moments of the inputs, which forget exactly, and synthetic rows drawn from them."""

from typing import TypeAlias

import jax
import jax.numpy as jnp
from jaxtyping import Float

from avu.core.arrays import Array, Code
from avu.core.compilation import compiled
from avu.core.rows import Rows
from avu.models.expectations import sum_over_chunks

ClassMoments: TypeAlias = Float[Array, "k _ c+1"]
# Chosen by hand: above this many products in all, only each input's own square is kept.
_MAX_PRODUCTS = 2**25


@compiled(1, 2)
def class_moments(rows: Rows, n_classes: int, covariances: bool) -> ClassMoments:
    """Sums z z' over the rows of each class, for z = (1, x).

    It computes in float64 where JAX allows that, so that rounding leaves no trace of a row that is
    subtracted later.

    Args:
        rows: Their targets are classes, numbered from zero.
        n_classes: How many classes there are.
        covariances: Whether to keep the products of different inputs, if there is room for them.

    Returns:
        A matrix for each class, whose first line has its count and its sum of x. Without the
        products it has one more line, which is the diagonal.
    """
    whole = covariances and n_classes * rows.x.shape[1] ** 2 <= _MAX_PRODUCTS

    def of_chunk(chunk: Rows) -> Array:
        z = jnp.pad(chunk.x.astype(float), [(0, 0), (1, 0)], constant_values=1)
        return z.T * chunk.weight @ z if whole else chunk.weight @ jnp.stack([z, z**2])

    def of_class(label: Code) -> Array:
        # The other rows go last and become padding, which the sum skips.
        own = (rows.y == label) & (rows.weight != 0)
        alone = rows.each(lambda part: jnp.where(own, part.T, 0).T).take(jnp.argsort(~own))
        return sum_over_chunks(of_chunk, alone, 256)

    return jax.lax.map(of_class, jnp.arange(n_classes))


def synthetic_rows(moments: ClassMoments, seed: Code, count: int) -> Rows:
    """Draws rows from a Gaussian for each class, with that class's mean and covariance.

    The classes take turns, and the draws come in antithetic pairs.

    Args:
        moments: From `class_moments`.
        seed: For the draws.
        count: About how many rows to draw.

    Returns:
        Rows in float32. Their weights have a mean of 1, and restore each class's share.
    """
    counts, n_classes, n_inputs = moments[:, 0, 0], len(moments), moments.shape[2] - 1
    shape = n_classes, -(-count // (2 * n_classes)), n_inputs
    noise = jax.random.normal(jax.random.key(seed), shape, jnp.float32)

    def of_class(part: tuple[Array, Array]) -> Array:
        means, normal = part[0][:, 1:] / jnp.maximum(part[0][0, 0], 1), part[1]
        mean, squares = means[0], means[1:]
        if len(squares) == 1:
            spread = normal * jnp.sqrt(jnp.maximum(squares - mean**2, 0))
        else:
            jitter = (1e-6 * jnp.diag(squares).max() + 1e-9) * jnp.eye(n_inputs)
            root = jnp.linalg.cholesky(squares - mean[:, None] * mean + jitter)
            spread = normal @ root.T.astype(normal.dtype)
        return (mean + jnp.stack([spread, -spread], 1).reshape(-1, n_inputs)).astype(normal.dtype)

    x = jax.lax.map(of_class, (moments, noise)).swapaxes(0, 1)
    y = jnp.tile(jnp.arange(n_classes), len(x))
    weight = (counts / counts.mean())[y].astype(x.dtype)
    return Rows(x.reshape(-1, n_inputs), y.astype(x.dtype), 0 * weight, weight)

"""A linear mixed model with one factor, written in sums over groups that have the same design.

With C = [X, y], a group's loss reads its rows through C'C, Z'Z and Z'C alone. It is linear in C'C
and quadratic in Z'C. So the groups that share Z'Z, as all those of one size do when each has only
an intercept, can be pooled into one sum of the products of Z'C.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
import numpy as np
from jaxtyping import Float

from avu.core.arrays import Array, Matrix, PerRow, Scalar, Vector, small_root
from avu.core.rows import Rows
from avu.models.linear import HALF_LOG_TWO_PI
from avu.models.mixed.model import Mixed


def pooled_rows(
    gram: Matrix,
    counts: PerRow,
    designs: Float[Array, "pool q q"],
    products: Float[Array, "pool q c q c"],
) -> Rows:
    """Packs the sums as the rows that `Pooled` takes, with one for each pool.

    Args:
        gram: C'C over all the groups.
        counts, designs: Each pool's number of groups, and their Z'Z.
        products: Each pool's sum of the outer products of Z'C with itself.
    """
    n = len(counts)
    known = np.hstack(
        [designs.reshape(n, -1), products.reshape(n, -1), np.outer(np.eye(n)[0], gram)]
    )
    return Rows(np.zeros((n, len(gram) - 1)), np.zeros(n), np.zeros(n), counts, known)


@dataclass(frozen=True)
class Pooled(Mixed):
    """It has the loss of the same `Mixed` model on the rows themselves, from `pooled_rows`."""

    def _sums(self, rows: Rows) -> tuple[Array, Array, Matrix]:
        known: Any = rows.known
        q, c = self.factors[0].size, rows.x.shape[1] + 1
        designs, products, gram = jnp.split(known, [q * q, q * q * (1 + c * c)], 1)
        return designs.reshape(-1, q, q), products.reshape(-1, q, c, q, c), gram[0].reshape(c, c)

    def initial_mean(self, rows: Rows) -> Any:
        designs, _, gram = self._sums(rows)
        plain = jnp.append(jnp.zeros(len(gram) - 1), jnp.log(gram[-1, -1] / gram[0, 0]) / 2)
        squares = rows.weight @ designs.diagonal(0, 1, 2) / gram[0, 0]
        return self._start(plain[:-1], plain[-1:], [squares])

    def _loss(self, centre: Vector, rows: Rows) -> Callable[[Vector], tuple[Scalar, Matrix]]:
        (designs, products, gram), p = self._sums(rows), len(centre)

        def loss(point: Vector) -> tuple[Scalar, Matrix]:
            root = self.root(point[p:], 0) * jnp.exp(-point[-1])
            whitener = small_root(jnp.eye(len(root)) + root.T @ designs @ root)
            shrinkage = root @ whitener @ whitener.mT @ root.T
            form = (gram - jnp.einsum("gjk,gjakb->ab", shrinkage, products)) * jnp.exp(
                -2 * point[-1]
            )
            value = gram[0, 0] * (point[-1] + HALF_LOG_TWO_PI)
            value -= rows.weight @ jnp.log(whitener.diagonal(0, 1, 2)).sum(1)
            away = jnp.append(-point[:p], 1.0)
            return value + away @ form @ away / 2, form[:p, :p]

        return loss

"""Gaussian elimination of the effects of nested groups, for all the groups at once.

Each row reads Q effects v, which have standard normal priors: first those of its innermost group,
then those of the group around that, and so on. Eliminated in that order, they create no new
dependence between groups, so the work is linear in the number of groups.
"""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float

from avu.core.arrays import Array, Design, PerRow


class Nesting:
    """Which rows are in which group, at each depth from the innermost.

    Arrays over the groups of any depth have the length `size`. The spare places have no rows.

    Args:
        codes: A column for each depth. A run of equal codes is one group.
        widths: How many effects a group has at each depth.
        weight: The sign of its sum over an outermost group says how that group counts.
        limit: A number that the innermost groups, with one more for any padding, do not exceed.
    """

    def __init__(self, codes: Design, widths: Sequence[int], weight: PerRow, limit: int | None):
        changes = jnp.concatenate([jnp.zeros_like(codes[:1], bool), codes[1:] != codes[:-1]])
        changes = jnp.cumsum(changes[:, ::-1], 1)[:, ::-1] > 0  # an outer group ends its inner ones
        self.of_rows, self.size = jnp.cumsum(changes, 0).T, min(limit or len(codes), len(codes))
        self.widths, self.depths = widths, np.repeat(np.arange(len(widths)), widths).tolist()
        blank = jnp.zeros(self.size, int)
        pairs = zip(self.of_rows[:-1], self.of_rows[1:], strict=True)
        self.parents = [blank.at[inner].set(outer) for inner, outer in pairs]
        self.weights = self.summed(weight, -1)

    def summed(self, values: Array, depth: int = 0) -> Array:
        """Sums the rows' values within each group of this depth."""
        return jax.ops.segment_sum(values, self.of_rows[depth], self.size, indices_are_sorted=True)

    def outwards(self, values: Array, depth: int) -> Array:
        """Sums the values of this depth's groups within any groups around them."""
        if depth == len(self.parents):
            return values
        return jax.ops.segment_sum(values, self.parents[depth], self.size)

    def inwards(self, values: Array, depth: int) -> Array:
        """Gives each group of this depth the value of the group around it, if there is one."""
        return values if depth == len(self.parents) else values[self.parents[depth]]

    def signs(self, depth: int) -> Array:
        """Gives each group of this depth the sign of its outermost group."""
        if depth == len(self.parents):
            return jnp.sign(self.weights)
        return self.inwards(self.signs(depth + 1), depth)

    def shares(self) -> Float[Array, "n q"]:
        """Gives, for each row and effect, one over the number of rows that read that effect."""
        ones = jnp.ones(self.of_rows.shape[1])
        counts = [self.summed(ones, depth)[self.of_rows[depth]] for depth in self.depths]
        return 1 / jnp.stack(counts, 1)

    def eliminated(self, products: Float[Array, "q c group"]) -> list[Array]:
        """Eliminates every effect from [I + Z'Z, Z'C], where C holds any further columns.

        Args:
            products: Z'[Z, C] within each innermost group.

        Returns:
            For each effect, its line of [R, R^-T Z'C] from the diagonal on, with the groups of its
            depth along the last axis. R is the upper Cholesky factor of I + Z'Z.
        """
        lines: list[Array] = []
        for depth, width in enumerate(self.widths):
            for _ in range(width):
                pivot = jnp.sqrt(products[0, :1] + 1)
                lines.append(line := jnp.concatenate([pivot, products[0, 1:] / pivot]))
                products = products[1:, 1:] - line[1 : len(products), None] * line[None, 1:]
            products = self.outwards(products.T, depth).T
        return lines

    def by_row(self, lines: list[Array]) -> list[Array]:
        """Gives each row the lines of its own groups, with the rows along the first axis."""
        pairs = zip(lines, self.depths, strict=True)
        return [line.T[self.of_rows[depth]] for line, depth in pairs]


def substituted(lines: list[Array], sides: Any) -> Float[Array, "q n a"]:
    """Solves R v = side by back substitution, for several sides at once.

    Args:
        lines: From `Nesting.by_row`.
        sides: For each effect, an array that broadcasts to (row, side).

    Returns:
        Each effect, as each row reads it.
    """
    effects: list[Array] = []
    for line, side in zip(reversed(lines), reversed(sides), strict=True):
        known = sum(line[:, i, None] * effect for i, effect in enumerate(effects, 1))
        effects.insert(0, (side - known) / line[:, :1])
    return jnp.stack(effects)

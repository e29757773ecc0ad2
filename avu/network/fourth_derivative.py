"""A guess at the fourth derivative Q, as products of tensors that T(D) holds.

    Q = sum_i F_i (x) G_i  +  z (x) T  +  c T.T,    symmetrised

Q has d^4 entries, so only its contractions are ever formed.
"""

from typing import NamedTuple

import jax.numpy as jnp

from avu.network.invariants import symmetric
from avu.network.third_order_terms import CubicSolution
from avu.statistics.expansion import Expansion, congruent
from avu.values.precision import Array


class FourthDerivative(NamedTuple):
    factors: Array  # the F_i
    paired: Array  # the G_i: mixtures of the F_i, with symmetric weights
    partner: Array  # z
    chained: Array  # c

    def against_step(self, expansion: Expansion, cubic: CubicSolution) -> Array:
        """Q[u u']."""
        u, along = cubic.step, self.factors @ cubic.step
        traced = jnp.tensordot(along @ u, self.paired, 1)
        crossed = 2 * symmetric(along.T @ (self.paired @ u))
        squared = 2 * self.chained * cubic.log_precision @ cubic.log_precision
        with_third = self._with_third(expansion, u * (self.partner @ u), cubic.bend[0])
        return traced + crossed + squared + with_third

    def against_spread(self, expansion: Expansion, cubic: CubicSolution) -> Array:
        """Q[D], without the part of T.T that would cost d^4."""
        traced = jnp.tensordot(jnp.tensordot(self.factors, cubic.spread, 2), self.paired, 1)
        crossed = 2 * symmetric(jnp.einsum("kab,kbc->ac", self.factors @ cubic.spread, self.paired))
        return (
            traced
            + crossed
            + self._with_third(expansion, cubic.spread @ self.partner, cubic.bend[1])
        )

    def along_step(self, expansion: Expansion, cubic: CubicSolution, third: Array) -> Array:
        """Q[u], in the model's own coordinates: how much T changes over the step."""
        factor, u = expansion.factor, cubic.step
        vectors = jnp.concatenate([self.factors @ u, 0.5 * self.partner[None]]) @ factor.T
        matrices = congruent(factor, jnp.concatenate([self.paired, cubic.log_precision[None]]))
        mixing = self.chained * cubic.log_precision + (self.partner @ u) / 6 * expansion.identity
        mixing = factor @ mixing @ expansion.whitener
        # This is symmetric in its last two axes, so three arrangements make it symmetric in all.
        part = jnp.tensordot(vectors, matrices, (0, 0)) + jnp.tensordot(mixing, third, 1)
        return part + part.transpose(1, 0, 2) + part.transpose(2, 1, 0)

    def _with_third(self, expansion: Expansion, turned: Array, bend: Array) -> Array:
        """The terms in T of Q[B], given B z as `turned` and T[B] as `bend`."""
        return expansion.third_along(turned + self.chained * bend) + symmetric(
            jnp.outer(self.partner, bend)
        )

"""The correction to the cubic step.

What the cubic step leaves out is mostly the fourth derivative Q, of which T(D) stores only a trace.
With D the change of covariance, Q adds Q[u u' + D] / 2 to the precision, Q[u, u u' / 3 + D] / 2
to the gradient, and Q[u] to the third derivative. The network writes Q as a weighted sum of
products of tensors that it does have, and weights some further terms for what Q cannot express.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp

from avu.models.base import Higher
from avu.network.fourth_derivative import FourthDerivative
from avu.network.invariants import (
    Coefficients,
    Correction,
    capped,
    norm,
    symmetric,
)
from avu.network.third_order_terms import (
    N_FACTORS,
    N_MATRICES,
    N_PARTNERS,
    N_VECTORS,
    CubicSolution,
    Terms,
    gather_terms,
)
from avu.statistics.expansion import Expansion
from avu.values.precision import Array

# Three uses of Q; the further terms; three couplings; and the estimate of the error.
N_OUTPUTS = 3 * (N_FACTORS**2 + N_PARTNERS + 1) + 2 * N_MATRICES + N_VECTORS + 3 + 1


def correct(expansion: Expansion, network: Callable[[Array], Array]) -> Correction:
    cubic = CubicSolution.of(expansion)
    u, terms = cubic.step, jax.lax.stop_gradient(gather_terms(expansion, cubic))
    outputs = Coefficients(network(terms.invariants))
    for_step, for_spread, for_third = _guesses(terms, outputs)
    from_step = for_step.against_step(expansion, cubic)
    from_spread = for_spread.against_spread(expansion, cubic)

    change = capped((from_step + from_spread) / 2 + 0.5 * outputs.mix(terms.matrices), 2.0)
    coupling = 1 + outputs.take(3)
    move = 0.5 * outputs.mix(terms.vectors) + 0.3 * outputs.mix(terms.matrices @ u)
    move -= coupling[0] * capped(from_step / 6 + from_spread / 2, 1.0) @ u
    # Through T, a change of precision moves the mean, and a move changes the precision.
    move += coupling[1] * expansion.statistic.smoothing / 2 * expansion.third_against(change)
    move = capped(move, 2 * (norm(u) + norm(cubic.spread)))
    change += coupling[2] * capped(expansion.third_along(move), 1.0)

    # Without this, T would go stale over a chain of requests. A sketch is too coarse to gain.
    higher = expansion.retained
    if isinstance(higher, Higher):
        change_of_third = for_third.along_step(expansion, cubic, higher.third)
        higher = higher._replace(third=higher.third + change_of_third)
    log_kl = 2 * jnp.log(0.1 * terms.scale) + 4 * outputs.last()
    return Correction(u + move, cubic.log_precision + change, higher, log_kl)


def _guesses(terms: Terms, outputs: Coefficients) -> list[FourthDerivative]:
    """One guess at Q, and two adjustments of it for its other uses."""

    def take(*shape: int) -> Array:
        raw = outputs.take(3, *shape)
        return 0.1 * (raw[0] + 0.5 * raw.at[0].set(0.0))

    # One product for each, so that a use that is never read costs nothing.
    paired = [jnp.tensordot(m, terms.factors, 1) for m in symmetric(take(N_FACTORS, N_FACTORS))]
    partners, chained = take(N_PARTNERS) @ terms.partners, take()
    return [FourthDerivative(terms.factors, paired[i], partners[i], chained[i]) for i in range(3)]

"""Natural-gradient descent on the free energy, with an adaptive step."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.scipy.linalg import cho_solve

from avu.learners.base import Fit
from avu.learners.free_energy import FreeEnergy
from avu.values.gaussian import Gaussian
from avu.values.precision import Array
from avu.values.status import Status

_LONGEST_STEP = 2.0
_SHORTEST_STEP = 1e-14
_PATIENT_STEP, _ROUNDING = 0.15, 1e-9


class _Search(NamedTuple):
    q: Gaussian
    energy: FreeEnergy
    norm: Array
    step: Array
    n_passes: Array


def descend(
    energy_at: Callable[[Gaussian], FreeEnergy], start: Gaussian, tolerance: float, max_passes: int
) -> tuple[Fit, FreeEnergy]:
    """Iterate P <- P + r E, m <- m - r P^-1 g until the squared natural gradient is small.

    This is the Bayesian learning rule (Khan and Rue 2023). A fixed step r oscillates on
    heavy-tailed tables, so r follows Barzilai and Borwein's secant rule, and shrinks
    whenever a step makes things worse.
    """

    def unfinished(state: _Search) -> Array:
        return (
            (state.norm > tolerance) & (state.n_passes < max_passes) & (state.step > _SHORTEST_STEP)
        )

    def advance(state: _Search) -> _Search:
        precision = state.q.precision + state.step * state.energy.excess
        move = cho_solve((jnp.linalg.cholesky(precision), True), state.energy.gradient)
        q = Gaussian(state.q.mean - state.step * move, precision)
        energy = energy_at(q)
        norm = energy.squared_gradient_norm
        # Near the optimum, rounding and cubature error hide the value's decrease.
        # Under a coarse cubature neither need fall at first, so a short step goes ahead anyway.
        patient = (state.step < _PATIENT_STEP) & (state.norm > _ROUNDING)
        closer = ((norm < state.norm) | patient) & (energy.value < state.energy.value + 1.0)
        accept = jnp.isfinite(norm) & ((energy.value < state.energy.value) | closer)
        reduction = 1 - state.energy.inner(energy) / state.norm
        secant = jnp.clip(1 / jnp.maximum(reduction, 1e-3), 0.2, 4.0) * state.step
        moved = _Search(q, energy, norm, jnp.minimum(secant, _LONGEST_STEP), state.n_passes + 1)
        stayed = state._replace(step=0.35 * state.step, n_passes=state.n_passes + 1)
        return jax.tree.map(lambda new, old: jnp.where(accept, new, old), moved, stayed)

    energy = energy_at(start)
    first = _Search(start, energy, energy.squared_gradient_norm, jnp.array(1.0), jnp.array(1))
    last = jax.lax.while_loop(unfinished, advance, first)
    failure = jnp.where(jnp.isfinite(last.norm), Status.NOT_CONVERGED, Status.NOT_FINITE)
    status = jnp.where(last.norm <= tolerance, Status.OK, failure)
    return Fit(last.q, status, last.n_passes, last.norm), last.energy

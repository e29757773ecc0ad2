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


class Search(NamedTuple):
    q: Gaussian
    energy: FreeEnergy
    norm: Array
    step: Array
    n_passes: Array


def descend(
    energy_at: Callable[[Gaussian], FreeEnergy], start: Gaussian, tolerance: float, max_passes: int
) -> tuple[Fit, FreeEnergy]:
    """Step until the squared natural gradient is small, as one traceable loop."""

    def advance(search: Search) -> Search:
        q = propose(search)
        return judge(search, q, energy_at(q))

    last = jax.lax.while_loop(
        lambda search: unfinished(search, tolerance, max_passes),
        advance,
        begin(start, energy_at(start)),
    )
    return finish(last, tolerance), last.energy


def begin(q: Gaussian, energy: FreeEnergy) -> Search:
    return Search(q, energy, energy.squared_gradient_norm, jnp.array(1.0), jnp.array(1))


def unfinished(search: Search, tolerance: float, max_passes: int) -> Array:
    alive = (search.n_passes < max_passes) & (search.step > _SHORTEST_STEP)
    return alive & (search.norm > tolerance)


def propose(search: Search) -> Gaussian:
    """P <- P + r E and m <- m - r P^-1 g: the Bayesian learning rule (Khan and Rue 2023)."""
    precision = search.q.precision + search.step * search.energy.excess
    move = cho_solve((jnp.linalg.cholesky(precision), True), search.energy.gradient)
    return Gaussian(search.q.mean - search.step * move, precision)


def judge(search: Search, q: Gaussian, energy: FreeEnergy) -> Search:
    """A fixed step r oscillates on heavy-tailed tables, so r follows Barzilai and Borwein's secant
    rule, and shrinks whenever a step makes things worse.
    """
    norm = energy.squared_gradient_norm
    # Near the optimum, rounding and cubature error hide the value's decrease.
    # Under a coarse cubature neither need fall at first, so a short step goes ahead anyway.
    patient = (search.step < _PATIENT_STEP) & (search.norm > _ROUNDING)
    closer = ((norm < search.norm) | patient) & (energy.value < search.energy.value + 1.0)
    accept = jnp.isfinite(norm) & ((energy.value < search.energy.value) | closer)
    reduction = 1 - search.energy.inner(energy) / search.norm
    secant = jnp.clip(1 / jnp.maximum(reduction, 1e-3), 0.2, 4.0) * search.step
    moved = Search(q, energy, norm, jnp.minimum(secant, _LONGEST_STEP), search.n_passes + 1)
    stayed = search._replace(step=0.35 * search.step, n_passes=search.n_passes + 1)
    return jax.tree.map(lambda new, old: jnp.where(accept, new, old), moved, stayed)


def finish(search: Search, tolerance: float) -> Fit:
    # Plain arithmetic, so that on the host nothing is compiled.
    failure = Status.NOT_FINITE + (search.norm < jnp.inf) * (
        Status.NOT_CONVERGED - Status.NOT_FINITE
    )
    return Fit(search.q, ~(search.norm <= tolerance) * failure, search.n_passes, search.norm)

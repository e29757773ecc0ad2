"""Parameters that only the deleted rows read, such as a group's own effect.

Given the other parameters, they go from a narrow conditional to their prior, and how far depends
on the hierarchy's scale. No affine map can follow that. So each draw gets its own: the map between
the two conditionals' Laplace approximations. In a Gaussian model that integrates them out exactly.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np

from avu.crossval.deletions import Deletions
from avu.models.base import Model
from avu.models.densities import total_loss
from avu.values.compilation import compiled
from avu.values.gaussian import Gaussian, inverse_factor
from avu.values.precision import Array
from avu.values.rows import CHUNK, Rows

_MAX_EFFECTS, _NEWTON_STEPS = 6, 3


def find_own_effects(model: Model, deletions: Deletions, draw: Array) -> Array:
    """Their positions, shaped (deletion, slot). A spare slot holds the number of parameters."""
    terms, size = deletions.terms, len(draw)
    if model.built_in:  # it has no hierarchy
        return np.zeros((len(deletions), 0), int)
    starts = range(0, len(terms.y), CHUNK)
    reads = np.concatenate(
        [_reads(model, draw, terms.take(slice(at, at + CHUNK))) for at in starts]
    )
    readers = reads.sum(0)
    found = [
        np.flatnonzero((reads[part].sum(0) == readers) & (readers > 0))
        for part in deletions.removed
    ]
    found = [part if len(part) <= min(_MAX_EFFECTS, size - 1) else part[:0] for part in found]
    width = max(map(len, found))
    return np.array([np.r_[part, np.full(width - len(part), size)] for part in found], int)


def without_own_effects(q: Gaussian, own: Array) -> Gaussian:
    """The others' marginal, with the own effects as independent standard normals."""
    kept = jnp.ones_like(q.mean).at[own].set(0.0, mode="drop")
    covariance = q.covariance * jnp.outer(kept, kept) + jnp.diag(1 - kept)
    return Gaussian(q.mean * kept, Gaussian(q.mean, covariance).covariance)


def with_own_effects_moved(
    model: Model,
    prior: Gaussian,
    erased: Rows,
    own: Array,
    start: Array,
    before: Array,
    after: Array,
) -> tuple[Array, Array]:
    """`after` has the other parameters moved already. Also returns this step's log determinant."""
    spare = jnp.diag(own >= len(before))

    def laplace(energy: Callable[[Array], Array], draw: Array, steps: int) -> tuple[Array, Array]:
        # The search never reads the draw's own effects, so the Jacobian is triangular.
        def slope(values: Array) -> tuple[Array, Array]:
            return (jax.grad(lambda at: energy(draw.at[own].set(at, mode="drop")))(values),) * 2

        def step(mode: Array, _: None) -> tuple[Array, Array]:
            hessian, gradient = jax.jacfwd(slope, has_aux=True)(mode)
            root = _inverse_root(hessian + spare)
            return mode - root @ (gradient @ root), root

        mode, roots = jax.lax.scan(step, start.at[own].get(mode="fill", fill_value=0), None, steps)
        return mode, roots[-1]

    old_mode, old_root = laplace(
        lambda at: total_loss(model, erased, at) - model.log_prior(prior, at), before, _NEWTON_STEPS
    )
    new_mode, new_root = laplace(lambda at: -model.log_prior(prior, at), after, 1)
    offsets = before.at[own].get(mode="fill", fill_value=0) - old_mode
    whitened = offsets / old_root[0] if len(own) == 1 else jnp.linalg.solve(old_root, offsets)
    log_determinant = jnp.log(jnp.diagonal(new_root) / jnp.diagonal(old_root)).sum()
    return after.at[own].set(new_mode + new_root @ whitened, mode="drop"), log_determinant


def _inverse_root(precision: Array) -> Array:
    """A triangular R with R R' the covariance. One effect needs no call to LAPACK."""
    return jax.lax.rsqrt(precision) if len(precision) == 1 else inverse_factor(precision).T


@compiled(0)
def _reads(model: Model, draw: Array, rows: Rows) -> Array:
    return jax.vmap(
        lambda row: jax.grad(total_loss, 2)(model, Rows(*(part[None] for part in row)), draw) != 0
    )(rows)

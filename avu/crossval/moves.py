"""Compiled work on a batch of deletions: unlearning each, and moving the draws to match."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from avu import functional as F
from avu.core.arrays import Array
from avu.core.gaussian import Gaussian, inverse_factor, symmetric_stretch
from avu.core.rows import CHUNK, Rows
from avu.crossval.folds import Deletions
from avu.models.model import Model, log_joints, total_loss, total_losses
from avu.runtime.compilation import compiled
from avu.unlearners.draw_map import DrawMap, with_log_determinant
from avu.unlearners.expansion import Request
from avu.unlearners.state import State
from avu.unlearners.unlearner import Unlearner


class Move(NamedTuple):
    """The map W -> W matrix + shift of row vectors. It leaves the parameters at `own` alone."""

    matrix: Array
    shift: Array
    log_determinant: Array
    own: Array


@compiled()
def move_between(old: Gaussian, new: Gaussian, own: Array) -> Move:
    if len(own):
        old, new = without_own_effects(old, own), without_own_effects(new, own)
    factor, root, stretch = symmetric_stretch(old, new)
    matrix = factor @ (root @ stretch).T
    return Move(matrix, new.mean - old.mean @ matrix, old.log_normaliser - new.log_normaliser, own)


@compiled(0)
def deleted_losses(model: Model, changes: Rows, draws: Array, count: int) -> Array:
    """-log p(D_e | W, D_r), shaped (deletion, draw)."""
    return _first(count, lambda rows: total_losses(model, rows, draws), changes)


@compiled(0)
def unlearned(
    model: Model, unlearner: Unlearner, statistic: State, changes: Rows, own: Array, count: int
) -> tuple[Gaussian, Move]:
    def of(item: tuple[Rows, Array]) -> tuple[Gaussian, Move]:
        q = F.unlearn(model, statistic, item[0], unlearner=unlearner)[1].posterior
        return q, move_between(statistic.posterior, q, item[1])

    return _first(count, of, (changes, own))


@compiled(0)
def moved_log_joints(
    model: Model,
    old: State,
    terms: Rows,
    batch: tuple[Array, Rows, Move],
    draws: Array,
    count: int,
) -> Array:
    """log p(f(W), D_r) + log det f', shaped (deletion, draw).

    `batch` has each deletion's weights on the terms, its erased rows and its move.
    """

    def of(item: tuple[Array, Rows, Move]) -> Array:
        weight, erased, (matrix, shift, log_determinant, own) = item
        moved = draws @ matrix + shift
        if len(own):
            finish = functools.partial(
                with_own_effects_moved, model, old.prior, erased, own, old.mean
            )
            moved, further = jax.vmap(finish)(draws, moved)
            log_determinant += further
        rows = terms._replace(weight=weight)
        return log_joints(model, old.prior, rows, moved) + log_determinant

    return _first(count, of, batch)


@compiled(0)
def bent_draws(
    model: Model, old: State, new: State, change: Rows, draws: Array
) -> tuple[Array, Array]:
    move = DrawMap().function(model, old, new, Request(change, old.prior))
    return jax.lax.map(lambda draw: with_log_determinant(move, draw), draws, batch_size=50)


def _first(count: int, function: Callable[[Any], Any], items: Any) -> Any:
    """Map over the first `count` items, so that a short last batch needs no new compilation."""

    def step(i: int, results: Any) -> Any:
        result = function(jax.tree.map(lambda part: part[i], items))
        return jax.tree.map(lambda whole, part: whole.at[i].set(part), results, result)

    function, size = jax.jit(function), len(jax.tree.leaves(items)[0])
    shapes = jax.eval_shape(function, jax.tree.map(lambda part: part[0], items))
    blank = jax.tree.map(lambda part: jnp.zeros((size, *part.shape), part.dtype), shapes)
    return jax.lax.fori_loop(0, count, step, blank)


# Parameters that only the deleted rows read, such as a group's own effect.
#
# Given the other parameters, they go from a narrow conditional to their prior, and how far depends
# on the hierarchy's scale. No affine map can follow that. So each draw gets its own: the map
# between the two conditionals' Laplace approximations. In a Gaussian model that integrates them out
# exactly.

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

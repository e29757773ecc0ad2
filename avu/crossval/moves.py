"""Compiled work on a batch of deletions: unlearning each, and moving the draws to match.

Parameters that only the deleted rows read, such as a group's own effect, go from a narrow
conditional to their prior, and how far depends on the hierarchy's scale. No affine map can follow
that. So each draw gets its own: the map between the two conditionals' Laplace approximations. In a
Gaussian model that integrates them out exactly.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float, Integer

from avu import functional as F
from avu.core.arrays import Array, Matrix, PerRow, Scalar, Vector, Vectors
from avu.core.gaussian import Gaussian, inverse_factor, symmetric_stretch
from avu.core.rows import CHUNK, Rows
from avu.crossval.folds import Deletions
from avu.models.model import Model, PerDraw, log_joints, parameters_read, total_loss, total_losses
from avu.runtime.compilation import compiled
from avu.unlearners.draw_map import DrawMap, with_log_determinant
from avu.unlearners.expansion import Request
from avu.unlearners.state import State
from avu.unlearners.unlearner import Unlearner

# Chosen by hand: the most own effects that are moved draw by draw, and the steps to their mode.
_MAX_EFFECTS, _NEWTON_STEPS = 6, 3
# Their positions. A spare slot holds the number of parameters.
Own: TypeAlias = Integer[Array, "... slot"]


class Move(NamedTuple):
    """The map W -> W matrix + shift of row vectors. It leaves the parameters at `own` alone."""

    matrix: Matrix
    shift: Vector
    log_determinant: Scalar
    own: Own


# Each deletion's weights on the terms, its erased rows and its move.
_Batch: TypeAlias = tuple[PerRow, Rows, Move]


@compiled()
def move_between(old: Gaussian, new: Gaussian, own: Own) -> Move:
    if len(own):
        old, new = _without_own_effects(old, own), _without_own_effects(new, own)
    factor, root, stretch = symmetric_stretch(old, new)
    matrix = factor @ (root @ stretch).T
    return Move(matrix, new.mean - old.mean @ matrix, old.log_normaliser - new.log_normaliser, own)


@compiled(0)
def deleted_losses(
    model: Model, changes: Rows, draws: Vectors, count: int
) -> Float[Array, "deletion draw"]:
    """-log p(D_e | W, D_r)."""
    return _first(count, lambda rows: total_losses(model, rows, draws), changes)


@compiled(0)
def unlearned(
    model: Model, unlearner: Unlearner, statistic: State, changes: Rows, own: Own, count: int
) -> tuple[Gaussian, Move]:
    def of(item: tuple[Rows, Own]) -> tuple[Gaussian, Move]:
        q = F.unlearn(model, statistic, item[0], unlearner=unlearner)[1].posterior
        return q, move_between(statistic.posterior, q, item[1])

    return _first(count, of, (changes, own))


@compiled(0)
def moved_log_joints(
    model: Model, old: State, terms: Rows, batch: _Batch, draws: Vectors, count: int
) -> Float[Array, "deletion draw"]:
    """log p(f(W), D_r) + log det f'."""

    def of(item: _Batch) -> PerDraw:
        weight, erased, (matrix, shift, log_determinant, own) = item
        moved = draws @ matrix + shift
        if len(own):
            finish = functools.partial(_with_own_effects_moved, model, old, erased, own)
            moved, further = jax.vmap(finish)(draws, moved)
            log_determinant += further
        return log_joints(model, old.prior, terms._replace(weight=weight), moved) + log_determinant

    return _first(count, of, batch)


@compiled(0)
def bent_draws(
    model: Model, old: State, new: State, change: Rows, draws: Vectors
) -> tuple[Vectors, PerDraw]:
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


def find_own_effects(model: Model, deletions: Deletions, draw: Vector) -> Own:
    terms, size = deletions.terms, len(draw)
    if model.built_in:  # it has no hierarchy
        return np.zeros((len(deletions), 0), int)
    chunks = (terms.take(slice(at, at + CHUNK)) for at in range(0, len(terms.y), CHUNK))
    reads = np.concatenate([parameters_read(model, chunk, draw) for chunk in chunks])
    readers = reads.sum(0)
    alone = ((reads[part].sum(0) == readers) & (readers > 0) for part in deletions.removed)
    found = list(map(np.flatnonzero, alone))
    found = [part if len(part) <= min(_MAX_EFFECTS, size - 1) else part[:0] for part in found]
    width = max(map(len, found))
    return np.array([np.r_[part, np.full(width - len(part), size)] for part in found], int)


def _without_own_effects(q: Gaussian, own: Own) -> Gaussian:
    """The others' marginal, with the own effects as independent standard normals."""
    kept = jnp.ones_like(q.mean).at[own].set(0.0, mode="drop")
    covariance = q.covariance * jnp.outer(kept, kept) + jnp.diag(1 - kept)
    return Gaussian(q.mean * kept, Gaussian(q.mean, covariance).covariance)


def _with_own_effects_moved(
    model: Model, old: State, erased: Rows, own: Own, before: Vector, after: Vector
) -> tuple[Vector, Scalar]:
    """`after` has the other parameters moved already. Also returns this step's log determinant."""
    spare, log_prior = jnp.diag(own >= len(before)), functools.partial(model.log_prior, old.prior)

    def effects(draw: Vector) -> Vector:
        return jnp.take(draw, own, mode="fill", fill_value=0)

    def placed(values: Vector, draw: Vector) -> Vector:
        return jnp.asarray(draw).at[own].set(values, mode="drop")

    def laplace(energy: Callable[[Vector], Scalar], draw: Vector, steps: int) -> tuple[Array, ...]:
        # The search never reads the draw's own effects, so the Jacobian is triangular.
        def slope(values: Vector) -> tuple[Vector, Vector]:
            return (jax.grad(lambda at: energy(placed(at, draw)))(values),) * 2

        def step(mode: Vector, _: None) -> tuple[Vector, Matrix]:
            hessian, gradient = jax.jacfwd(slope, has_aux=True)(mode)
            root = _inverse_root(hessian + spare)
            return mode - root @ (gradient @ root), root

        mode, roots = jax.lax.scan(step, effects(old.mean), None, steps)
        return mode, roots[-1]

    old_mode, old_root = laplace(
        lambda at: total_loss(model, erased, at) - log_prior(at), before, _NEWTON_STEPS
    )
    new_mode, new_root = laplace(lambda at: -log_prior(at), after, 1)
    offsets = effects(before) - old_mode
    whitened = offsets / old_root[0] if len(own) == 1 else jnp.linalg.solve(old_root, offsets)
    log_determinant = jnp.log(jnp.diagonal(new_root) / jnp.diagonal(old_root)).sum()
    return placed(new_mode + new_root @ whitened, after), log_determinant


def _inverse_root(precision: Matrix) -> Matrix:
    """A triangular R with R R' the covariance. One effect needs no call to LAPACK."""
    return jax.lax.rsqrt(precision) if len(precision) == 1 else inverse_factor(precision).T

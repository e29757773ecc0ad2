"""Compiled work on a batch of deletions: unlearning each, and weighing the draws that it moves."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from avu.crossval.own_effects import with_own_effects_moved, without_own_effects
from avu.models.base import Model
from avu.models.densities import log_joints, total_losses
from avu.statistics.expansion import Request
from avu.statistics.statistic import Statistic
from avu.unlearners.base import Unlearner
from avu.unlearners.draw_map import DrawMap, with_log_determinant
from avu.values.compilation import compiled
from avu.values.gaussian import Gaussian, symmetric_stretch
from avu.values.precision import Array
from avu.values.rows import Rows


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
    return _first(count, lambda rows: total_losses.__wrapped__(model, rows, draws), changes)


@compiled(0)
def unlearned(
    model: Model, unlearner: Unlearner, statistic: Statistic, changes: Rows, own: Array, count: int
) -> tuple[Gaussian, Move]:
    def of(item: tuple[Rows, Array]) -> tuple[Gaussian, Move]:
        request = Request(item[0], statistic.prior)
        q = unlearner.update(model, statistic.mean, statistic, request).posterior
        return q, move_between.__wrapped__(statistic.posterior, q, item[1])

    return _first(count, of, (changes, own))


@compiled(0)
def moved_log_joints(
    model: Model,
    old: Statistic,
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
        return log_joints.__wrapped__(model, old.prior, rows, moved) + log_determinant

    return _first(count, of, batch)


@compiled(0)
def bent_draws(
    model: Model, old: Statistic, new: Statistic, change: Rows, draws: Array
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

"""Compiled work on a batch of deletions: unlearning each, and weighing the draws that it moves."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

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
    """The map W -> W matrix + shift of row vectors."""

    matrix: Array
    shift: Array
    log_determinant: Array


@compiled()
def move_between(old: Gaussian, new: Gaussian) -> Move:
    factor, root, stretch = symmetric_stretch(old, new)
    matrix = factor @ (root @ stretch).T
    return Move(matrix, new.mean - old.mean @ matrix, old.log_normaliser - new.log_normaliser)


@compiled(0)
def deleted_losses(model: Model, changes: Rows, draws: Array, count: int) -> Array:
    """-log p(D_e | W, D_r), shaped (deletion, draw)."""
    return _first(count, lambda rows: total_losses.__wrapped__(model, rows, draws), changes)


@compiled(0)
def unlearned(
    model: Model, unlearner: Unlearner, statistic: Statistic, changes: Rows, count: int
) -> tuple[Gaussian, Move]:
    def of(rows: Rows) -> tuple[Gaussian, Move]:
        q = unlearner.update(
            model, statistic.mean, statistic, Request(rows, statistic.prior)
        ).posterior
        return q, move_between.__wrapped__(statistic.posterior, q)

    return _first(count, of, changes)


@compiled(0)
def moved_log_joints(
    model: Model,
    prior: Gaussian,
    terms: Rows,
    weights: Array,
    moves: Move,
    draws: Array,
    count: int,
) -> Array:
    """log p(f(W), D_r) + log det f', shaped (deletion, draw)."""

    def of(item: tuple[Array, Move]) -> Array:
        weight, (matrix, shift, log_determinant) = item
        rows = terms._replace(weight=weight)
        return log_joints.__wrapped__(model, prior, rows, draws @ matrix + shift) + log_determinant

    return _first(count, of, (weights, moves))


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

    blank = jax.tree.map(jnp.zeros_like, jax.eval_shape(jax.vmap(function), items))
    return jax.lax.fori_loop(0, count, step, blank)

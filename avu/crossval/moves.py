"""Compiled work on a batch of deletions: unlearning each, and moving the draws to match.

A batch is padded to a fixed size. Only its first `count` deletions are computed, and the results
for the rest are zeros. D_e is the deleted rows, and D_r the retained ones.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Float

from avu import functional as F
from avu.core.arrays import Array, Matrix, PerDraw, PerRow, Scalar, Vector, Vectors
from avu.core.compilation import compiled
from avu.core.gaussian import Gaussian, symmetric_stretch
from avu.core.rows import Rows
from avu.models.family import Family
from avu.models.model import log_joints, total_losses
from avu.statistics.state import State
from avu.unlearners.unlearner import Unlearner


class Move(NamedTuple):
    """The affine map W -> W matrix + shift of row vectors, with the log of its determinant."""

    matrix: Matrix
    shift: Vector
    log_determinant: Scalar


@compiled()
def move_between(old: Gaussian, new: Gaussian) -> Move:
    """Returns the map of `symmetric_stretch` that takes draws of `old` to draws of `new`."""
    factor, root, stretch = symmetric_stretch(old, new)
    matrix = factor @ (root @ stretch).T
    return Move(matrix, new.mean - old.mean @ matrix, old.log_normaliser - new.log_normaliser)


@compiled(0)
def deleted_losses(
    model: Family, changes: Rows, draws: Vectors, count: int
) -> Float[Array, "deletion draw"]:
    """Returns -log p(D_e | W, D_r) for each deletion and each draw W.

    `changes` holds the deletions' terms, as `Deletions.changes` gives them.
    """
    return _first(count, lambda rows: total_losses(model, rows, draws), changes)


@compiled(0)
def unlearned(
    model: Family, unlearner: Unlearner, statistic: State, changes: Rows, count: int
) -> tuple[Gaussian, Move]:
    """Unlearns each deletion of a batch from the same state.

    Args:
        model, unlearner: The likelihood, and the method.
        statistic: The state of the fit to all the rows.
        changes: The deletions' terms, as `Deletions.changes` gives them.
        count: How many of the deletions are real.

    Returns:
        The unlearned Gaussians, and the map from the old Gaussian to each, both stacked.
    """

    def of(rows: Rows) -> tuple[Gaussian, Move]:
        q = F.unlearn(model, statistic, rows, unlearner=unlearner)[1].posterior
        return q, move_between(statistic.posterior, q)

    return _first(count, of, changes)


@compiled(0)
def moved_log_joints(
    model: Family,
    prior: Gaussian,
    terms: Rows,
    batch: tuple[Array, Move],
    draws: Vectors,
    count: int,
) -> Float[Array, "deletion draw"]:
    """Returns log p(f(W), D_r) + log det f' for each deletion's map f and each draw W.

    Args:
        model, prior: They define the density p.
        terms: All the terms of the likelihood.
        batch: For each deletion, the weights on `terms` that leave its D_r, and its map.
        draws: The draws W, before they are moved.
        count: How many of the deletions are real.
    """

    def of(item: tuple[PerRow, Move]) -> PerDraw:
        weight, (matrix, shift, log_determinant) = item
        retained = terms._replace(weight=weight)
        return log_joints(model, prior, retained, draws @ matrix + shift) + log_determinant

    return _first(count, of, batch)


def _first(count: int, function: Callable[[Any], Any], items: Any) -> Any:
    """Maps over the first `count` items, so that a short last batch needs no new compilation."""

    def step(i: int, results: Any) -> Any:
        result = function(jax.tree.map(lambda part: part[i], items))
        return jax.tree.map(lambda whole, part: whole.at[i].set(part), results, result)

    function, size = jax.jit(function), len(jax.tree.leaves(items)[0])
    shapes = jax.eval_shape(function, jax.tree.map(lambda part: part[0], items))
    blank = jax.tree.map(lambda part: jnp.zeros((size, *part.shape), part.dtype), shapes)
    return jax.lax.fori_loop(0, count, step, blank)

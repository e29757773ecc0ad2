"""Moving each group's own parameters, draw by draw, between two of their conditionals.

How wide a group's effect is depends on the shared parameters, so no affine map can follow it when
its rows go. The map between the conditionals' Laplace approximations can. In a Gaussian model that
integrates the effects out exactly. In any other it only adds noise to the weights, and no bias.
"""

from collections.abc import Callable, Iterator
from itertools import islice, pairwise
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float, Integer

from avu.core.arrays import Array, PerDraw, Vector, Vectors, small_root
from avu.core.compilation import compiled
from avu.core.rows import Rows
from avu.models.groups import Groups
from avu.models.model import log_joint
from avu.models.numpyro_program import Program

# Chosen by hand: the draws in one call, the most Newton steps, and the squared step, in standard
# deviations, that no longer matters.
BLOCK, _MAX_STEPS, _CLOSE = 250, 8, 0.003


class Hierarchy(NamedTuple):
    """The group of each row, and of each of the prior's terms. A shared term has the group k."""

    groups: Groups
    of_rows: Integer[Array, " n"]
    of_terms: Integer[Array, " term"]


class Conditionals(NamedTuple):
    """Given each draw's shared parameters, N(mode, root root') for each group."""

    mode: Float[Array, "draw k b"]
    root: Float[Array, "draw k b b"]

    @property
    def log_volume(self) -> Float[np.ndarray, "draw k"]:
        return np.log(np.diagonal(self.root, axis1=2, axis2=3)).sum(2)

    def whitened(self, own: Array) -> np.ndarray:
        result = np.asarray(own - self.mode)
        for a in reversed(range(result.shape[2])):  # the root is upper triangular
            result[..., a] /= self.root[..., a, a]
            result[..., :a] -= self.root[..., :a, a] * result[..., a, None]
        return result

    def coloured(self, noise: Array) -> Array:
        return self.mode + (self.root * noise[..., None, :]).sum(-1)


class Effects:
    """The groups' own parameters in some draws, as standard noise, and back under other rows.

    Each method also gives each group's energy, -log p(W, rows) - log det dW/dnoise. The last column
    is that of the shared terms.
    """

    def __init__(self, model: Program, hierarchy: Hierarchy, draws: Vectors):
        self.model, self.hierarchy, self._draws = model.ungrouped, hierarchy, draws
        self._start, self._n_steps = draws.mean(0)[hierarchy.groups.own], _MAX_STEPS

    def whitened(self, rows: Rows) -> tuple[np.ndarray, np.ndarray]:
        """Call it first. It finds how many Newton steps are needed, which is one for a Gaussian."""
        shared, own = (self._draws[:, part] for part in self.hierarchy.groups[:2])
        some = shared[:: -(-len(shared) // BLOCK)]
        self._n_steps = max(
            self._steps_needed(part, some) for part in (rows, rows.without(slice(None)))
        )
        found = self._conditionals(rows, shared)
        return found.whitened(own), self._energies(rows, shared, own, found)

    def coloured(self, rows: Rows, shared: Vectors, noise: Array) -> tuple[Array, np.ndarray]:
        found = self._conditionals(rows, shared)
        own = found.coloured(noise)
        return own, self._energies(rows, shared, own, found)

    def _steps(self, rows: Rows, shared: Vectors) -> Iterator[tuple[Conditionals, np.ndarray]]:
        """The search never reads a draw's own effects, so the map has a triangular Jacobian."""
        mode = np.broadcast_to(self._start, (len(shared), *self._start.shape))
        for _ in range(_MAX_STEPS):
            mode, root, squares = _blockwise(
                _newton, self.model, self.hierarchy, rows, shared, mode
            )
            yield Conditionals(mode, root), squares

    def _steps_needed(self, rows: Rows, shared: Vectors) -> int:
        for count, ((last, _), (found, squares)) in enumerate(
            pairwise(self._steps(rows, shared)), 1
        ):
            if (squares + (found.log_volume - last.log_volume) ** 2).mean(0).max() < _CLOSE:
                return count
        return _MAX_STEPS

    def _conditionals(self, rows: Rows, shared: Vectors) -> Conditionals:
        return next(islice(self._steps(rows, shared), self._n_steps - 1, None))[0]

    def _energies(self, rows: Rows, shared: Vectors, own: Array, found: Conditionals) -> np.ndarray:
        (energies,) = _blockwise(_energies, self.model, self.hierarchy, rows, shared, own)
        energies[:, :-1] -= found.log_volume
        return energies


def _blockwise(
    function: Callable[..., Any], model: Program, hierarchy: Hierarchy, rows: Rows, *each: Array
) -> list[np.ndarray]:
    count, fixed = len(each[0]), jax.device_put((hierarchy, rows))
    blocks = np.resize(np.arange(count), (-(-count // BLOCK), BLOCK))
    results = [function(model, *fixed, *(part[block] for part in each)) for block in blocks]
    return [np.concatenate(parts)[:count] for parts in zip(*results, strict=True)]


def _each_draw(function: Callable[..., Any], rows: Rows, *each: Array) -> tuple[Array, ...]:
    # A divisor of BLOCK, so that the function is compiled only once.
    size = max(k for k in (1, 2, 5, 10, 25, 50) if k == 1 or k * len(rows.y) <= 2**16)
    return jax.lax.map(lambda parts: function(*parts), each, batch_size=size)


@compiled(0)
def _newton(
    model: Program, hierarchy: Hierarchy, rows: Rows, shared: Vectors, own: Array
) -> tuple[Array, ...]:
    groups = hierarchy.groups

    def step(shared: Vector, own: Array) -> tuple[Array, Array, PerDraw]:
        slope = jax.grad(lambda at: -log_joint(model, None, rows, groups.joined(shared, at)))
        gradient, along = jax.linearize(slope, own)
        axes = jnp.broadcast_to(jnp.eye(own.shape[1])[:, None], (own.shape[1], *own.shape))
        root = small_root(jax.vmap(along, out_axes=1)(axes))
        whitened = (root * gradient[..., None]).sum(1)
        return own - (root * whitened[:, None]).sum(2), root, (whitened**2).sum(1)

    return _each_draw(step, rows, shared, own)


@compiled(0)
def _energies(
    model: Program, hierarchy: Hierarchy, rows: Rows, shared: Vectors, own: Array
) -> tuple[Array, ...]:
    def of(shared: Vector, own: Array) -> tuple[Array]:
        draw, k = hierarchy.groups.joined(shared, own), len(own) + 1
        losses = jnp.where(rows.weight != 0, rows.weight * model.losses(draw, rows), 0.0)
        prior = jax.ops.segment_sum(model.trace(draw).prior_terms(), hierarchy.of_terms, k)
        return (jax.ops.segment_sum(losses, hierarchy.of_rows, k) - prior,)

    return _each_draw(of, rows, shared, own)

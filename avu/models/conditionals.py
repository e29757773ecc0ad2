"""Moves each group's own parameters, draw by draw, between two conditional distributions.

In a hierarchical model, the spread of a group's effect depends on the shared parameters. So no
affine map of the draws can follow it when its rows are erased. The map between the Laplace
approximations of its conditionals, before and after, can. In a Gaussian model that integrates the
effects out exactly. In any other it only adds noise to the importance weights, and no bias.

In the shapes, k counts the groups and b the parameters of one group.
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
    """The group to which each parameter, each row and each term of the prior belongs.

    Attributes:
        groups: The positions of the shared parameters, and of each group's own.
        of_rows: The group of each row, from 0 to k - 1.
        of_terms: The group of each term of the prior, or k for one that involves no group.
    """

    groups: Groups
    of_rows: Integer[Array, " n"]
    of_terms: Integer[Array, " term"]


class Conditionals(NamedTuple):
    """For each draw and group, a Gaussian for its effects given the shared parameters.

    It is N(mode, root root'), where `root` is upper triangular.
    """

    mode: Float[Array, "draw k b"]
    root: Float[Array, "draw k b b"]

    @property
    def log_volume(self) -> Float[np.ndarray, "draw k"]:
        """log det root, which is the log Jacobian of `unwhitened`."""
        return np.log(np.diagonal(self.root, axis1=2, axis2=3)).sum(2)

    def whitened(self, own: Array) -> np.ndarray:
        """Standardises the groups' parameters, as root^-1 (own - mode)."""
        result = np.asarray(own - self.mode)
        for a in reversed(range(result.shape[2])):  # the root is upper triangular
            result[..., a] /= self.root[..., a, a]
            result[..., :a] -= self.root[..., :a, a] * result[..., a, None]
        return result

    def unwhitened(self, noise: Array) -> Array:
        """Undoes `whitened`, as mode + root noise."""
        return self.mode + (self.root * noise[..., None, :]).sum(-1)


class Effects:
    """Turns the group effects in some draws into standard noise, and back under other rows.

    Both methods also give the energy of each draw and group. That is the group's part of

        -log p(W, rows) - log det (dW / d noise).

    A last column holds the prior's terms that involve no group.
    """

    def __init__(self, model: Program, hierarchy: Hierarchy, draws: Vectors):
        self.model, self.hierarchy, self._draws = model.ungrouped, hierarchy, draws
        self._start, self._n_steps = draws.mean(0)[hierarchy.groups.own], _MAX_STEPS

    def whitened(self, rows: Rows) -> tuple[np.ndarray, np.ndarray]:
        """Standardises the draws' group effects by their conditionals given these rows.

        Call it before `unwhitened`. It fixes the number of Newton steps to the conditional modes,
        which is one for a Gaussian model.

        Returns:
            The noise, shaped (draw, k, b), and the energies, shaped (draw, k + 1).
        """
        shared, own = (self._draws[:, part] for part in self.hierarchy.groups[:2])
        some = shared[:: -(-len(shared) // BLOCK)]
        no_rows = rows.without(slice(None))
        self._n_steps = max(self._steps_needed(part, some) for part in (rows, no_rows))
        found = self._conditionals(rows, shared)
        return found.whitened(own), self._energies(rows, shared, own, found)

    def unwhitened(self, rows: Rows, shared: Vectors, noise: Array) -> tuple[Array, np.ndarray]:
        """Turns noise back into group effects, by their conditionals given other rows.

        Args:
            rows: The rows to condition on.
            shared: The shared parameters of each draw, which may have been moved.
            noise: What `whitened` gave.

        Returns:
            The effects, shaped (draw, k, b), and the energies, shaped (draw, k + 1).
        """
        found = self._conditionals(rows, shared)
        own = found.unwhitened(noise)
        return own, self._energies(rows, shared, own, found)

    def _steps(self, rows: Rows, shared: Vectors) -> Iterator[tuple[Conditionals, np.ndarray]]:
        """Yields Newton's iterates for the modes, each with its squared standardised step.

        The search never reads a draw's own effects, so the whole map has a triangular Jacobian.
        """
        mode = np.broadcast_to(self._start, (len(shared), *self._start.shape))
        for _ in range(_MAX_STEPS):
            mode, root, squares = self._blockwise(_newton, rows, shared, mode)
            yield Conditionals(mode, root), squares

    def _steps_needed(self, rows: Rows, shared: Vectors) -> int:
        steps = pairwise(self._steps(rows, shared))
        for count, ((last, _), (found, squares)) in enumerate(steps, 1):
            if (squares + (found.log_volume - last.log_volume) ** 2).mean(0).max() < _CLOSE:
                return count
        return _MAX_STEPS

    def _conditionals(self, rows: Rows, shared: Vectors) -> Conditionals:
        return next(islice(self._steps(rows, shared), self._n_steps - 1, None))[0]

    def _energies(self, rows: Rows, shared: Vectors, own: Array, found: Conditionals) -> np.ndarray:
        (energies,) = self._blockwise(_energies, rows, shared, own)
        energies[:, :-1] -= found.log_volume
        return energies

    def _blockwise(self, function: Any, rows: Rows, *each: Array) -> list[np.ndarray]:
        count, fixed = len(each[0]), jax.device_put((self.hierarchy, rows))
        blocks = np.resize(np.arange(count), (-(-count // BLOCK), BLOCK))
        results = [function(self.model, *fixed, *(part[at] for part in each)) for at in blocks]
        return [np.concatenate(parts)[:count] for parts in zip(*results, strict=True)]


def _each_draw(function: Callable[..., Any], rows: Rows, *each: Array) -> tuple[Array, ...]:
    # A divisor of BLOCK, so that the function is compiled only once.
    size = max(k for k in (1, 2, 5, 10, 25, 50) if k == 1 or k * len(rows.y) <= 2**16)
    return jax.lax.map(lambda parts: function(*parts), each, batch_size=size)


@compiled(0)
def _newton(
    model: Program, hierarchy: Hierarchy, rows: Rows, shared: Vectors, own: Array
) -> tuple[Array, ...]:
    """Takes one Newton step for every group of every draw, with the shared parameters fixed."""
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
    """Sums -log p(W, rows) by group, for each draw."""

    def of(shared: Vector, own: Array) -> tuple[Array]:
        draw, k = hierarchy.groups.joined(shared, own), len(own) + 1
        losses = jnp.where(rows.weight != 0, rows.weight * model.losses(draw, rows), 0.0)
        prior = jax.ops.segment_sum(model.trace(draw).prior_terms(), hierarchy.of_terms, k)
        return (jax.ops.segment_sum(losses, hierarchy.of_rows, k) - prior,)

    return _each_draw(of, rows, shared, own)

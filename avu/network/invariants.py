"""Scalars that do not change with row order, padding or a rotation of the parameters."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from avu.models.base import Higher
from avu.statistics.expansion import Expansion
from avu.statistics.sketch import OpenSketch
from avu.values.precision import Array

TINY = 1e-30


def norm(array: Array) -> Array:
    """The Frobenius norm, kept away from zero so that ratios and gradients stay finite."""
    return jnp.sqrt(jnp.vdot(array, array) + TINY**2)


def unit(array: Array) -> Array:
    return array * (1 / norm(array))


def norms(stack: Array) -> Array:
    return jnp.sqrt((stack.reshape(len(stack), -1) ** 2).sum(1) + TINY**2)


def capped(array: Array, limit: Array) -> Array:
    """Leave a small array as it is, and shrink a large one to a norm of `limit`."""
    return array * jax.lax.rsqrt(1 + (norm(array) / limit) ** 2)


def each_capped(stack: Array, limit: Array) -> Array:
    return (stack.T * jax.lax.rsqrt(1 + (norms(stack) / limit) ** 2)).T


def symmetric(matrix: Array) -> Array:
    return (matrix + matrix.mT) / 2


def log_size(values: Array, lowest: float = 1e-5) -> Array:
    """A logarithm of order one. Values far outside the training range look like its edge."""
    return jnp.log(jnp.clip(jnp.atleast_1d(values), lowest, 1e3)) / 3


def geometry(stack: Array, scale: Array) -> Array:
    """The members' sizes relative to `scale`, and the cosine of each pair."""
    flat = stack.reshape(len(stack), -1)
    products = flat @ flat.T
    sizes = jnp.sqrt(jnp.diagonal(products) + TINY**2)
    cosines = products / jnp.outer(sizes, sizes)
    return jnp.concatenate([log_size(sizes / scale, 1e-3), cosines[np.triu_indices(len(stack), 1)]])


class Landmarks(NamedTuple):
    """Directions and scales along which a likelihood's curvature changes in a known way."""

    share: Array  # the retained rows' share of the precision
    dimension: Array  # its trace: padding adds nothing to it
    anchor: Array  # one unit of the intercept, in the direction that the request moves it
    signal: Array  # the parameter vector, if the likelihood saturates
    softness: Array  # 1 / |anchor|^2: the size of a fourth derivative, for well-spread rows
    summary: Array  # invariants of the table and of the request's size


def task_sizes(expansion: Expansion, dimension: Array, softness: Array) -> list[Array]:
    """Sizes of the table and of the request, each about 1 for a typical task."""
    n, m = expansion.n_retained, expansion.n_erased
    rows = [jnp.minimum(n, 1e5) / 500, m / 20, 10 * m / n]
    return [*rows, dimension / 10, n * softness / 10, dimension * softness * 10]


def landmarks(expansion: Expansion) -> Landmarks:
    model, share = expansion.model, expansion.data_share
    mask = model.anchors(expansion.request.rows.x.shape[1])
    curvature = jnp.diagonal(expansion.precision)
    anchor = unit(mask * expansion.pull / curvature) @ expansion.factor
    signal = model.saturates * expansion.origin @ expansion.factor
    softness = mask.sum() / (mask @ curvature)
    dimension = jnp.abs(jnp.trace(share)) + 1e-3
    n, m = expansion.n_retained, expansion.n_erased
    sizes = [
        *task_sizes(expansion, dimension, softness),
        norm(share) ** 2 / dimension,
        1 - norm(share) ** 2 / dimension,
        softness * jnp.abs(signal @ share @ signal),
        jnp.abs(jnp.trace(expansion.whiten(expansion.erased.hessian))) * n / (m * dimension + TINY),
        (expansion.newton_step**2).sum() * n / (m * dimension + TINY),
    ]
    return Landmarks(share, dimension, anchor, signal, softness, log_size(jnp.stack(sizes), 1e-3))


class Correction(NamedTuple):
    """The network's answer, in the expansion's coordinates, and T_r at that answer."""

    step: Array
    log_precision: Array
    higher: Higher | OpenSketch | None
    log_kl_estimate: Array


class Coefficients:
    """Hands out consecutive slices of the network's output."""

    def __init__(self, values: Array):
        self._values, self._used = values, 0

    def take(self, *shape: int) -> Array:
        start, self._used = self._used, self._used + int(np.prod(shape))
        return self._values[start : self._used].reshape(shape)

    def last(self) -> Array:
        assert self._used + 1 == len(self._values), "the outputs do not match the terms"
        return self.take()

    def mix(self, stack: Array) -> Array:
        return jnp.tensordot(self.take(len(stack)), stack, 1)

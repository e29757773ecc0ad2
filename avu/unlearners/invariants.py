"""What the structured networks share: invariants go in, and an MLP gives coefficients."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from flax.traverse_util import flatten_dict, unflatten_dict

from avu.core.arrays import Array
from avu.errors import InputError
from avu.models.model import Higher
from avu.unlearners.expansion import Expansion
from avu.unlearners.sketch import OpenSketch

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


Parameters: TypeAlias = dict[str, Any]


class CoefficientNetwork(nnx.Module):
    """A residual MLP whose last layer starts at zero, so that it starts at the closed form."""

    def __init__(self, n_inputs: int, n_outputs: int, width: int, depth: int, rngs: nnx.Rngs):
        self.first = nnx.Linear(n_inputs, width, rngs=rngs)
        self.hidden = nnx.Dict(
            {f"layer{i}": nnx.Linear(width, width, rngs=rngs) for i in range(depth - 1)}
        )
        self.last = nnx.Linear(width, n_outputs, kernel_init=nnx.initializers.zeros, rngs=rngs)

    def __call__(self, invariants: Array) -> Array:
        state = nnx.silu(self.first(invariants))
        for name in sorted(self.hidden):
            state = state + nnx.silu(self.hidden[name](state))
        return self.last(state)


def initial_parameters(
    n_inputs: int, n_outputs: int, width: int, depth: int, seed: int
) -> Parameters:
    network = CoefficientNetwork(n_inputs, n_outputs, width, depth, nnx.Rngs(seed))
    return nnx.to_pure_dict(nnx.state(network))


def as_function(parameters: Parameters) -> Callable[[Array], Array]:
    """The network with these weights. Plain dictionaries cross `jit` much faster than modules."""
    (n_inputs, width), depth = parameters["first"]["kernel"].shape, len(parameters["hidden"]) + 1
    structure = _structure(n_inputs, parameters["last"]["bias"].size, width, depth)
    network = nnx.merge(structure, parameters)

    def coefficients(invariants: Array) -> Array:
        # The corrections are small, so float32 is enough for their coefficients. A failed
        # request is NaN whatever they are, and must not spoil its batch's gradient.
        inputs = jnp.nan_to_num(invariants, posinf=0.0, neginf=0.0)
        return network(inputs.astype(jnp.float32)).astype(invariants.dtype)

    return coefficients


@functools.cache
def _structure(*sizes: int) -> Any:
    n_inputs, n_outputs, width, depth = sizes
    return nnx.graphdef(
        nnx.eval_shape(lambda: CoefficientNetwork(n_inputs, n_outputs, width, depth, nnx.Rngs(0)))
    )


def as_arrays(parameters: Parameters) -> dict[str, Array]:
    """The weights under the names that files give them."""
    return flatten_dict(parameters, sep="/")


def from_arrays(arrays: dict[str, Array]) -> Parameters:
    if not all(np.isfinite(array).all() for array in arrays.values()):
        raise InputError("the weights are not finite; train them again")
    return unflatten_dict(arrays, sep="/")

"""What the structured networks share: invariants go in, and an MLP gives coefficients."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from flax.traverse_util import unflatten_dict

from avu.core.arrays import Array, Features, Matrix, Scalar, Vector, norm, tiny, unit
from avu.core.errors import InputError
from avu.statistics.state import OpenDerivative
from avu.unlearners.expansion import Expansion

Parameters: TypeAlias = dict[str, Any]
# From invariants to coefficients.
Network: TypeAlias = Callable[[Features], Features]


def log_size(values: Array, lowest: float = 1e-5) -> Features:
    """A logarithm of order one. Values far outside the training range look like its edge."""
    return jnp.log(jnp.clip(jnp.atleast_1d(values), lowest, 1e3)) / 3


def geometry(stack: Array, scale: Scalar | float) -> Features:
    """The members' sizes relative to `scale`, and the cosine of each pair."""
    flat = stack.reshape(len(stack), -1)
    products = flat @ flat.T
    sizes = jnp.sqrt(jnp.diagonal(products) + tiny() ** 2)
    cosines = products / jnp.outer(sizes, sizes)
    return jnp.concatenate([log_size(sizes / scale, 1e-3), cosines[np.triu_indices(len(stack), 1)]])


class Landmarks(NamedTuple):
    """Directions and scales along which a likelihood's curvature changes in a known way."""

    share: Matrix  # the retained rows' share of the precision
    dimension: Scalar  # its trace: padding adds nothing to it
    anchor: Vector  # one unit of the intercept, in the direction that the request moves it
    signal: Vector  # the parameter vector, if the likelihood saturates
    softness: Scalar  # 1 / |anchor|^2: the size of a fourth derivative, for well-spread rows
    summary: Features  # invariants of the table and of the request's size


def task_sizes(expansion: Expansion, dimension: Scalar, softness: Scalar) -> list[Scalar]:
    """Sizes of the table and of the request, each about 1 for a typical task."""
    n, m = expansion.n_retained, expansion.n_erased
    rows = [jnp.minimum(n, 1e5) / 500, m / 20, 10 * m / n]
    return [*rows, dimension / 10, n * softness / 10, dimension * softness * 10]


def landmarks(expansion: Expansion) -> Landmarks:
    model, share = expansion.model, expansion.data_share
    mask = model.anchors(expansion.request.rows.x.shape[1])
    curvature = jnp.diagonal(expansion.precision)
    anchor = unit(mask * expansion.negative_gradient / curvature) @ expansion.factor
    signal = (expansion.universal or model.saturates) * expansion.origin @ expansion.factor
    softness = mask.sum() / (mask @ curvature)
    dimension = jnp.abs(jnp.trace(share)) + 1e-3
    n, m = expansion.n_retained, expansion.n_erased
    sizes = [
        *task_sizes(expansion, dimension, softness),
        norm(share) ** 2 / dimension,
        1 - norm(share) ** 2 / dimension,
        softness * jnp.abs(signal @ share @ signal),
        jnp.abs(jnp.trace(expansion.whiten(expansion.erased.hessian)))
        * n
        / (m * dimension + tiny()),
        (expansion.newton_step**2).sum() * n / (m * dimension + tiny()),
    ]
    return Landmarks(share, dimension, anchor, signal, softness, log_size(jnp.stack(sizes), 1e-3))


class Correction(NamedTuple):
    """The network's answer, in the expansion's coordinates, and T_r at that answer."""

    step: Vector
    log_precision: Matrix
    higher: OpenDerivative | None
    log_kl_guess: Scalar


class Coefficients:
    """Hands out consecutive slices of the network's output."""

    def __init__(self, values: Features):
        self._values, self._used = values, 0

    def take(self, *shape: int) -> Array:
        start, self._used = self._used, self._used + int(np.prod(shape))
        return self._values[start : self._used].reshape(shape)

    def last(self) -> Scalar:
        assert self._used + 1 == len(self._values), "the outputs do not match the terms"
        return self.take()

    def mix(self, stack: Array) -> Array:
        return jnp.tensordot(self.take(len(stack)), stack, 1)


def initial_parameters(
    n_inputs: int, n_outputs: int, width: int, depth: int, seed: int
) -> Parameters:
    from flax import nnx  # slow to import

    from avu.unlearners.networks import CoefficientNetwork

    network = CoefficientNetwork(n_inputs, n_outputs, width, depth, nnx.Rngs(seed))
    return nnx.to_pure_dict(nnx.state(network))


def as_function(parameters: Parameters) -> Network:
    """The network with these weights. Plain dictionaries cross `jit` much faster than modules."""
    from flax import nnx

    from avu.unlearners.networks import CoefficientNetwork, structure

    return nnx.merge(structure(CoefficientNetwork, *sizes_of(parameters)), parameters).coefficients


def sizes_of(parameters: Parameters) -> tuple[int, int, int, int]:
    """The number of inputs and of outputs, the width and the depth."""
    n_inputs, width = parameters["first"]["kernel"].shape
    return n_inputs, parameters["last"]["bias"].size, width, len(parameters["hidden"]) + 1


@functools.partial(jax.custom_vjp, nondiff_argnums=(1,))
def clip_backwards(coefficients: Features, limit: float) -> Features:
    """The identity, whose gradient is kept finite and within `limit`."""
    return coefficients


def clipped(gradient: Features, limit: float) -> Features:
    """A task that failed teaches nothing. Its scores still show the failure."""
    size = jnp.linalg.norm(gradient)
    return jnp.where(jnp.isfinite(size), gradient / jnp.maximum(1.0, size / limit), 0.0)


clip_backwards.defvjp(
    lambda coefficients, limit: (coefficients, None),
    lambda limit, _, gradient: (clipped(gradient, limit),),
)


def as_arrays(tree: Any) -> dict[str, Array]:
    """A pytree's arrays under the names that files give them."""
    leaves = jax.tree.leaves_with_path(tree)
    return {jax.tree_util.keystr(path, simple=True, separator="/"): leaf for path, leaf in leaves}


def from_arrays(arrays: dict[str, Array], like: Any = None) -> Any:
    """The inverse of `as_arrays`: a pytree `like` the given one, or else nested dictionaries."""
    if not all(np.isfinite(array).all() for array in arrays.values()):
        raise InputError("the weights are not finite; train them again")
    if like is None:
        return unflatten_dict(arrays, sep="/")
    shapes = {name: np.shape(leaf) for name, leaf in as_arrays(like).items()}
    if shapes != {name: array.shape for name, array in arrays.items()}:
        raise InputError("the saved weights do not fit the network; was its code changed?")
    return jax.tree.unflatten(jax.tree.structure(like), [arrays[name] for name in shapes])

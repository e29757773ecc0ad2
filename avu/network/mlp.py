"""The Flax module that holds all of the trained weights."""

import functools
from collections.abc import Callable
from typing import Any, TypeAlias

import jax.numpy as jnp
import numpy as np
from flax import nnx
from flax.traverse_util import flatten_dict, unflatten_dict

from avu.errors import InputError
from avu.values.precision import Array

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

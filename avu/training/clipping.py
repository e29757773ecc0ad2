"""Keeping one task's gradient from spoiling its batch's."""

import functools
from collections.abc import Callable
from dataclasses import dataclass, field

import jax
import jax.numpy as jnp

from avu.unlearners.amortized import Amortized
from avu.values.precision import Array


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Clipped(Amortized):
    """The network, with each task's gradient at its output kept finite and within `limit`."""

    limit: float = field(default=float("inf"), metadata={"static": True})

    def network(self) -> Callable[[Array], Array]:
        network = super().network()
        return lambda invariants: clip_backwards(network(invariants), self.limit)


@functools.partial(jax.custom_vjp, nondiff_argnums=(1,))
def clip_backwards(coefficients: Array, limit: float) -> Array:
    return coefficients


def clipped(gradient: Array, limit: float) -> Array:
    """A task that failed teaches nothing. Its scores still show the failure."""
    size = jnp.linalg.norm(gradient)
    return jnp.where(jnp.isfinite(size), gradient / jnp.maximum(1.0, size / limit), 0.0)


clip_backwards.defvjp(
    lambda coefficients, limit: (coefficients, None),
    lambda limit, _, gradient: (clipped(gradient, limit),),
)

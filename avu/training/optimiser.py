"""The optimiser, and a step that refuses non-finite gradients."""

import functools
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from avu.network.mlp import Parameters
from avu.values.precision import Array


class TrainState(NamedTuple):
    parameters: Parameters
    optimiser: Any
    step: Array
    skipped: Array


@dataclass(frozen=True)
class Optimiser:
    """Muon on the weight matrices and Adam on the biases, with warm-up and linear decay."""

    steps: int
    learning_rate: float

    @property
    def _transformation(self) -> optax.GradientTransformation:
        def schedule(step: Array) -> Array:
            shape = jnp.minimum((step + 1) / min(50, self.steps), 1.01 - step / self.steps)
            return (self.learning_rate * shape).astype(jnp.float32)

        return optax.contrib.muon(schedule, weight_decay=0.02)

    def start(self, parameters: Parameters) -> TrainState:
        zero = jnp.zeros((), jnp.int32)
        return TrainState(parameters, self._transformation.init(parameters), zero, zero)

    @functools.partial(jax.jit, static_argnums=0)
    def step(self, state: TrainState, gradients: list[Parameters]) -> TrainState:
        """Apply the summed gradients. If anything is not finite, count the step as skipped."""
        gradient = jax.tree.map(lambda *parts: sum(parts), *gradients)
        updates, optimiser = self._transformation.update(
            gradient, state.optimiser, state.parameters
        )
        new, old = (optax.apply_updates(state.parameters, updates), optimiser), state[:2]
        finite = jnp.stack([jnp.isfinite(leaf).all() for leaf in jax.tree.leaves(new)]).all()
        kept = jax.tree.map(lambda a, b: jax.lax.select(finite, a.astype(b.dtype), b), new, old)
        return TrainState(kept[0], kept[1], state.step + 1, state.skipped + ~finite)

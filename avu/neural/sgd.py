"""Seeded SGD. A seed fixes the start and the batches, so retraining is a distribution."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp

from avu.neural.classifier import Classifier
from avu.values.compilation import compiled
from avu.values.precision import Array
from avu.values.rows import Rows

_MOMENTUM = 0.9


@dataclass(frozen=True)
class Sgd:
    """Minimises Lhat(W) = mean loss + decay |W - W_0|^2 / 2, where W_0 is the seed's start.

    The batches do not depend on which rows are masked. So a retrain from the same seed differs
    from the first run only by the erased rows.
    """

    model: Classifier
    epochs: int
    batch: int
    learning_rate: float
    decay: float

    def objective(self, weights: Array, origin: Array, rows: Rows) -> Array:
        return (
            self.model.mean_loss(weights, rows) + self.decay / 2 * ((weights - origin) ** 2).sum()
        )

    @compiled(0)
    def origins(self, seeds: Array) -> Array:
        return jax.vmap(lambda seed: self.model.initial(jax.random.key(seed)))(seeds)

    @compiled(0)
    def ensemble(self, rows: Rows, seeds: Array) -> Array:
        def run(origin: Array, seed: Array) -> Array:
            key = jax.random.fold_in(jax.random.key(seed), 1)
            return self.descend(origin, origin, rows, key, self.epochs, self.learning_rate)

        return jax.vmap(run)(Sgd.origins.__wrapped__(self, seeds), seeds)

    def descend(
        self, start: Array, origin: Array, rows: Rows, key: Array, epochs: Array, rate: Array
    ) -> Array:
        """With momentum, and a rate that falls along a cosine."""
        n = len(rows.y)
        size = min(self.batch, n)
        steps, scale = -(-n // size), 1 / (size * rows.weight.mean())

        def gradient(weights: Array, batch: Rows) -> Array:
            data = jax.grad(lambda at: batch.weight @ self.model.losses(at, batch))(weights)
            return scale * data + self.decay * (weights - origin)

        def epoch(number: Array, state: tuple[Array, Array]) -> tuple[Array, Array]:
            order = jnp.resize(
                jax.random.permutation(jax.random.fold_in(key, number), n), (steps, size)
            )

            def step(i: Array, state: tuple[Array, Array]) -> tuple[Array, Array]:
                velocity = _MOMENTUM * state[1] + gradient(state[0], rows.take(order[i]))
                pace = rate * (1 + jnp.cos(jnp.pi * (number + i / steps) / epochs)) / 2
                return state[0] - pace.astype(start.dtype) * velocity, velocity

            return jax.lax.fori_loop(0, steps, step, state)

        return jax.lax.fori_loop(0, epochs, epoch, (start, jnp.zeros_like(start)))[0]

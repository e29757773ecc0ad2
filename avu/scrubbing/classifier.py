"""A user's Flax module as a classifier over one flat vector, and its training by seeded SGD."""

import functools
import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.flatten_util import ravel_pytree

from avu.core.arrays import Array
from avu.core.rows import Rows
from avu.errors import InputError
from avu.runtime.compilation import compiled

# A wider dense layer keeps only its diagonal, since its factors would be too large.
_MAX_FACTOR = 2048


class Mlp(nnx.Module):
    def __init__(self, n_inputs: int, n_classes: int, rngs: nnx.Rngs, hidden: Sequence[int] = ()):
        sizes = itertools.pairwise([n_inputs, *hidden, n_classes])
        self.layers = nnx.List([nnx.Linear(*pair, rngs=rngs) for pair in sizes])

    def __call__(self, x: Array) -> Array:
        for layer in self.layers[:-1]:
            x = nnx.relu(layer(x))
        return self.layers[-1](x)


class Dense(NamedTuple):
    """A linear layer that sees each row once. `index` places its kernel, then any bias, in W."""

    path: tuple[Any, ...]
    index: Array
    has_bias: bool


@dataclass(frozen=True)
class Classifier:
    """`factory(n_inputs, n_classes, rngs)` builds an NNX module that maps rows to logits.

    The loss is the cross-entropy or, if `squared`, half the squared error of one-hot targets.
    """

    factory: Callable[..., nnx.Module]
    n_inputs: int
    n_outputs: int
    squared: bool = False

    target = "classes"

    @property
    def size(self) -> int:
        return len(self.groups)

    def initial(self, key: Array) -> Array:
        return ravel_pytree(nnx.state(self._build(key), nnx.Param))[0]

    def logits(self, weights: Array, x: Array) -> Array:
        return self._module(weights)(x)

    def losses(self, parameters: Array, rows: Rows) -> Array:
        return self.losses_of(self.logits(parameters, rows.x), rows.y)

    def losses_of(self, logits: Array, y: Array) -> Array:
        labels = jax.nn.one_hot(y.astype(int), self.n_outputs, dtype=logits.dtype)
        if self.squared:
            return ((logits - labels) ** 2).sum(-1) / 2
        return jax.nn.logsumexp(logits, -1) - (logits * labels).sum(-1)

    def mean_loss(self, weights: Array, rows: Rows) -> Array:
        return rows.weight @ self.losses(weights, rows) / rows.weight.sum()

    def curvature_roots(self, logits: Array) -> Array:
        """Vectors, shaped (class, row, class), whose outer products sum to each row's Hessian."""
        eye = jnp.eye(self.n_outputs, dtype=logits.dtype)[:, None]
        if self.squared:
            return eye + 0 * logits
        p = jax.nn.softmax(logits)
        return jnp.sqrt(p.T)[:, :, None] * (eye - p)

    def tapped(
        self, weights: Array, x: Array, nudges: Sequence[Array]
    ) -> tuple[Array, list[Array]]:
        """The logits with each dense layer's output nudged, and each such layer's input."""
        seen = self._run_with_taps(
            weights, x, dict(zip((d.path for d in self.dense), nudges, strict=True))
        )
        return seen[0], [seen[1][layer.path][0] for layer in self.dense]

    @functools.cached_property
    def dense(self) -> list[Dense]:
        calls: dict[Any, list[Array]] = {}
        try:
            logits, calls = jax.eval_shape(
                lambda weights, x: self._run_with_taps(weights, x, {}),
                *(
                    jax.ShapeDtypeStruct(shape, np.float32)
                    for shape in [(self.size,), (3, self.n_inputs)]
                ),
            )
        except InputError:
            raise
        except Exception as error:  # the user's own code can raise anything
            raise InputError(f"the module failed on a batch of rows: {error}") from error
        if logits.shape != (3, self.n_outputs):
            raise InputError(
                f"for 3 rows the module gives shape {logits.shape}, not (3, {self.n_outputs})"
            )
        layers = []
        for path, inputs in calls.items():
            parts = [
                self._places[(*path, name)]
                for name in ("kernel", "bias")
                if (*path, name) in self._places
            ]
            if (
                len(inputs) == 1
                and inputs[0].shape[:-1] == (3,)
                and max(parts[0].shape) <= _MAX_FACTOR
            ):
                layers.append(Dense(path, np.vstack(parts), len(parts) == 2))
        return layers

    @functools.cached_property
    def groups(self) -> Array:
        """For each weight, the number of the layer that it belongs to."""
        layers = list(dict.fromkeys(path[:-1] for path in self._places))
        return np.concatenate(
            [np.full(index.size, layers.index(path[:-1])) for path, index in self._places.items()]
        )

    def _build(self, key: Array) -> nnx.Module:
        return self.factory(self.n_inputs, self.n_outputs, nnx.Rngs(key))

    @functools.cached_property
    def _blank(self) -> tuple[Any, Any]:
        try:
            module = nnx.eval_shape(lambda: self._build(jax.random.key(0)))
            structure, rest = nnx.graphdef(module), nnx.state(module, nnx.Not(nnx.Param))
        except Exception as error:  # the user's own code can raise anything
            raise InputError(
                f"the module must be NNX, built as Module(n_inputs, n_classes, rngs): {error}"
            ) from error
        for path, _ in nnx.to_flat_state(rest):
            raise InputError(
                f"the module keeps state in {'.'.join(map(str, path))}, as batch norm and dropout "
                "do; no scrub would erase that, so use only parameters"
            )
        return structure, nnx.to_pure_dict(nnx.state(module))

    @functools.cached_property
    def _places(self) -> dict[tuple[Any, ...], Array]:
        places, start = {}, 0
        for keys, leaf in jax.tree.leaves_with_path(self._blank[1]):
            places[tuple(key.key for key in keys)] = start + np.arange(leaf.size).reshape(
                leaf.shape
            )
            start += leaf.size
        return places

    def _module(self, weights: Array) -> Any:
        structure, blank = self._blank
        leaves = [
            weights[index.flat[0] : index.flat[-1] + 1].reshape(index.shape)
            for index in self._places.values()
        ]
        return nnx.merge(structure, jax.tree.unflatten(jax.tree.structure(blank), leaves))

    def _run_with_taps(
        self, weights: Array, x: Array, nudges: dict[Any, Array]
    ) -> tuple[Array, dict[Any, list[Array]]]:
        module, calls = self._module(weights), {}  # type: ignore[var-annotated]

        def tap(path: Any, inputs: Array, *rest: Any, **options: Any) -> Array:
            calls.setdefault(path, []).append(inputs)
            return jax.lax.dot_general(inputs, *rest, **options) + nudges.get(path, 0.0)

        for path, layer in nnx.iter_modules(module):
            if isinstance(layer, nnx.Linear):
                layer.dot_general = functools.partial(tap, path)
        return module(x), calls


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

        return jax.vmap(run)(Sgd.origins(self, seeds), seeds)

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

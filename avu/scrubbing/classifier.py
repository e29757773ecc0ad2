"""A user's Flax module as a classifier over one flat vector, and its training by seeded SGD."""

import functools
import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.flatten_util import ravel_pytree
from jaxtyping import Float, Integer

from avu.core.arrays import Array, Code, Design, PerRow, Positions, Scalar, Vector, Vectors
from avu.core.compilation import compiled
from avu.core.errors import InputError
from avu.core.rows import Rows

# Chosen by hand. A wider dense layer keeps only its diagonal, since its factors would be too large.
_MAX_FACTOR = 2048
# The customary value.
MOMENTUM = 0.9
Logits: TypeAlias = Float[Array, "*stack n k"]
Seeds: TypeAlias = Integer[Array, " member"]
_Rate: TypeAlias = Scalar | float
_Path: TypeAlias = tuple[Any, ...]
_Nudges: TypeAlias = Sequence[Design | float]


class Dense(NamedTuple):
    """A linear layer that sees each row once. `places` finds its kernel, then any bias, in W."""

    path: _Path
    places: Integer[np.ndarray, "inputs outputs"]
    has_bias: bool


@dataclass(frozen=True)
class Classifier:
    """`factory(n_inputs, n_classes, rngs)` builds an NNX module that maps rows to logits."""

    factory: Callable[..., nnx.Module]
    n_inputs: int
    n_outputs: int

    target = "classes"

    @property
    def n_labels(self) -> int:
        return self.n_outputs

    @property
    def size(self) -> int:
        return len(self.groups)

    def initial(self, seed: Code) -> Vector:
        return ravel_pytree(nnx.state(self._build(seed), nnx.Param))[0]

    def logits(self, weights: Vector, x: Design, key: jax.Array | None = None) -> Logits:
        """Dropout acts only if there is a `key`."""
        return self._module(weights, key)(x)

    def losses(self, parameters: Vector, rows: Rows, key: jax.Array | None = None) -> PerRow:
        return self.losses_of(self.logits(parameters, rows.x, key), rows.y)

    def losses_of(self, logits: Logits, y: PerRow) -> Float[Array, "*stack n"]:
        """The cross-entropy."""
        labels = jax.nn.one_hot(y.astype(int), self.n_outputs, dtype=logits.dtype)
        return jax.nn.logsumexp(logits, -1) - (logits * labels).sum(-1)

    def mean_loss(self, weights: Vector, rows: Rows) -> Scalar:
        return rows.weight @ self.losses(weights, rows) / rows.weight.sum()

    def margins_of(self, logits: Logits, y: PerRow) -> Float[Array, "*stack n"]:
        """log p / (1 - p) for each row's own label: what the membership attack reads."""
        own = jax.nn.one_hot(y.astype(int), self.n_outputs, dtype=bool)
        return (logits * own).sum(-1) - jax.nn.logsumexp(logits, -1, where=~own)

    def curvature_roots(self, logits: Logits) -> Float[Array, "k n k"]:
        """A vector for each class and row. Their outer products sum to the row's Hessian."""
        eye = jnp.eye(self.n_outputs, dtype=logits.dtype)[:, None]
        p = jax.nn.softmax(logits)
        return jnp.sqrt(p.T)[:, :, None] * (eye - p)

    def tapped(self, weights: Vector, x: Design, nudges: _Nudges) -> tuple[Logits, list[Design]]:
        """The logits with each dense layer's output nudged, and each such layer's input."""
        paths = [layer.path for layer in self.dense]
        logits, calls = self._run_with_taps(weights, x, dict(zip(paths, nudges, strict=True)))
        return logits, [calls[path][0] for path in paths]

    @functools.cached_property
    def dense(self) -> list[Dense]:
        shapes = [jax.ShapeDtypeStruct(s, np.float32) for s in [(self.size,), (3, self.n_inputs)]]
        try:
            logits, calls = jax.eval_shape(self._run_with_taps, *shapes, {})
        except Exception as error:  # the user's own code can raise anything
            raise InputError(f"the module failed on a batch of rows: {error}") from error
        if logits.shape != (3, self.n_outputs):
            raise InputError(
                f"for 3 rows the module gives shape {logits.shape}, not (3, {self.n_outputs})"
            )
        layers = []
        for path, inputs in calls.items():
            names = (*path, "kernel"), (*path, "bias")
            parts = [self._places[name] for name in names if name in self._places]
            once = len(inputs) == 1 and inputs[0].shape[:-1] == (3,)
            if once and max(parts[0].shape) <= _MAX_FACTOR:
                layers.append(Dense(path, np.vstack(parts), len(parts) == 2))
        return layers

    @functools.cached_property
    def groups(self) -> Positions:
        """For each weight, the number of the layer that it belongs to."""
        layers = list(dict.fromkeys(path[:-1] for path in self._places))
        numbers = [layers.index(path[:-1]) for path in self._places]
        return np.repeat(numbers, [index.size for index in self._places.values()])

    @functools.cached_property
    def spans(self) -> list[tuple[int, int]]:
        """Where each layer starts and ends in W."""
        edges = [0, *(np.flatnonzero(np.diff(self.groups)) + 1).tolist(), self.size]
        return list(itertools.pairwise(edges))

    def _build(self, seed: Code) -> nnx.Module:
        return self.factory(self.n_inputs, self.n_outputs, nnx.Rngs(jax.random.key(seed)))

    @functools.cached_property
    def _blank(self) -> tuple[Any, Any, Any]:
        try:
            module = nnx.eval_shape(lambda: self._build(0))
            structure, *parts = nnx.split(module, nnx.Param, nnx.RngState, ...)
            weights, streams, rest = parts
        except InputError:
            raise
        except Exception as error:  # the user's own code can raise anything
            raise InputError(
                f"the module must be NNX, built as Module(n_inputs, n_classes, rngs): {error}"
            ) from error
        for path, _ in nnx.to_flat_state(rest):
            raise InputError(
                f"the module keeps state in {'.'.join(map(str, path))}, as batch norm does; "
                "no scrub would erase that, so use layer or group norm"
            )
        return structure, nnx.to_pure_dict(weights), nnx.to_pure_dict(streams)

    @functools.cached_property
    def _places(self) -> dict[_Path, np.ndarray]:
        places, start = {}, 0
        for keys, leaf in jax.tree.leaves_with_path(self._blank[1]):
            path = tuple(key.key for key in keys)
            places[path] = start + np.arange(leaf.size).reshape(leaf.shape)
            start += leaf.size
        return places

    def _module(self, weights: Vector, key: jax.Array | None = None) -> Any:
        structure, blank, streams = self._blank
        leaves = [
            weights[index.flat[0] : index.flat[-1] + 1].reshape(index.shape)
            for index in self._places.values()
        ]
        parts, layout = jax.tree.flatten(streams)
        fresh = [
            jax.random.fold_in(jax.random.key(0) if key is None else key, i)
            if jnp.issubdtype(part.dtype, jax.dtypes.prng_key)
            else jnp.zeros(part.shape, part.dtype)
            for i, part in enumerate(parts)
        ]
        parameters = jax.tree.unflatten(jax.tree.structure(blank), leaves)
        module = nnx.merge(structure, parameters, jax.tree.unflatten(layout, fresh))
        if key is None:
            module.eval()
        return module

    def _run_with_taps(
        self, weights: Vector, x: Design, nudges: dict[_Path, Design | float]
    ) -> tuple[Logits, dict[_Path, list[Design]]]:
        module, calls = self._module(weights), dict[_Path, list[Design]]()

        def tap(path: _Path, inputs: Design, *rest: Any, **options: Any) -> Design:
            calls.setdefault(path, []).append(inputs)
            return jax.lax.dot_general(inputs, *rest, **options) + nudges.get(path, 0.0)

        for path, layer in nnx.iter_modules(module):
            if isinstance(layer, nnx.Linear):
                layer.dot_general = functools.partial(tap, path)
        return module(x), calls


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

    def objective(self, weights: Vector, origin: Vector, rows: Rows) -> Scalar:
        penalty = self.decay / 2 * ((weights - origin) ** 2).sum()
        return self.model.mean_loss(weights, rows) + penalty

    @compiled(0)
    def origins(self, seeds: Seeds) -> Vectors:
        return jax.vmap(self.model.initial)(seeds)

    @compiled(0)
    def ensemble(self, rows: Rows, seeds: Seeds) -> Vectors:
        def run(origin: Vector, seed: Code) -> Vector:
            return self.descend(origin, origin, rows, _key(seed), self.epochs, self.learning_rate)

        return jax.vmap(run)(Sgd.origins(self, seeds), seeds)

    def first_order(self, seed: Code, n: int) -> Positions:
        """The order in which this seed's run first meets the rows."""
        return np.asarray(_shuffled(_key(seed), 0, n))

    def descend(
        self, start: Vector, origin: Vector, rows: Rows, key: jax.Array, epochs: Code, rate: _Rate
    ) -> Vector:
        """With momentum, and a rate that falls along a cosine."""
        n = len(rows.y)
        size = min(self.batch, n)
        steps, scale = -(-n // size), 1 / (size * rows.weight.mean())

        def gradient(weights: Vector, batch: Rows, dropping: jax.Array) -> Vector:
            data = jax.grad(lambda w: batch.weight @ self.model.losses(w, batch, dropping))(weights)
            return scale * data + self.decay * (weights - origin)

        def epoch(number: Code, state: tuple[Vector, Vector]) -> tuple[Vector, Vector]:
            order = jnp.resize(_shuffled(key, number, n), (steps, size))

            def step(i: Code, state: tuple[Vector, Vector]) -> tuple[Vector, Vector]:
                dropping = jax.random.fold_in(key, epochs + number * steps + i)
                velocity = MOMENTUM * state[1] + gradient(state[0], rows.take(order[i]), dropping)
                pace = rate * (1 + jnp.cos(jnp.pi * (number + i / steps) / epochs)) / 2
                return state[0] - pace.astype(start.dtype) * velocity, velocity

            return jax.lax.fori_loop(0, steps, step, state)

        return jax.lax.fori_loop(0, epochs, epoch, (start, jnp.zeros_like(start)))[0]


def _key(seed: Code) -> jax.Array:
    return jax.random.fold_in(jax.random.key(seed), 1)


def _shuffled(key: jax.Array, epoch: Code, n: int) -> jax.Array:
    return jax.random.permutation(jax.random.fold_in(key, epoch), n)

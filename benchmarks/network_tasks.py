"""Networks that are trained with Adam outside avu, and the requests that are made of them.

Nothing here imports avu. The tasks whose names start with "simulated" chose the defaults.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx
from scipy.ndimage import gaussian_filter
from sklearn.datasets import load_digits

KINDS = "random", "mislabelled", "class"
loss = optax.softmax_cross_entropy_with_integer_labels


class Perceptron(nnx.Module):
    def __init__(self, rngs: nnx.Rngs):
        self.first, self.second = nnx.Linear(64, 128, rngs=rngs), nnx.Linear(128, 64, rngs=rngs)
        self.last = nnx.Linear(64, 10, rngs=rngs)

    def __call__(self, x: jax.Array) -> jax.Array:
        return self.last(nnx.relu(self.second(nnx.relu(self.first(x.reshape(len(x), -1))))))


class Convolutional(nnx.Module):
    def __init__(self, rngs: nnx.Rngs):
        self.first = nnx.Conv(1, 8, (3, 3), rngs=rngs)
        self.second = nnx.Conv(8, 16, (3, 3), 2, rngs=rngs)
        self.hidden, self.last = nnx.Linear(256, 48, rngs=rngs), nnx.Linear(48, 10, rngs=rngs)

    def __call__(self, x: jax.Array) -> jax.Array:
        x = nnx.relu(self.second(nnx.relu(self.first(x[..., None]))))
        return self.last(nnx.relu(self.hidden(x.reshape(len(x), -1))))


class Transformer(nnx.Module):
    def __init__(self, rngs: nnx.Rngs, vocabulary: int = 100, length: int = 12, width: int = 24):
        self.tokens = nnx.Embed(vocabulary, width, rngs=rngs)
        self.places = nnx.Embed(length, width, rngs=rngs)
        self.attention = nnx.MultiHeadAttention(2, width, decode=False, rngs=rngs)
        self.norm, self.again = nnx.LayerNorm(width, rngs=rngs), nnx.LayerNorm(width, rngs=rngs)
        self.up, self.down = nnx.Linear(width, 48, rngs=rngs), nnx.Linear(48, width, rngs=rngs)
        self.last = nnx.Linear(width, 10, rngs=rngs)

    def __call__(self, tokens: jax.Array) -> jax.Array:
        x = self.tokens(tokens) + self.places(jnp.arange(tokens.shape[1]))
        x += self.attention(self.norm(x))
        x += self.down(nnx.relu(self.up(self.again(x))))
        return self.last(x.mean(1))


def shapes(rng: np.random.Generator, n: int = 1800) -> tuple[np.ndarray, np.ndarray]:
    """Smooth 8 x 8 patterns, three for each class, which are shifted and covered with noise."""
    patterns = gaussian_filter(rng.normal(size=(10, 3, 9, 9)), (0, 0.6, 0.8, 0.8))
    y, style, (down, across) = rng.integers(10, size=n), rng.integers(3, size=n), rng.random((2, n))
    whole = patterns[y, style] / patterns.std()
    whole = whole[:, 1:] * down[:, None, None] + whole[:, :-1] * (1 - down[:, None, None])
    whole = whole[..., 1:] * across[:, None, None] + whole[..., :-1] * (1 - across[:, None, None])
    return np.float32(0.5 * (whole + 0.7 * rng.normal(size=whole.shape)).clip(0)), y


def topics(rng: np.random.Generator, n: int = 1800) -> tuple[np.ndarray, np.ndarray]:
    """Twelve words, of which about half are the class's own and the rest are common."""
    own, y = rng.dirichlet(np.full(100, 0.08), 10), rng.integers(10, size=n)
    chances = 0.55 * own + 0.45 * rng.dirichlet(np.ones(100))
    return np.stack([rng.choice(100, 12, p=chances[label]) for label in y]).astype(np.int32), y


def digits(rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    images, y = load_digits(return_X_y=True)
    order = rng.permutation(len(y))
    return np.float32(images[order].reshape(-1, 8, 8) / 16), y[order]


def digit_tokens(rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    """Each image as 16 tokens, which say how dark the four pixels of each 2 x 2 patch are."""
    images, y = digits(rng)
    patches = np.digitize(images, [0.2, 0.65]).reshape(-1, 4, 2, 4, 2).swapaxes(2, 3)
    return (patches.reshape(-1, 16, 4) @ 3 ** np.arange(4)).astype(np.int32), y


class Task(NamedTuple):
    module: Callable[[nnx.Rngs], nnx.Module]
    data: Callable[[np.random.Generator], tuple[np.ndarray, np.ndarray]]
    epochs: int = 60


TASKS = {
    "simulated, perceptron": Task(Perceptron, shapes),
    "simulated, convolutional": Task(Convolutional, shapes),
    "simulated, transformer": Task(Transformer, topics),
    "digits, perceptron": Task(Perceptron, digits),
    "digits, convolutional": Task(Convolutional, digits),
    "digits, transformer": Task(partial(Transformer, vocabulary=81, length=16), digit_tokens),
}


class Split(NamedTuple):
    """Each part is a pair of x and y."""

    retained: tuple[np.ndarray, np.ndarray]
    erased: tuple[np.ndarray, np.ndarray]
    test: tuple[np.ndarray, np.ndarray]

    @property
    def whole(self) -> tuple[np.ndarray, ...]:
        return tuple(map(np.concatenate, zip(self.retained, self.erased, strict=True)))


def split(task: Task, kind: str, seed: int) -> Split:
    """400 test rows, and a request for a twentieth of the others, or for one whole class."""
    x, y = task.data(rng := np.random.default_rng(seed))
    test, x, y = (x[:400], y[:400]), x[400:], y[400:].copy()
    gone = y == seed % 10 if kind == "class" else np.arange(len(y)) < len(y) // 20
    if kind == "mislabelled":
        y[gone] = (y[gone] + rng.integers(1, 10, gone.sum())) % 10
    return Split((x[~gone], y[~gone]), (x[gone], y[gone]), test)


@partial(jax.jit, static_argnums=0)
def _step(graph: Any, params: Any, moments: Any, x: jax.Array, y: jax.Array) -> tuple[Any, Any]:
    gradient = jax.grad(lambda at: loss(nnx.merge(graph, at)(x), y).mean())(params)
    updates, moments = optax.adam(3e-3).update(gradient, moments)
    return optax.apply_updates(params, updates), moments


def trained(task: Task, x: np.ndarray, y: np.ndarray, seed: int) -> nnx.Module:
    """Adam at a constant rate in batches of 32, with no decay, as a first training loop has it."""
    graph, state = nnx.split(task.module(nnx.Rngs(seed)))
    params, rng = nnx.to_pure_dict(state), np.random.default_rng(seed)
    moments = optax.adam(3e-3).init(params)
    for _ in range(task.epochs):
        for at in rng.permutation(len(y))[: len(y) // 32 * 32].reshape(-1, 32):
            params, moments = _step(graph, params, moments, x[at], y[at])
    return nnx.merge(graph, jax.block_until_ready(params))

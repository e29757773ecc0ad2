"""What a way to take rows out of one trained network is, and the sums T(D) that it reads."""

import abc
import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import ClassVar, Literal, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np

from avu.core.arrays import Array, Code, Design, Matrix, PerRow, Scalar, Vector, Vectors
from avu.core.compilation import compiled
from avu.core.rows import Rows
from avu.models.expectations import sum_over_chunks
from avu.scrubbing.classifier import Classifier, Logits, Sgd

Pairs: TypeAlias = Sequence[tuple[Matrix, Matrix]]
Settings: TypeAlias = Mapping[str, Scalar]
Source: TypeAlias = Literal["erased", "stand_ins", "retained"]
# The customary price of sending a row forward, as a share of its gradient.
FORWARD = 1 / 3
# The golden ratio's fraction, in 32 bits.
_GOLDEN = 0x9E3779B9


class Sums(NamedTuple):
    """`squares` sums the rows' squared gradients, and `fisher` is the Fisher's diagonal.

    `factors` has, for each dense layer, the sums A of its inputs' outer products and G of its
    outputs' curvature: its Fisher is about A (x) G / n (Martens and Grosse 2015). Subtracting the
    erased rows' sums gives the retained rows' exactly.
    """

    n_rows: Scalar
    gradient: Vector
    squares: Vector
    fisher: Vector
    factors: Pairs

    def less(self, erased: "Sums") -> "Sums":
        return jax.tree.map(jnp.subtract, self, erased)


class Spectrum(NamedTuple):
    """A symmetric matrix over the weights. With no `bases` it is diagonal."""

    values: Vector
    bases: Pairs

    def into(self, model: Classifier, vector: Vector) -> Vector:
        return _each_layer(model, vector, [(left.T, right) for left, right in self.bases])

    def out_of(self, model: Classifier, vector: Vector) -> Vector:
        return _each_layer(model, vector, [(left, right.T) for left, right in self.bases])

    def solve(self, model: Classifier, vector: Vector, damping: Scalar | float) -> Vector:
        return self.out_of(model, self.into(model, vector) / (self.values + damping))


def mean_curvature(model: Classifier, sums: Sums) -> Spectrum:
    """The Fisher of the mean loss: Kronecker-factored where that is stored, else diagonal."""
    values, bases = jnp.maximum(sums.fisher / sums.n_rows, 0), []
    for layer, pair in zip(model.dense, sums.factors, strict=False):
        (first, left), (second, right) = (jnp.linalg.eigh(part / sums.n_rows) for part in pair)
        values = values.at[layer.places].set(jnp.outer(first.clip(0), second.clip(0)))
        bases.append((left, right))
    return Spectrum(values, bases)


def times_fisher(model: Classifier, sums: Sums, vector: Vector) -> Vector:
    """The summed Fisher times a vector."""
    scale = jnp.asarray(sums.fisher)
    for layer, _ in zip(model.dense, sums.factors, strict=False):
        scale = scale.at[layer.places].set(1 / jnp.maximum(sums.n_rows, 1))
    return scale * _each_layer(model, vector, sums.factors)


def _each_layer(model: Classifier, vector: Vector, pairs: Pairs) -> Vector:
    """Replace each dense layer's matrix V with left V right."""
    for layer, (left, right) in zip(model.dense, pairs, strict=False):
        # Flax keeps a bias before its kernel. A slice is much faster than `places` as an index.
        span = slice(layer.places.min(), layer.places.max() + 1)
        matrix = jnp.roll(vector[span].reshape(layer.places.shape), -layer.has_bias, 0)
        product = jnp.roll(left @ matrix @ right, +layer.has_bias, 0)
        vector = jnp.asarray(vector).at[span].set(product.ravel())
    return vector


def sums_of(model: Classifier, weights: Vector, rows: Rows, statistic: str) -> Sums:
    total = sum_over_chunks(lambda chunk: _chunk_sums(model, weights, chunk), rows, 1024)
    return total if statistic == "kronecker" else total._replace(factors=[])


def _chunk_sums(model: Classifier, weights: Vector, rows: Rows) -> Sums:
    nudges = [jnp.zeros((len(rows.y), d.places.shape[1]), weights.dtype) for d in model.dense]
    tapped = functools.partial(model.tapped, weights, rows.x)
    logits, pull_back, inputs = jax.vjp(tapped, nudges, has_aux=True)
    # The loss's slope goes back through the network beside the roots of its curvature.
    slope = jax.grad(lambda at: model.losses_of(at, rows.y).sum())(logits)
    roots = jnp.concatenate([slope[None], model.curvature_roots(logits)])
    roots *= jnp.sqrt(rows.weight)[:, None]
    diagonals, factors = _other_diagonals(model, weights, rows.x, roots), []
    for layer, seen, slopes in zip(model.dense, inputs, jax.vmap(pull_back)(roots)[0], strict=True):
        seen = jnp.pad(seen, [(0, 0), (0, int(layer.has_bias))], constant_values=1)
        diagonals = diagonals.at[:, layer.places].set((seen**2).T @ _squared(slopes))
        of_outputs = jnp.tensordot(slopes[1:], slopes[1:], ((0, 1), (0, 1)))
        factors.append((seen.T @ (rows.weight[:, None] * seen), of_outputs))
    gradient = jax.grad(lambda at: rows.weight @ model.losses(at, rows))(weights)
    return Sums(rows.weight.sum(), gradient, diagonals[0], diagonals[1], factors)


def _other_diagonals(model: Classifier, weights: Vector, x: Design, roots: Logits) -> jax.Array:
    """Outside the dense layers, the diagonals need each row's own gradients."""
    total, other = jnp.zeros((2, model.size), weights.dtype), np.ones(model.size, bool)
    for layer in model.dense:
        other[layer.places] = False
    if not other.any():
        return total
    pieces = [weights[first:last] for first, last in model.spans]
    free = {i: pieces[i] for i, (first, _) in enumerate(model.spans) if other[first]}

    def of(row: tuple[Array, Array]) -> jax.Array:
        def logits(free: dict[int, Vector]) -> Logits:
            joined = jnp.concatenate([free.get(i, piece) for i, piece in enumerate(pieces)])
            return model.logits(joined, row[0][None])[0]

        slopes = jax.vmap(jax.vjp(logits, free)[1])(row[1])[0]
        return _squared(jnp.concatenate(list(slopes.values()), 1))

    each = jax.lax.map(of, (x, roots.swapaxes(0, 1)), batch_size=16)
    return total.at[:, np.flatnonzero(other)].set(each.sum(0))


def _squared(slopes: Array) -> jax.Array:
    """The first's square, and the sum of the others'."""
    return jnp.stack([slopes[0] ** 2, (slopes[1:] ** 2).sum(0)])


class Knowledge(NamedTuple):
    """W_l, the seed's start W_0, T(D), and what follows from those and the erased rows."""

    weights: Vector
    origin: Vector
    stored: Sums
    erased: Sums
    curvature: Spectrum
    request: Rows

    @property
    def seed(self) -> Code:
        """For a method's own random choices. It differs between members, as W_0 does."""
        return jax.lax.bitcast_convert_type(self.origin.sum().astype(jnp.float32), jnp.uint32)

    @property
    def retained(self) -> Sums:
        return self.stored.less(self.erased)

    def retained_gradient(self, decay: float) -> Vector:
        return self.retained.gradient / self.retained.n_rows + decay * (self.weights - self.origin)


def shares_by_unit(model: Classifier, known: Knowledge, otherwise: Vector) -> list[Vector]:
    """The erased rows' share of the Fisher of each weight's input unit, and of its output unit."""
    shares = [jnp.asarray(otherwise)] * 2
    for layer in model.dense:
        part, whole = known.erased.fisher[layer.places], known.stored.fisher[layer.places]
        for side, axis in enumerate((1, 0)):
            ratio = part.sum(axis, keepdims=True) / (whole.sum(axis, keepdims=True) + 1e-12)
            shares[side] = shares[side].at[layer.places].set(ratio)
    return [*shares]


def evenly_drawn(
    weight: PerRow, shape: tuple[int, int], key: jax.Array, stride: Scalar | None = None
) -> jax.Array:
    """Batches of rows in proportion to their weights, each `stride` draws after the one before.

    Multiples of the golden ratio cover the rows more evenly than independent draws would.
    """
    first = np.arange(shape[0])[:, None] * (shape[1] if stride is None else stride)
    numbers = jnp.asarray(first + np.arange(shape[1])).astype(jnp.uint32)
    places = (numbers * np.uint32(_GOLDEN) + jax.random.bits(key, (), jnp.uint32)) >> 9
    edges = jnp.cumsum(weight)
    return jnp.searchsorted(edges, (places.astype(edges.dtype) + 0.5) / 2**23 * edges[-1])


class Scrubbed(NamedTuple):
    """A Gaussian over the weights. `noise` holds its standard deviations, which may be zero.

    `cost` is the row-gradients that it took, as a share of a retrain's.
    """

    mean: Vector
    noise: Spectrum
    cost: Scalar | float = 0.0

    @classmethod
    def exactly(cls, weights: Vector, cost: Scalar | float = 0.0) -> "Scrubbed":
        return cls(weights, Spectrum(jnp.zeros_like(weights), []), cost)

    def deviation(self, model: Classifier, key: jax.Array) -> Vector:
        normal = jax.random.normal(key, self.mean.shape, self.mean.dtype)
        return self.noise.out_of(model, self.noise.values * normal)


def information(model: Classifier, scrubbed: Scrubbed, retrained: Vector) -> Scalar:
    """KL(N(scrubbed, S) || N(retrained, S)) = |S^(-1/2) (scrubbed - retrained)|^2 / 2.

    With both from the same seed, its mean over seeds is at least the KL in (12), between the two
    mixtures (Golatkar, Achille and Soatto 2020). It is infinite for a method that adds no noise.
    """
    gap = scrubbed.noise.into(model, scrubbed.mean - retrained)
    return (jnp.where(gap == 0, 0.0, gap / scrubbed.noise.values) ** 2).sum() / 2


def one_pass(learner: Sgd, known: Knowledge) -> Scalar:
    """The cost of one gradient of each erased row, which is also what their sums are charged."""
    return known.erased.n_rows / (learner.epochs * known.retained.n_rows)


@compiled(0, 1)
def stored_sums(model: Classifier, statistic: str, ensemble: Vectors, rows: Rows) -> Sums:
    return jax.lax.map(lambda weights: sums_of(model, weights, rows, statistic), ensemble)


@compiled(0)
def knowledge_of(
    model: Classifier, ensemble: Vectors, origins: Vectors, stored: Sums, erased: Rows
) -> Knowledge:
    def of(member: tuple[Vector, Vector, Sums]) -> Knowledge:
        weights, _, whole = member
        part = sums_of(model, weights, erased, "kronecker" if whole.factors else "diagonal")
        return Knowledge(*member, part, mean_curvature(model, whole.less(part)), erased)

    return jax.lax.map(of, (ensemble, origins, stored))


@dataclass(frozen=True)
class Scrub(abc.ABC):
    name: ClassVar[str]
    reads: ClassVar[str] = "W_l, T(D), D_e"
    source: ClassVar[Source] = "erased"
    keys: ClassVar[tuple[str, ...]] = ()

    @abc.abstractmethod
    def scrub(self, learner: Sgd, known: Knowledge, rows: Rows, settings: Settings) -> Scrubbed:
        """`rows` are those that `source` names, and `settings` has the `keys`."""

    @compiled(1)
    def each_member(
        self, learner: Sgd, known: Knowledge, rows: Rows, settings: Settings
    ) -> Scrubbed:
        return jax.lax.map(lambda member: self.scrub(learner, member, rows, settings), known)

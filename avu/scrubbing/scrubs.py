"""Ways to take rows out of one trained network, and the sums T(D) that they read."""

import abc
import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import ClassVar, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np

from avu.core.arrays import Array, Design, Matrix, Scalar, Vector, Vectors
from avu.core.rows import Rows
from avu.models.model import sum_over_chunks
from avu.runtime.compilation import compiled
from avu.scrubbing.classifier import Classifier, Logits, Sgd

Pairs: TypeAlias = Sequence[tuple[Matrix, Matrix]]
Settings: TypeAlias = Mapping[str, Scalar]


class Sums(NamedTuple):
    """`fisher` is the diagonal. `factors` has, for each dense layer, the sums A of its inputs'
    outer products and G of its outputs' curvature: its Fisher is about A (x) G / n
    (Martens and Grosse 2015). Subtracting the erased rows' sums gives the retained rows' exactly.
    """

    n_rows: Scalar
    gradient: Vector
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


def _mean_curvature(model: Classifier, sums: Sums) -> Spectrum:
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
        vector = jnp.asarray(vector).at[layer.places].set(left @ vector[layer.places] @ right)
    return vector


def sums_of(model: Classifier, weights: Vector, rows: Rows, statistic: str) -> Sums:
    total = sum_over_chunks(lambda chunk: _chunk_sums(model, weights, chunk), rows, 1024)
    return total if statistic == "kronecker" else total._replace(factors=[])


def _chunk_sums(model: Classifier, weights: Vector, rows: Rows) -> Sums:
    nudges = [jnp.zeros((len(rows.y), d.places.shape[1]), weights.dtype) for d in model.dense]
    tapped = functools.partial(model.tapped, weights, rows.x)
    logits, pull_back, inputs = jax.vjp(tapped, nudges, has_aux=True)
    roots = model.curvature_roots(logits) * jnp.sqrt(rows.weight)[:, None]
    fisher, factors = _other_fisher(model, weights, rows.x, roots), []
    for layer, seen, slopes in zip(model.dense, inputs, jax.vmap(pull_back)(roots)[0], strict=True):
        seen = jnp.pad(seen, [(0, 0), (0, int(layer.has_bias))], constant_values=1)
        fisher = fisher.at[layer.places].set((seen**2).T @ (slopes**2).sum(0))
        of_outputs = jnp.tensordot(slopes, slopes, ((0, 1), (0, 1)))
        factors.append((seen.T @ (rows.weight[:, None] * seen), of_outputs))
    gradient = jax.grad(lambda at: rows.weight @ model.losses(at, rows))(weights)
    return Sums(rows.weight.sum(), gradient, fisher, factors)


def _other_fisher(model: Classifier, weights: Vector, x: Design, roots: Logits) -> jax.Array:
    """Outside the dense layers, the diagonal needs each row's own gradients."""
    if np.sum([layer.places.size for layer in model.dense]) == model.size:
        return jnp.zeros_like(weights)

    def add(total: jax.Array, row: tuple[Array, Array]) -> tuple[jax.Array, None]:
        pull_back = jax.vjp(lambda at: model.logits(at, row[0][None])[0], weights)[1]
        return total + (jax.vmap(pull_back)(row[1])[0] ** 2).sum(0), None

    return jax.lax.scan(add, jnp.zeros_like(weights), (x, roots.swapaxes(0, 1)))[0]


class Knowledge(NamedTuple):
    """W_l, the seed's start W_0, T(D), and what follows from those and the erased rows."""

    weights: Vector
    origin: Vector
    stored: Sums
    erased: Sums
    curvature: Spectrum

    @property
    def retained(self) -> Sums:
        return self.stored.less(self.erased)

    def retained_gradient(self, decay: float) -> Vector:
        return self.retained.gradient / self.retained.n_rows + decay * (self.weights - self.origin)


class Scrubbed(NamedTuple):
    """A Gaussian over the weights. `noise` holds its standard deviations, which may be zero."""

    mean: Vector
    noise: Spectrum

    @classmethod
    def exactly(cls, weights: Vector) -> "Scrubbed":
        return cls(weights, Spectrum(jnp.zeros_like(weights), []))

    def deviation(self, model: Classifier, key: jax.Array) -> Vector:
        normal = jax.random.normal(key, self.mean.shape, self.mean.dtype)
        return self.noise.out_of(model, self.noise.values * normal)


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
        return Knowledge(*member, part, _mean_curvature(model, whole.less(part)))

    return jax.lax.map(of, (ensemble, origins, stored))


@dataclass(frozen=True)
class Scrub(abc.ABC):
    name: ClassVar[str]
    reads: ClassVar[str] = "W_l, T(D), D_e"
    reads_retained: ClassVar[bool] = False

    @abc.abstractmethod
    def scrub(self, learner: Sgd, known: Knowledge, rows: Rows, settings: Settings) -> Scrubbed:
        """`rows` are the erased ones, or the retained ones if `reads_retained`."""

    @compiled(1)
    def each_member(
        self, learner: Sgd, known: Knowledge, rows: Rows, settings: Settings
    ) -> Scrubbed:
        return jax.lax.map(lambda member: self.scrub(learner, member, rows, settings), known)


@jax.tree_util.register_static
class NoScrub(Scrub):
    name, reads = "none", "W_l"

    def scrub(self, learner: Sgd, known: Knowledge, rows: Rows, settings: Settings) -> Scrubbed:
        return Scrubbed.exactly(known.weights)


@jax.tree_util.register_static
class FisherScrub(Scrub):
    """w + (lambda s^2)^(1/4) F^(-1/4) z (Golatkar, Achille and Soatto 2020).

    F is the retained rows' diagonal Fisher, from the stored sums, plus `damping`. An `exponent`
    of 1/2 on the variance gives this equation. The authors' code uses 1.
    """

    name = "fisher_scrub"

    def scrub(self, learner: Sgd, known: Knowledge, rows: Rows, settings: Settings) -> Scrubbed:
        diagonal = _mean_curvature(learner.model, known.retained._replace(factors=[]))
        return Scrubbed(known.weights, _noise(diagonal, settings["damping"], settings))


@jax.tree_util.register_static
class NewtonScrub(Scrub):
    """w - B^-1 grad L_r(w) + (lambda s^2)^(1/4) B^(-1/4) z (Golatkar, Achille and Soatto 2020).

    The gradient and B, the Gauss-Newton Hessian plus `damping`, come from the stored sums.
    """

    name = "newton_scrub"

    def scrub(self, learner: Sgd, known: Knowledge, rows: Rows, settings: Settings) -> Scrubbed:
        damping = learner.decay + settings["damping"]
        step = known.curvature.solve(learner.model, known.retained_gradient(learner.decay), damping)
        return Scrubbed(known.weights - step, _noise(known.curvature, damping, settings))


@jax.tree_util.register_static
class GradientAscent(Scrub):
    name, reads = "gradient_ascent", "W_l, D_e"

    def scrub(self, learner: Sgd, known: Knowledge, rows: Rows, settings: Settings) -> Scrubbed:
        def climb(_: int, weights: Vector) -> Vector:
            return weights + settings["rate"] * jax.grad(learner.model.mean_loss)(weights, rows)

        steps = settings["steps"].astype(int)
        return Scrubbed.exactly(jax.lax.fori_loop(0, steps, climb, known.weights))


@jax.tree_util.register_static
class FineTuning(Scrub):
    name, reads, reads_retained = "fine_tuning", "W_l, all the retained rows", True

    def scrub(self, learner: Sgd, known: Knowledge, rows: Rows, settings: Settings) -> Scrubbed:
        epochs, key = settings["epochs"].astype(int), jax.random.key(0)
        weights = learner.descend(known.weights, known.origin, rows, key, epochs, settings["rate"])
        return Scrubbed.exactly(weights)


def _noise(curvature: Spectrum, damping: Scalar | float, settings: Settings) -> Spectrum:
    level = (settings["lambda"] * settings["spread"] ** 2) ** 0.25
    shape = (curvature.values + damping) ** (-settings["exponent"] / 2)
    return curvature._replace(values=level * shape)

"""T(D) for a network: sums over the rows, of a size that does not depend on their number."""

from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from avu.models.base import sum_over_chunks
from avu.neural.classifier import Classifier
from avu.values.precision import Array
from avu.values.rows import Rows

STATISTICS = ("diagonal", "kronecker")
Pairs = Sequence[tuple[Array, Array]]


class Sums(NamedTuple):
    """`fisher` is the diagonal. `factors` has, for each dense layer, the sums A of its inputs'
    outer products and G of its outputs' curvature: its Fisher is about A (x) G / n
    (Martens and Grosse 2015). Subtracting the erased rows' sums gives the retained rows' exactly.
    """

    n_rows: Array
    gradient: Array
    fisher: Array
    factors: Pairs

    def less(self, erased: "Sums") -> "Sums":
        return jax.tree.map(jnp.subtract, self, erased)


class Spectrum(NamedTuple):
    """A symmetric matrix over the weights. With no `bases` it is diagonal."""

    values: Array
    bases: Pairs

    def into(self, model: Classifier, vector: Array) -> Array:
        return each_layer(model, vector, [(left.T, right) for left, right in self.bases])

    def out_of(self, model: Classifier, vector: Array) -> Array:
        return each_layer(model, vector, [(left, right.T) for left, right in self.bases])

    def solve(self, model: Classifier, vector: Array, damping: Array) -> Array:
        return self.out_of(model, self.into(model, vector) / (self.values + damping))


def sums_of(model: Classifier, weights: Array, rows: Rows, statistic: str) -> Sums:
    total = sum_over_chunks(lambda chunk: _chunk_sums(model, weights, chunk), rows, 1024)
    return total if statistic == "kronecker" else total._replace(factors=[])


def mean_curvature(model: Classifier, sums: Sums) -> Spectrum:
    """The Fisher of the mean loss: Kronecker-factored where that is stored, else diagonal."""
    values, bases = jnp.maximum(sums.fisher / sums.n_rows, 0), []
    for layer, pair in zip(model.dense, sums.factors, strict=False):
        (first, left), (second, right) = (jnp.linalg.eigh(part / sums.n_rows) for part in pair)
        values = values.at[layer.index].set(jnp.outer(first.clip(0), second.clip(0)))
        bases.append((left, right))
    return Spectrum(values, bases)


def times_fisher(model: Classifier, sums: Sums, vector: Array) -> Array:
    """The summed Fisher times a vector."""
    scale = sums.fisher
    for layer, _ in zip(model.dense, sums.factors, strict=False):
        scale = scale.at[layer.index].set(1 / jnp.maximum(sums.n_rows, 1))
    return scale * each_layer(model, vector, sums.factors)


def each_layer(model: Classifier, vector: Array, pairs: Pairs) -> Array:
    """Replace each dense layer's matrix V with left V right."""
    for layer, (left, right) in zip(model.dense, pairs, strict=False):
        vector = vector.at[layer.index].set(left @ vector[layer.index] @ right)
    return vector


def _chunk_sums(model: Classifier, weights: Array, rows: Rows) -> Sums:
    nudges = [
        jnp.zeros((len(rows.y), layer.index.shape[1]), weights.dtype) for layer in model.dense
    ]
    logits, pull_back, inputs = jax.vjp(
        lambda at: model.tapped(weights, rows.x, at), nudges, has_aux=True
    )
    roots = model.curvature_roots(logits) * jnp.sqrt(rows.weight)[:, None]
    fisher, factors = _other_fisher(model, weights, rows.x, roots), []
    for layer, seen, slopes in zip(model.dense, inputs, jax.vmap(pull_back)(roots)[0], strict=True):
        seen = jnp.pad(seen, [(0, 0), (0, int(layer.has_bias))], constant_values=1)
        fisher = fisher.at[layer.index].set((seen**2).T @ (slopes**2).sum(0))
        factors.append(
            (
                seen.T @ (rows.weight[:, None] * seen),
                jnp.tensordot(slopes, slopes, ((0, 1), (0, 1))),
            )
        )
    gradient = jax.grad(lambda at: rows.weight @ model.losses(at, rows))(weights)
    return Sums(rows.weight.sum(), gradient, fisher, factors)


def _other_fisher(model: Classifier, weights: Array, x: Array, roots: Array) -> Array:
    """Outside the dense layers, the diagonal needs each row's own gradients."""
    if np.sum([layer.index.size for layer in model.dense]) == model.size:
        return jnp.zeros_like(weights)

    def add(total: Array, row: tuple[Array, Array]) -> tuple[Array, None]:
        pull_back = jax.vjp(lambda at: model.logits(at, row[0][None])[0], weights)[1]
        return total + (jax.vmap(pull_back)(row[1])[0] ** 2).sum(0), None

    return jax.lax.scan(add, jnp.zeros_like(weights), (x, roots.swapaxes(0, 1)))[0]

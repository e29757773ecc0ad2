"""A neural network's Fisher information, in Kronecker factors whose sums forget exactly."""

import functools
from collections.abc import Mapping
from dataclasses import replace
from typing import NamedTuple, Self, TypeAlias

import jax
import jax.numpy as jnp

from avu.core.arrays import Array, Design, Matrix, Scalar, Vector, Vectors
from avu.core.rows import Rows
from avu.models.expectations import sum_over_chunks
from avu.models.neural import Logits, NeuralClassifier
from avu.statistics.curvature import Curvature

# For each dense layer, by its first position in W: a matrix over its inputs, and over its outputs.
Factors: TypeAlias = Mapping[int, tuple[Matrix, Matrix]]
# Chosen by hand: the rows that are sent back through a network at once.
NETWORK_CHUNK = 1024


class FisherSums(NamedTuple):
    """Sums over rows at fixed weights. Less the erased rows' sums, they are the retained rows'.

    Attributes:
        n_rows: The sum of the rows' weights.
        squares: The sum of the rows' squared gradients.
        diagonal: The diagonal of the Fisher information.
        factors: For each dense layer, the sum A of its inputs' outer products, and the sum G of the
            loss's curvature in its outputs. It is empty if only the diagonal is kept.
    """

    n_rows: Scalar
    squares: Vector
    diagonal: Vector
    factors: Factors

    def less(self, other: "FisherSums") -> "FisherSums":
        """Gives the sums over the rows that are in these and not in the other."""
        return jax.tree.map(jnp.subtract, self, other)


class KroneckerEigenbasis(Curvature):
    """The Fisher information plus the prior's precision, as P = U diag(values + damping) U'.

    A dense layer's block of the Fisher is taken to be A (x) G / n, for the factors in `FisherSums`.
    Its eigenvectors are then the Kronecker products of those of A and G. Elsewhere P is diagonal.

    Attributes:
        sums: What it was made from, and what rows are subtracted from.
        damping: The prior's precision, which is the same for every weight.
        values: The eigenvalues of the summed Fisher.
        bases: The eigenvectors of A and G, which make up U.

    References:
        Martens and Grosse (2015), Optimizing Neural Networks with Kronecker-factored Approximate
        Curvature.
    """

    sums: FisherSums
    damping: Scalar | float
    values: Vector
    bases: Factors

    keeps_dtype = True

    @classmethod
    def of(cls, sums: FisherSums, damping: Scalar | float) -> Self:
        """Diagonalises the factors. An eigenvalue that rounding made negative counts as zero."""
        values, bases = jnp.maximum(sums.diagonal, 0), {}
        for start, pair in sums.factors.items():
            (first, left), (second, right) = map(jnp.linalg.eigh, pair)
            block = jnp.outer(first.clip(0), second.clip(0)).ravel() / sums.n_rows
            values, bases[start] = values.at[start : start + block.size].set(block), (left, right)
        return cls(sums, damping, values, bases)

    @property
    def size(self) -> int:
        return self.values.shape[-1]

    def solve(self, gradients: Vectors) -> Vectors:
        rotated = to_eigenbasis(self.bases, gradients)
        return from_eigenbasis(self.bases, rotated / (self.values + self.damping))

    def sample(self, noise: Vectors) -> Vectors:
        return from_eigenbasis(self.bases, noise / jnp.sqrt(self.values + self.damping))

    def without(self, model: NeuralClassifier, point: Vector, rows: Rows) -> Self:
        erased = fisher_sums(model, point, rows, bool(self.bases))
        return self.of(self.sums.less(erased), self.damping)

    def damped(self, damping: Scalar | float) -> Self:
        """Gives the same Fisher with another damping."""
        return replace(self, damping=damping)


def from_eigenbasis(bases: Factors, vectors: Vectors) -> Vectors:
    """Gives U v for each vector v, by turning each dense layer's matrix V into left V right'."""
    vectors, stack = jnp.asarray(vectors), vectors.shape[:-1]
    for start, (left, right) in bases.items():
        span = slice(start, start + len(left) * len(right))
        product = left @ vectors[..., span].reshape(*stack, len(left), len(right)) @ right.T
        vectors = vectors.at[..., span].set(product.reshape(*stack, -1))
    return vectors


def to_eigenbasis(bases: Factors, vectors: Vectors) -> Vectors:
    """Gives U' v for each vector v, which undoes `from_eigenbasis`."""
    return from_eigenbasis(jax.tree.map(jnp.transpose, bases), vectors)


def fisher_sums(
    model: NeuralClassifier, weights: Vector, rows: Rows, kronecker: bool
) -> FisherSums:
    """Sums the Fisher information of some rows, exactly and without sampling any labels.

    With J a row's Jacobian of the logits and r_k the model's `curvature_roots`, the Fisher is

        F = sum_rows sum_k (J' r_k) (J' r_k)'.

    Args:
        model, weights: The network.
        rows: No weight may be negative.
        kronecker: Whether to keep the dense layers' factors, beside the diagonal.

    Returns:
        The sums.
    """
    total = sum_over_chunks(functools.partial(_chunk_sums, model, weights), rows, NETWORK_CHUNK)
    return total if kronecker else total._replace(factors={})


def _chunk_sums(model: NeuralClassifier, weights: Vector, rows: Rows) -> FisherSums:
    shifts = {at: jnp.zeros((len(rows.y), k), weights.dtype) for at, k in model.dense.items()}
    forward = functools.partial(model.perturbed, weights, rows.x)
    logits, backward, calls = jax.vjp(forward, shifts, has_aux=True)
    # The loss's slope goes back through the network beside the roots of its curvature.
    slope = jax.grad(lambda at: model.losses_of(at, rows.y).sum())(logits)
    roots = jnp.concatenate([slope[None], model.curvature_roots(logits)])
    roots *= jnp.sqrt(rows.weight)[:, None]
    diagonals, factors = _row_by_row(model, weights, rows.x, roots), {}
    for start, slopes in jax.vmap(backward)(roots)[0].items():
        (inputs,) = calls[start]
        diagonals[start] = ((inputs**2).T @ _squared(slopes)).reshape(2, -1)
        of_outputs = jnp.tensordot(slopes[1:], slopes[1:], ((0, 1), (0, 1)))
        factors[start] = inputs.T @ (rows.weight[:, None] * inputs), of_outputs
    squares, diagonal = jnp.concatenate([diagonals[span.start] for span in model.spans], 1)
    return FisherSums(rows.n_rows, squares, diagonal, factors)


def _row_by_row(
    model: NeuralClassifier, weights: Vector, x: Design, roots: Logits
) -> dict[int, Array]:
    """Outside the dense layers, the two diagonals need each row's own gradients."""
    layers = {span.start: weights[span] for span in model.spans}
    others = {start: part for start, part in layers.items() if start not in model.dense}

    def of(row: tuple[Array, Array]) -> dict[int, Array]:
        def logits(free: dict[int, Vector]) -> Logits:
            return model.logits(jnp.concatenate([*(layers | free).values()]), row[0][None])[0]

        return jax.tree.map(_squared, jax.vmap(jax.vjp(logits, others)[1])(row[1])[0])

    each = jax.lax.map(of, (x, roots.swapaxes(0, 1)), batch_size=16) if others else {}
    return {start: squares.sum(0) for start, squares in each.items()}


def _squared(slopes: Array) -> jax.Array:
    """The first's square, and the sum of the others'."""
    return jnp.stack([slopes[0] ** 2, (slopes[1:] ** 2).sum(0)])

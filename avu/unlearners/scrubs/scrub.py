"""What a scrub reads and what it gives, as an `Unlearner` and as a `Repair`."""

import abc
from typing import Any, ClassVar, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct

from avu.core.arrays import Code, PerRow, Scalar, Vector
from avu.core.rows import Rows
from avu.models.model import log_joint
from avu.models.neural import NeuralClassifier
from avu.statistics.class_moments import class_moments, synthetic_rows
from avu.statistics.kronecker import Factors, FisherSums, from_eigenbasis, to_eigenbasis
from avu.statistics.state import State
from avu.unlearners.unlearner import Info, Repair, Request, Unlearner

# The customary price of sending a row forward, as a share of its gradient.
FORWARD = 1 / 3
# The golden ratio's fraction, in 32 bits.
_GOLDEN = 0x9E3779B9


class NoisyWeights(NamedTuple):
    """The Gaussian N(mean, S) over a network's weights, with S = U diag(scales^2) U'.

    Attributes:
        mean: The weights without noise.
        scales: The standard deviations, which may be zero.
        bases: U, as a `KroneckerEigenbasis` holds it. Without any, the weights are independent.
    """

    mean: Vector
    scales: Vector
    bases: Factors = {}

    @classmethod
    def exactly(cls, weights: Vector) -> "NoisyWeights":
        """Gives these weights with no noise."""
        return cls(weights, jnp.zeros_like(weights))

    def noise(self, key: jax.Array) -> Vector:
        """Draws from N(0, S)."""
        normal = jax.random.normal(key, self.mean.shape, self.mean.dtype)
        return from_eigenbasis(self.bases, self.scales * normal)

    def information(self, retrained: Vector) -> Scalar:
        """Gives the KL to a retrained network under the same noise.

            KL(N(mean, S) || N(retrained, S)) = |S^(-1/2) (mean - retrained)|^2 / 2.

        With both from the same seed, its mean over seeds is at least the KL between the two
        mixtures, which is the one in equation (12) of Jose and Simeone (2021).

        Args:
            retrained: The weights of the retrained network.

        Returns:
            The KL in nats. It is infinite if the two differ where there is no noise.

        References:
            Golatkar, Achille and Soatto (2020), Eternal Sunshine of the Spotless Net.
        """
        gap = to_eigenbasis(self.bases, self.mean - retrained)
        return (jnp.where(gap == 0, 0.0, gap / self.scales) ** 2).sum() / 2


# A scrub's output, and how many gradients of single rows it took.
Scrubbed: TypeAlias = tuple[NoisyWeights, Scalar | float]


class ScrubInputs(NamedTuple):
    """W_l, T(D) and the erased rows, with what follows from them.

    Attributes:
        before: The state from `Sgd`.
        after: The state of the retained rows at the same weights, found by subtraction. Under
            `jit`, whatever of it is not read is never computed.
        erased: The erased rows.
    """

    before: State
    after: State
    erased: Rows

    @classmethod
    def of(cls, model: NeuralClassifier, state: State, request: Request) -> "ScrubInputs":
        """Subtracts the request's rows from each sum in T(D), and puts its prior in place."""
        (rows, prior), weights, moments = request, state.mean, state.summary
        assert moments is not None and state.gradient is not None, "the state must be from Sgd"
        # The erased rows and the old prior leave the objective, and the new prior joins it.
        change = jax.grad(lambda w: log_joint(model, state.prior, rows, w) - prior.log_density(w))
        after = state.after(
            rows,
            prior=prior,
            gradient=state.gradient + change(weights),
            curvature=state.curvature.without(model, weights, rows).damped(prior.precisions),
            summary=moments - class_moments(rows, model.n_labels, bool(state.curvature.bases)),
        )
        return cls(state, after, rows)

    @property
    def weights(self) -> Vector:
        """W_l, the learned weights."""
        return self.before.mean

    @property
    def erased_sums(self) -> FisherSums:
        """The erased rows' part of the stored sums."""
        return self.before.curvature.sums.less(self.after.curvature.sums)

    @property
    def seed(self) -> Code:
        """A seed for a method's own random choices. It differs between networks, as W_0 does."""
        total = self.before.prior.mean.sum().astype(jnp.float32)
        return jax.lax.bitcast_convert_type(total, jnp.uint32)

    def synthetic_rows(self, seed: Code) -> Rows:
        """Draws rows that have the retained rows' moments, from T(D) alone."""
        assert self.after.summary is not None
        return synthetic_rows(self.after.summary, seed)

    def result(self, scrubbed: NoisyWeights, cost: Scalar | float) -> tuple[State, Info]:
        """Gives the state at the scrub's mean, and an `Info` whose `posterior` has its noise."""
        state = self.after.replace(mean=scrubbed.mean, gradient=0 * scrubbed.mean)
        return state, Info(scrubbed, True, jnp.isfinite(scrubbed.mean).all(), cost=cost)


class Scrub(Unlearner[NeuralClassifier]):
    """Takes rows out of a network without the retained rows. A subclass gives `scrub`.

    Attributes:
        seed: For any rows that the method draws.
        reads: What a report says that it is given.
        tuned: The fields that an experiment tunes.
    """

    seed: Code = struct.field(default=0, kw_only=True)

    reads: ClassVar[str] = "W_l, T(D), D_e"
    tuned: ClassVar[tuple[str, ...]] = ()

    @abc.abstractmethod
    def scrub(self, model: NeuralClassifier, inputs: ScrubInputs) -> Scrubbed:
        """Gives the scrubbed weights, and their cost in gradients of single rows."""

    def unlearn(
        self, model: NeuralClassifier, state: State, request: Request
    ) -> tuple[State, Info]:
        inputs = ScrubInputs.of(model, state, request)
        return inputs.result(*self.scrub(model, inputs))


class ScrubRepair(Repair[NeuralClassifier]):
    """Takes rows out of a network by reading the retained rows too. A subclass gives `scrub`.

    These methods also push away from the erased rows. So one holds its request, and it repairs the
    state from before that request.

    Attributes:
        request: The rows to erase.
        reads, tuned: As for a `Scrub`.
    """

    request: Any = struct.field(default=None, kw_only=True)

    reads: ClassVar[str] = "W_l, D_e, retained rows"
    tuned: ClassVar[tuple[str, ...]] = ()

    @abc.abstractmethod
    def scrub(self, model: NeuralClassifier, inputs: ScrubInputs, retained: Rows) -> Scrubbed:
        """Gives the scrubbed weights, and their cost in gradients of single rows."""

    def repair(self, model: NeuralClassifier, state: State, retained: Rows) -> tuple[State, Info]:
        inputs = ScrubInputs.of(model, state, self.request)
        return inputs.result(*self.scrub(model, inputs, retained))


def even_batches(weight: PerRow, shape: tuple[int, int], key: jax.Array) -> jax.Array:
    """Draws batches of rows in proportion to their weights, more evenly than by independent draws.

    Draw i is at the quantile frac(u + i g), for one uniform u and the golden ratio g.

    Args:
        weight: Each row's weight.
        shape: The number of batches, and their size.
        key: Draws u.

    Returns:
        The rows' positions, in that shape.
    """
    numbers = jnp.arange(shape[0] * shape[1], dtype=jnp.uint32).reshape(shape)
    places = (numbers * np.uint32(_GOLDEN) + jax.random.bits(key, (), jnp.uint32)) >> 9
    edges = jnp.cumsum(weight)
    return jnp.searchsorted(edges, (places.astype(edges.dtype) + 0.5) / 2**23 * edges[-1])

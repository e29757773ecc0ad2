"""Version 1 of the amortized scrub, kept so that its files open and its runs resume.

One small network, applied to every weight, gives a noise level and the coefficients of a few
closed-form directions. It is trained on the forgetting Lagrangian (Jose and Simeone 2021).
"""

from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float

from avu.core.arrays import Array, Code, Scalar, Vector
from avu.core.compilation import compiled
from avu.core.rows import Rows
from avu.scrubbing.amortized import ScrubScores
from avu.scrubbing.classifier import Classifier, Sgd
from avu.scrubbing.scrubs import (
    Knowledge,
    Scrub,
    Scrubbed,
    Settings,
    Spectrum,
    information,
    one_pass,
    shares_by_unit,
    times_fisher,
)
from avu.unlearners.invariants import Parameters, as_function, initial_parameters

# What `describe` gives. Its order and its scales, chosen by hand, are part of the stored format.
_N_DIRECTIONS, _N_INPUTS = 12, 38
# Chosen by hand: a guard against division by zero, and the excess over retraining below which a
# task's weight stops growing.
_TINY, _EXCESS_FLOOR = 1e-12, 0.01


class Description(NamedTuple):
    """A line for each weight. `width` is the noise that lambda = 1 would call for, untrained."""

    weights: Vector
    directions: Float[Array, "d direction"]
    inputs: Float[jax.Array, "d input"]
    width: Vector


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class PerWeightScrub(Scrub):
    parameters: Parameters

    name, keys = "amortized_scrub", ("lambda",)

    @classmethod
    def untrained(cls, width: int, depth: int, seed: int) -> "PerWeightScrub":
        return cls(initial_parameters(_N_INPUTS, _N_DIRECTIONS + 1, width, depth, seed))

    def scrub(self, learner: Sgd, known: Knowledge, rows: Rows, settings: Settings) -> Scrubbed:
        scrubbed = self.apply(describe(learner, known), settings["lambda"])
        return scrubbed._replace(cost=2 * one_pass(learner, known))

    def apply(self, description: Description, weight: Scalar | float) -> Scrubbed:
        """`weight` is the Lagrangian's lambda."""
        inputs = description.inputs.at[:, 0].set(_log(1e7 * weight))
        outputs = as_function(self.parameters)(inputs)
        shift = 0.2 * (outputs[:, 1:] * description.directions).sum(1)
        noise = weight**0.25 * description.width * jnp.exp(3 * jnp.tanh(outputs[:, 0] / 6))
        return Scrubbed(description.weights + shift, Spectrum(noise, []))


def describe(learner: Sgd, known: Knowledge) -> Description:
    erased = known.request
    model, decay, n = learner.model, learner.decay, known.retained.n_rows
    learnt, fisher = known.weights - known.origin, jnp.maximum(known.retained.fisher / n, 0)
    share = known.erased.fisher / (known.stored.fisher + 0.01 * n * decay)
    by_input, by_output = shares_by_unit(model, known, share)
    is_bias, is_last = np.zeros((2, model.size), np.float32)
    for layer in model.dense:
        is_bias[layer.places[-1]] = layer.has_bias
        is_last[layer.places] = layer.places.shape[1] == model.n_outputs
    own = jax.nn.one_hot(erased.y.astype(int), model.n_outputs, dtype=bool)

    def solve(vector: Vector, damping: float) -> Vector:
        return known.curvature.solve(model, vector, damping * decay)

    def margins(at: Vector) -> Scalar:
        return erased.weight @ model.margins_of(model.logits(at, erased.x), erased.y)

    # Rows that are fitted well have no gradient left, but their margin still has one.
    pull, push = known.erased.gradient / n, -0.02 * jax.grad(margins)(known.weights) / n
    explained = -times_fisher(model, known.erased, learnt) / n
    raw = [
        *(solve(pull, damping) for damping in (1, 10)),
        -solve(known.retained_gradient(decay), 2),
        pull / (fisher + decay),
        *(solve(part, damping) for part in (push, explained) for damping in (1, 10)),
        *(-part * learnt for part in (share, by_input, by_output, known.erased.n_rows / n)),
    ]
    size = _layer_size(model, learnt)
    sizes = [_layer_size(model, direction) / size for direction in raw]
    directions = [part / jnp.hypot(1, 2 * ratio) for part, ratio in zip(raw, sizes, strict=True)]
    counts = erased.weight @ own.astype(learnt.dtype)
    m = jnp.maximum(known.erased.n_rows, _TINY)
    request = [
        _log(10 * m / n),
        ((counts / m) ** 2).sum(),
        _log(10 * erased.weight @ model.losses(known.weights, erased) / m),
        _log(n * known.erased.fisher.sum() / (m * known.stored.fisher.sum())),
    ]
    inputs = [
        0.0,  # for lambda
        *request,
        *(jnp.arcsinh(part / size) for part in (learnt, known.origin)),
        *(jnp.arcsinh(5 * part * jnp.sign(learnt) / size) for part in directions),
        *(_log(5 * ratio) for ratio in sizes),
        *(_log(part) for part in (fisher / decay, 10 * share, 10 * by_input, 10 * by_output)),
        2 * by_output,
        is_bias,
        is_last,
    ]
    stacked = jnp.stack([jnp.broadcast_to(part, learnt.shape) for part in inputs], 1)
    width = jnp.sqrt(0.2 * size) * (fisher + decay) ** -0.25
    return Description(known.weights, jnp.stack(directions, 1), stacked.astype(learnt.dtype), width)


def _layer_size(model: Classifier, vector: Vector) -> Vector:
    """For each weight, the root mean square over its layer."""
    counts = np.bincount(model.groups)
    squares = jax.ops.segment_sum(vector**2, model.groups, len(counts), indices_are_sorted=True)
    return jnp.sqrt(squares / counts.astype(np.float32) + _TINY)[model.groups]


def _log(values: Array | float) -> Array:
    return jnp.log(jnp.clip(values, 1e-4, 1e4)) / 3


class PerWeightTask(NamedTuple):
    """Only the loss reads `retained`, and `retrained`, which is from the same seed."""

    description: Description
    origin: Vector
    retrained: Vector
    retained: Rows
    weight: Scalar | float = 0.0
    noise_seed: Code = 0


@dataclass(frozen=True)
class PerWeightLagrangian:
    """(12): FL(U, lambda) = E_U Lhat(W | D_r) + lambda KL(E_{W_l} U || Ptilde_r).

    Ptilde_r is the retrained network under the scrub's own noise. Each task is weighted by the
    inverse of its excess over retraining, so that every lambda and request counts.
    """

    @compiled(0, 1)
    def gradient(
        self, learner: Sgd, parameters: Parameters, tasks: PerWeightTask
    ) -> tuple[Parameters, ScrubScores]:
        def loss(parameters: Parameters, task: PerWeightTask) -> tuple[Scalar, ScrubScores]:
            scrubbed = PerWeightScrub(parameters).apply(task.description, task.weight)
            deviation = scrubbed.deviation(learner.model, jax.random.key(task.noise_seed))
            points = scrubbed.mean + deviation, scrubbed.mean - deviation, task.retrained
            up, down, best = (learner.objective(at, task.origin, task.retained) for at in points)
            kl = information(learner.model, scrubbed, task.retrained)
            value = (up + down) / 2 + task.weight * kl
            excess = jax.lax.stop_gradient(jnp.maximum(value - best, 0) + _EXCESS_FLOOR)
            return value / excess, ScrubScores(value, kl)

        def add(total: Parameters, task: PerWeightTask) -> tuple[Parameters, ScrubScores]:
            gradient, scores = jax.grad(loss, has_aux=True)(parameters, task)
            return jax.tree.map(jnp.add, total, gradient), scores

        return jax.lax.scan(add, jax.tree.map(jnp.zeros_like, parameters), tasks)

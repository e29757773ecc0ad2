"""The amortized scrub: one small network, applied to every weight, gives a shift and a noise level.

Like the main network it outputs coefficients, not coordinates. They weight a few closed-form
directions, so the same parameters serve any width and any order of the hidden units.
"""

from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from avu.network.mlp import Parameters, as_arrays, as_function, from_arrays, initial_parameters
from avu.neural.classifier import Classifier
from avu.neural.curvature import Spectrum, times_fisher
from avu.neural.scrubs import Knowledge, Scrub, Scrubbed, Settings
from avu.neural.sgd import Sgd
from avu.values.archive import read_archive, write_archive
from avu.values.precision import Array
from avu.values.rows import Rows

_KIND, _VERSION = "scrubber", 1
_N_DIRECTIONS, _N_INPUTS = 12, 38
_TINY = 1e-12


class Description(NamedTuple):
    """A line for each weight. `width` is the noise that lambda = 1 would call for, untrained."""

    weights: Array
    directions: Array
    inputs: Array
    width: Array


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class AmortizedScrub(Scrub):
    parameters: Parameters

    name = "amortized_scrub"

    @classmethod
    def untrained(cls, width: int, depth: int, seed: int) -> "AmortizedScrub":
        return cls(initial_parameters(_N_INPUTS, _N_DIRECTIONS + 1, width, depth, seed))

    @classmethod
    def load(cls, path: Path) -> "AmortizedScrub":
        return cls(from_arrays(read_archive(path, _KIND, _VERSION)[1]))

    def save(self, path: Path) -> None:
        write_archive(path, _KIND, _VERSION, {}, as_arrays(self.parameters))

    def scrub(self, learner: Sgd, known: Knowledge, rows: Rows, settings: Settings) -> Scrubbed:
        return self.apply(describe(learner, known, rows), settings["lambda"])

    def apply(self, description: Description, weight: Array) -> Scrubbed:
        """`weight` is the Lagrangian's lambda."""
        inputs = description.inputs.at[:, 0].set(_log(1e7 * weight))
        outputs = as_function(self.parameters)(inputs)
        shift = 0.2 * (outputs[:, 1:] * description.directions).sum(1)
        noise = weight**0.25 * description.width * jnp.exp(3 * jnp.tanh(outputs[:, 0] / 6))
        return Scrubbed(description.weights + shift, Spectrum(noise, []))


def describe(learner: Sgd, known: Knowledge, erased: Rows) -> Description:
    model, decay, n = learner.model, learner.decay, known.retained.n_rows
    learnt, fisher = known.weights - known.origin, jnp.maximum(known.retained.fisher / n, 0)
    share = known.erased.fisher / (known.stored.fisher + 0.01 * n * decay)
    by_input, by_output, is_bias, is_last = _by_unit(model, known, share)

    def solve(vector: Array, damping: float) -> Array:
        return known.curvature.solve(model, vector, damping * decay)

    def margins(at: Array) -> Array:
        logits = model.logits(at, erased.x)
        own = jax.nn.one_hot(erased.y.astype(int), model.n_outputs, dtype=bool)
        return erased.weight @ ((logits * own).sum(1) - jax.nn.logsumexp(logits, 1, where=~own))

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
    directions = jnp.stack(
        [part / jnp.hypot(1, 2 * ratio) for part, ratio in zip(raw, sizes, strict=True)], 1
    )
    counts = erased.weight @ jax.nn.one_hot(
        erased.y.astype(int), model.n_outputs, dtype=learnt.dtype
    )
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
        *(jnp.arcsinh(5 * part * jnp.sign(learnt) / size) for part in directions.T),
        *(_log(5 * ratio) for ratio in sizes),
        *(_log(part) for part in (fisher / decay, 10 * share, 10 * by_input, 10 * by_output)),
        2 * by_output,
        is_bias,
        is_last,
    ]
    stacked = jnp.stack([jnp.broadcast_to(part, learnt.shape) for part in inputs], 1)
    width = jnp.sqrt(0.2 * size) * (fisher + decay) ** -0.25
    return Description(known.weights, directions, stacked.astype(learnt.dtype), width)


def _by_unit(model: Classifier, known: Knowledge, share: Array) -> tuple[Array, ...]:
    """The erased rows' share of the Fisher of each weight's input unit and of its output unit."""
    shares, is_bias, is_last = [share, share], *np.zeros((2, model.size), np.float32)
    for layer in model.dense:
        part, whole = known.erased.fisher[layer.index], known.stored.fisher[layer.index]
        for side, axis in enumerate((1, 0)):
            ratio = part.sum(axis, keepdims=True) / (whole.sum(axis, keepdims=True) + _TINY)
            shares[side] = shares[side].at[layer.index].set(ratio)
        is_bias[layer.index[-1]] = layer.has_bias
        is_last[layer.index] = layer.index.shape[1] == model.n_outputs
    return *shares, is_bias, is_last


def _layer_size(model: Classifier, vector: Array) -> Array:
    """For each weight, the root mean square over its layer."""
    counts = np.bincount(model.groups)
    squares = jax.ops.segment_sum(vector**2, model.groups, len(counts), indices_are_sorted=True)
    return jnp.sqrt(squares / counts.astype(np.float32) + _TINY)[model.groups]


def _log(values: Array) -> Array:
    return jnp.log(jnp.clip(values, 1e-4, 1e4)) / 3

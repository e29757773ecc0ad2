"""Teaches a user's network given outputs and labels, in a short descent that needs no tuning.

It is compiled without avu's own options, which suit small matrices and slow a network by half.
"""

import math
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from avu.core.arrays import Array, Scalar, Vector
from avu.core.batches import BATCH, filled
from avu.core.rows import Rows
from avu.models.network import BoundNetwork, flat
from avu.models.network_targets import Targets
from avu.statistics.network_state import NetworkState

# The rows of one step, and the steps of one compiled call.
STEP, _STEPS = 32, 16


class Schedule(NamedTuple):
    """How a network is restarted and taught.

    Attributes:
        keep: What its matrices are multiplied by at the start.
        rate: Adam's highest rate, as a share of each variable's root mean square.
        temperature: Softens the old network's class probabilities.
    """

    keep: float
    rate: float
    temperature: float


@partial(jax.jit, static_argnums=1)
def _batch_logits(model: BoundNetwork, targets: Targets, weights: Vector, x: Array) -> Array:
    return targets.logits(model.outputs(model.parts(weights), x))


def logits_of(state: NetworkState, weights: Vector, rows: Rows) -> np.ndarray:
    """Runs the state's network on rows, with any weights."""
    model, targets = state.network, state.inputs.targets
    parts = [_batch_logits(model, targets, weights, filled(part).x) for part in rows.pieces(BATCH)]
    return np.concatenate(parts)[: len(rows.y)]


def teacher_logits(state: NetworkState, rows: Rows) -> np.ndarray:
    """Gives the state's logits, in which a class with few or no rows left is the least likely."""
    logits, present = logits_of(state, state.mean, rows), state.inputs.present & ~state.depleted
    if present.all() or not present.any():
        return logits
    return np.where(present, logits, logits[:, present].min(1, keepdims=True) - 1)


def taught(
    state: NetworkState, lessons: Rows, schedule: Schedule, labelled: float, order: Any = None
) -> Vector:
    """Shrinks the weights, and then takes Adam's steps at a rate that falls to zero.

    The loss of a row with the outputs z, the target y and the old network's logits t is

        labelled loss(z, y) + offset T^2 KL(softmax(t / T) || softmax(z / T)),

    or with |z - t|^2 / 2 in place of the KL for a regression. The prior is added where rows are
    labelled. Each variable's rate is in proportion to its size, so no scale has to be tuned.

    Args:
        state: Gives the first weights.
        lessons: Rows whose `known` is t.
        schedule: The shrinking, the rate and T.
        labelled: 1 if the rows' targets are to be learnt, and otherwise 0.
        order: The rows' positions, as they are to be read. By default each is read once.
    """
    model, order = state.network, np.arange(len(lessons.y)) if order is None else order
    calls = math.ceil(len(order) / (STEP * _STEPS))
    order, steps = np.resize(order, (calls, _STEPS, STEP)), np.arange(calls * _STEPS)
    pace = np.float32(schedule.rate * np.minimum((steps + 1) / 10, 1) * (1 - steps / len(steps)))
    lessons = lessons._replace(
        offset=lessons.offset.astype(np.float32),
        weight=(lessons.weight / lessons.weight.mean()).astype(np.float32),
    )
    decay = labelled * state.prior.precisions / state.n_rows
    settings = np.array([schedule.temperature, labelled, decay], np.float32)
    carry, sizes = _restarted(model, state.mean, np.float32(schedule.keep))
    for at, rates in zip(order, pace.reshape(calls, -1), strict=True):
        carry = _steps(model, state.inputs.targets, carry, sizes, lessons.take(at), rates, settings)
    return _flat(carry[0])


_flat = jax.jit(flat)


def _adam() -> Any:
    import optax  # slow to import

    return optax.scale_by_adam(0.9, 0.99)


@jax.jit
def _restarted(model: BoundNetwork, weights: Vector, keep: Scalar) -> tuple[Any, Any]:
    """The shrunk variables with Adam's empty moments, and the size that sets each one's rate."""
    parts: list[Any] = model.parts(weights)
    sizes = [jnp.sqrt(jnp.mean(part**2)) for part in parts]
    of_matrices = [size for size, part in zip(sizes, parts, strict=True) if part.ndim > 1]
    usual = jnp.stack(of_matrices or sizes).mean()
    # A bias or an adapter may be near zero, and must still be able to move.
    sizes = [
        jnp.maximum(size, usual / 10) if part.ndim > 1 else usual
        for size, part in zip(sizes, parts, strict=True)
    ]
    parts = [keep * part if part.ndim > 1 else part for part in parts]
    return (parts, _adam().init(parts)), sizes


@partial(jax.jit, static_argnums=1)
def _steps(
    model: BoundNetwork,
    targets: Targets,
    carry: Any,
    sizes: list[Scalar],
    batches: Rows,
    rates: Array,
    settings: Array,
) -> Any:
    temperature, labelled, decay = settings

    def objective(parts: list[Array], batch: Any) -> Scalar:
        outputs = model.outputs(parts, batch.x)
        logits = targets.logits(outputs)
        if targets.are_classes:
            wanted = jax.nn.softmax(batch.known / temperature)
            gaps = -(temperature**2) * (wanted * jax.nn.log_softmax(logits / temperature)).sum(1)
        else:
            gaps = jnp.square(logits - batch.known).sum(1) / 2
        losses = batch.offset * gaps + labelled * model.row_losses(outputs, batch.y)
        return (batch.weight * losses).mean() + decay * jnp.square(flat(parts)).sum() / 2

    def step(carry: Any, now: tuple[Rows, Scalar]) -> tuple[Any, None]:
        moves, moments = _adam().update(jax.grad(objective)(carry[0], now[0]), carry[1])
        parts = jax.tree.map(lambda w, size, move: w - now[1] * size * move, carry[0], sizes, moves)
        return (parts, moments), None

    return jax.lax.scan(step, carry, (batches, rates))[0]

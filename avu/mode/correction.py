"""What a Newton step misses, as a few directions for each pair of classes, weighed by a network.

The step v leaves the retained rows a gradient of about T[v, v] / 2, with T their third derivative.
T is too large to store. But a row's (D_j.v x_i)^2 is on average in proportion to its variance under
S, so sums of O(d) numbers, the `Skew`, give T[v, v] on average. The erased rows add what is near.
"""

import functools
from pathlib import Path
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float

from avu.archive import SHIPPED, read_archive, write_archive
from avu.core.arrays import Array, Scalar
from avu.core.rows import Rows
from avu.errors import InputError
from avu.mode.heads import Coefficients, Head, PerPair, Predictors
from avu.runtime.compilation import compiled
from avu.unlearners.invariants import (
    Parameters,
    as_arrays,
    as_function,
    from_arrays,
    initial_parameters,
)

# The file's version fixes the lists of directions and features in `terms`.
_KIND, _VERSION = "correction", 1
_TINY = 1e-100
# Added to the sizes, so that a pair of classes that no row confuses has harmless ratios.
_FLOORS = np.array([1e-3, 1e-3, 1e-3, 1e-6])
# The range of a feature, and the weights of the directions in the closed form.
_RANGE, CLOSED_FORM = 3.0, (1.0, 1.0, 0.0, 0.0, 0.0, 0.0, 0.0)
N_FEATURES = 27


class Skew(NamedTuple):
    """Sums over the rows, for each pair j. v_ij is the variance of D_j.t_i under S.

    Attributes:
        trace: Of h v q (x) x, which is T[S].
        stretch: Of h (D_j.t) x, which is P W.
        sizes: Of h, h v, h v^2 and (h v)^2.
    """

    trace: Float[np.ndarray, "j r c"]
    stretch: Float[np.ndarray, "j c"]
    sizes: Float[np.ndarray, "4 j"]

    @classmethod
    def of(cls, head: Head, t: Predictors, variances: PerPair, rows: Rows) -> Self:
        h, weight = head.curvatures(t), np.asarray(rows.weight)[:, None]
        mass, leverages = weight * h, weight * h * variances
        sizes = [mass, leverages, leverages * variances, leverages * h * variances]
        stretch = (mass * (t @ head.pairs.T)).T @ rows.x
        return cls(_summed(leverages, head.tilts(t), rows), stretch, np.sum(sizes, 1))

    def plus(self, other: Self, sign: int = 1) -> Self:
        return type(self)(*(own + sign * part for own, part in zip(self, other, strict=True)))


class Erased(NamedTuple):
    """The rows of a request at the point w, with the covariance of each one's predictors."""

    head: Head
    w: Coefficients
    rows: Rows
    t: Predictors
    slopes: Predictors
    covariances: Float[np.ndarray, "n r r"]

    @property
    def variances(self) -> PerPair:
        pairs = self.head.pairs
        return np.vecdot(pairs @ self.covariances, pairs).clip(0)


class Terms(NamedTuple):
    """Gradients that the step may have left, what is known of each pair, and its error's scale."""

    directions: Float[np.ndarray, "j term r c"]
    features: Float[Array, "j feature"]
    scales: Float[Array, " j"]


def terms(
    skew: Skew, erased: Erased, pull: Coefficients, step: Coefficients, ridge: float, n_rows: float
) -> Terms:
    """`skew` is that of the rows that stay, `pull` the erased rows' gradient, and `step` Newton's.

    Every direction is of second order in the request, and no feature depends on the columns' basis.
    """
    head, w, rows, t, slopes, covariances = erased
    pairs, weight, variances = head.pairs, np.asarray(rows.weight)[:, None], erased.variances
    mass, dof, tails, peaks = skew.sizes.clip(0) + _FLOORS[:, None]
    whole, moves = (pull * step).sum() + _TINY, pairs @ step
    # If all pairs' Hessians had one shape, the step's energy v' H_j v would follow from P v.
    shaped = mass[:, None] * pairs @ np.linalg.solve((pairs.T * mass) @ pairs, pull - ridge * step)
    energy = np.abs(np.vecdot(moves, shaped)) + 1e-9 * whole
    typical, mean_trace = (energy / mass) ** 0.5, (skew.trace.T / dof).T
    along = mean_trace.reshape(len(pairs), -1) @ step.ravel()

    # For each erased row and pair: the whole change in its logit, and the part that is its own.
    changes = rows.x @ moves.T
    own = np.vecdot(covariances, slopes[:, None]) @ pairs.T
    parts, h, tilts = (
        weight * head.pair_slopes(t, rows.y),
        weight * head.curvatures(t),
        head.tilts(t),
    )
    held = np.abs(np.vecdot(skew.stretch, pairs @ w))
    # About the length in S of what the average misses. Some directions are scaled to it.
    size = _softened(typical) * (energy * peaks / dof) ** 0.5

    def sized(weights: PerPair) -> PerPair:
        return weights * size / ((weights**2 * variances).sum(0) + _TINY) ** 0.5

    lines = [
        -along[:, None] * shaped,
        skew.stretch * (size / (held + mass) ** 0.5)[:, None],
        sized(parts * _softened(np.abs(own))).T @ rows.x,
        sized(parts).T @ rows.x,
    ]
    directions = [
        -energy[:, None, None] / 2 * mean_trace,
        *(pairs[:, :, None] * line[:, None] for line in lines),
        _summed(sized(h * _softened(own) ** 2), tilts, rows),
        _summed(-h * _softened(changes - own) ** 2 / 2, tilts, rows),
    ]

    selfish = np.abs(parts * own).sum(0) + 1e-9 * whole
    positive = [
        energy / whole,
        np.abs(np.vecdot(moves, pairs @ pull)) * dof / dof.sum() / whole,
        np.abs((parts * changes).sum(0)) / energy,
        selfish / energy,
        np.abs(parts * own * variances).sum(0) / selfish * mass / dof,
        np.abs(h * own * parts).sum(0) / selfish,
        (parts**2 * own**2).sum(0) / selfish**2,
        np.abs(h).sum(0) / mass,
        ridge * np.vecdot(moves, moves) / energy,
        typical,
        dof / dof.sum(),
        dof / w.shape[1],
        dof / mass,
        tails * mass / dof**2,
        peaks / dof,
        mass / n_rows,
        held / mass,
        *(np.full(len(pairs), value) for value in (*w.shape, len(t), dof.sum() / w.size)),
        np.full(len(pairs), ridge * (w**2).sum() / dof.sum()),
    ]
    signed = [
        along / typical,
        np.vecdot(skew.stretch, moves) / (mass * typical),
        ridge * np.vecdot(pairs @ w, moves) / (mass * typical),
        np.vecdot(mean_trace, pairs[:, :, None] * (pairs @ w)[:, None]).sum(1),
        np.full(len(pairs), weight.sum() / np.abs(weight).sum()),
    ]
    features = np.vstack([np.log(np.add(positive, 1e-7)) / 4, np.arcsinh(signed)]).T
    return Terms(np.stack(directions, 1), features.clip(-_RANGE, _RANGE), size**2)


def _summed(weights: PerPair, tilts: Float[np.ndarray, "n j r"], rows: Rows) -> np.ndarray:
    return np.tensordot(weights[:, :, None] * tilts, rows.x, (0, 0))


def _softened(change: np.ndarray) -> np.ndarray:
    """The loss turns linear a few units from its bend, where a series in the change would grow."""
    return change / np.hypot(1, change / 2)


def weigh(
    parameters: Parameters, features: Array, scales: Array
) -> tuple[Float[Array, "j term"], Scalar]:
    """The directions' weights, and the log of an upper estimate of the error that is left.

    One network reads each pair beside the average pair. Untrained, it gives the closed form.
    """
    context = jnp.broadcast_to(scales @ features / scales.sum(), features.shape)
    outputs = as_function(parameters)(jnp.hstack([features, context]))
    guess = jax.nn.logsumexp(3 * outputs[:, -1] + jnp.log(scales))
    return jnp.array(CLOSED_FORM) + 2 * jnp.tanh(outputs[:, :-1] / 4), guess


weighed = compiled()(weigh)


def untrained(width: int, depth: int, seed: int) -> Parameters:
    return initial_parameters(2 * N_FEATURES, len(CLOSED_FORM) + 1, width, depth, seed)


def save_network(path: Path, parameters: Parameters) -> None:
    write_archive(path, _KIND, _VERSION, {}, as_arrays(parameters))


def load_network(path: Path) -> Parameters:
    parameters = from_arrays(read_archive(path, _KIND, _VERSION)[1])
    try:
        jax.eval_shape(weigh, parameters, jnp.ones((1, N_FEATURES)), jnp.ones(1))
    except (KeyError, TypeError, ValueError) as error:
        raise InputError(f"the weights file {path} is corrupt; train it again") from error
    return jax.device_put(parameters)


@functools.cache
def shipped_network() -> Parameters:
    return load_network(SHIPPED / "mode.npz")

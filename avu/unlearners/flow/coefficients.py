"""The flow's coefficients: a closed form, and the network's correction to it.

In whitened coordinates the exact posterior is close to exp(-|u|^2 / 2 - T[He_3(u)] / 6), where T is
the third derivative and He_3 the third Hermite polynomial. To first order in T, the triangular map
that gives normal noise this skew has

    shift_k = -sum_{i,j<k} T_kij (u_i u_j - delta_ij) / 2,
    log_scale_k = -sum_{i<k} T_kki u_i / 2,    skew_k = -T_kkk / 6.

That is the closed form, once it is damped where T is large. What it leaves out is of second order:
products of T with itself, and the fourth derivative, of which only the trace F is stored. For each
axis the network reads invariants, and returns weights for a fixed list of such terms. A term that
changes sign with an axis is used only where the map does too, so the axes' signs do not matter.
Every term vanishes with T and F, so a Gaussian posterior is left as it is.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from avu.core.arrays import Array, Matrix, Scalar, Vector, norm
from avu.unlearners.flow.autoregression import Conditioner, Flow, Marginal
from avu.unlearners.flow.axes import Whitened
from avu.unlearners.invariants import Network

N_INPUTS, N_OUTPUTS = 112, 50
# Below this squared size, an axis's skew counts as none.
_LEAST_SKEW = 1e-12


class Damping(NamedTuple):
    """The closed form's constants. `benchmarks/flow_damping.py` tuned them on simulated tasks.

    Attributes:
        terms: An axis's terms are divided by sqrt(1 + terms |T_k|^2), with T_k its slice of T.
        values, shift, log_scale: The `damping` of a `Conditioner`. The first is times |T_k|^2.
    """

    terms: float = 1.0
    values: float = 0.05
    shift: float = 0.1
    log_scale: float = 0.3


class _Sums(NamedTuple):
    """Sums of T that the invariants and the terms share. Row k of a matrix belongs to axis k."""

    earlier: Matrix  # 1 where the column's axis comes before the row's
    twice: Matrix  # T_kkl
    trace: Vector  # t = T[I]
    along_trace: Matrix  # T[t]
    pairs: Matrix  # sum_i T_kli^2
    earlier_pairs: Matrix  # the same over i < k
    size: Vector  # |T_k|^2
    masked: Vector  # the share of that which is masking noise
    dimension: Scalar  # the trace of S, to which padding adds nothing

    @classmethod
    def of(cls, at: Whitened) -> "_Sums":
        earlier = jnp.tri(len(at.third), k=-1, dtype=at.third.dtype)
        twice, squares = jnp.einsum("kkl->kl", at.third), at.third**2
        trace, pairs = twice.sum(0), squares.sum(2)
        size = pairs.sum(1) + _LEAST_SKEW
        # The noise is in every distinct entry of the parameters that some row reads.
        count = (size > 1e-5 * size.max()).sum().astype(size.dtype)
        masked = jnp.minimum(at.noise**2 * (count + 1) * (count + 2) / 6 / size, 1.0)
        sums = pairs, (squares * earlier[:, None]).sum(2), size, masked
        return cls(earlier, twice, trace, at.third @ trace, *sums, abs(jnp.trace(at.share)) + 1e-3)


def invariants(at: Whitened, sums: _Sums) -> Array:
    """Describes each axis by numbers that depend on no axis's sign, and not on padding.

    Returns:
        A row of `N_INPUTS` for each axis. It has the axis's own invariants, their mean over the
        axes that T joins it to, two means over all the axes, and invariants of the whole state.
    """
    earlier, twice, trace, along_trace, pairs, earlier_pairs, size, masked, dimension = sums
    fourth, signal, total = at.fourth_trace, at.signal, size.sum()
    own, rows, curved = (jnp.diagonal(part) for part in (twice, at.share, fourth))
    along_signal = twice @ signal

    def logarithm(value: Array) -> Array:
        return jnp.log(jnp.clip(value, 1e-6, 1e6)) / 3

    # Where the axis's slice of T lies: on its own axis, and on the earlier and the later ones.
    shares = [
        own**2,
        jnp.diagonal(pairs),
        (pairs**2).sum(1) / size,
        (earlier_pairs * earlier).sum(1),
        2 * (earlier_pairs * earlier.T).sum(1),
        2 * (twice**2 * earlier).sum(1),
        2 * (twice**2 * earlier.T).sum(1),
    ]
    second_order = [
        trace**2,
        trace * own,
        curved,
        jnp.sqrt((fourth**2).sum(1) + _LEAST_SKEW**1.5),
        jnp.diagonal(along_trace),
        along_signal * jnp.sqrt(size),
        (fourth * earlier * along_trace).sum(1) / size,
    ]
    each = jnp.stack(
        [
            *(2 * share / size for share in shares),
            *(jnp.arcsinh(term / size) for term in second_order),
            *map(jnp.arcsinh, [along_signal, signal * trace, signal * own]),
            *map(logarithm, [size, signal**2 + 0.1, 1.0001 - rows, size * at.n_rows / dimension]),
            jnp.sqrt(size / total),
            earlier @ size / total,
            earlier @ rows / dimension,
            rows,
            masked,
        ],
        axis=1,
    )
    scales = [total, dimension / 10, at.n_rows / 500, size @ size / total**2]
    ratios = [trace @ trace / total, curved.sum() / total, norm(fourth) / total]
    whole = [
        size / total @ each,
        rows / dimension @ each,
        logarithm(jnp.stack(scales)),
        jnp.arcsinh(jnp.stack([*ratios, signal @ trace / dimension])),
    ]
    shared = jnp.tile(jnp.concatenate(whole), (len(each), 1))
    return jnp.concatenate([each, pairs / size[:, None] @ each, shared], axis=1)


def flow_from(at: Whitened, network: Network | None, damping: Damping) -> Flow:
    """Builds the flow of a state.

    Args:
        at: The state, with its axes in the order in which the flow takes them.
        network: Maps `invariants` to `N_OUTPUTS` weights for each axis. None is the closed form,
            which is also what weights of zero give.
        damping: The closed form's constants.

    Returns:
        The flow. Its coefficients have the type of `at.third`.
    """
    sums, third, fourth, share = _Sums.of(at), at.third, at.fourth_trace, at.share
    earlier, twice, trace, along_trace, _, earlier_pairs, size, masked, dimension = sums
    d, later, identity = len(third), earlier.T, jnp.eye(len(third), dtype=third.dtype)
    blank = jnp.zeros((d, N_OUTPUTS), third.dtype)
    outputs = iter((network(invariants(at, sums)) if network else blank).T)
    # The closed form is exact for a small T, so it may be rescaled only as T grows.
    strength = jnp.tanh(jnp.sqrt(size))
    first = (1 - 0.9 * masked) * jax.lax.rsqrt(1 + damping.terms * size)
    second = 0.3 / (1 + size / 2)

    def factor(reach: Vector | float = 1.0) -> Vector:
        return jnp.exp(reach * next(outputs))

    def closed(term: Array) -> Array:
        return (first * factor(strength + masked) * term.T).T

    def mix(*terms: Array | float) -> Array:
        weighted = [(second * next(outputs) * jnp.transpose(term)).T for term in terms]
        return sum(weighted[1:], weighted[0])

    # The fourth derivative is guessed as (u'Fu)(u'Su), which is a difference of two squares.
    unit, curved, rows = norm(fourth) / jnp.sqrt(dimension), jnp.diag(fourth), jnp.diag(share)
    further = jnp.stack([share + fourth / unit, share - fourth / unit, share], axis=1)
    per_axis = 1 / (dimension + 4)
    mean_fourth = curved.sum() * per_axis
    cross = mix(unit * per_axis / 2)
    products = jnp.stack([cross, -cross, mix(mean_fourth * per_axis)], axis=1)
    of_fourth = mix(rows * per_axis) * unit / 2
    of_share = mix(curved * per_axis, mean_fourth * rows * per_axis)
    widening = jnp.stack([of_fourth, -of_fourth, of_share], axis=1)
    own, flat = jnp.diagonal(twice), third.reshape(d, -1)
    sides, own_slice = (earlier, later), own[:, None] * twice
    # The linear parts of the cubic terms, which their weights would otherwise have to cancel.
    contracted = [(third * s[..., None] * earlier[:, None]).reshape(d, -1) @ flat.T for s in sides]
    through = [jnp.einsum("kl,kli->ki", twice * side, third) for side in sides]
    traces = trace[:, None] * trace * per_axis
    linear = [
        mix(fourth, along_trace, *contracted, mean_fourth * share, own_slice, traces),
        closed(-twice / 2) + 0.3 * mix(twice @ fourth, curved[:, None] * twice),
        mix(along_trace * per_axis, fourth * per_axis, *through, own_slice) / 3,
    ]
    quadratic = [
        jnp.pad(closed(-identity / 2) + 0.3 * mix(along_trace, fourth), [(0, 0), (0, 3)]),
        jnp.concatenate([mix(twice * earlier, twice * later, twice * identity), widening], axis=1),
        jnp.zeros((d, d + 3), third.dtype),
    ]
    # An axis and a slice of T both have a say in the weight of their cubic term.
    before, after = (next(outputs)[:, None] + next(outputs) for _ in sides)
    by_slice = second[:, None] * (earlier * before + later * after + identity * next(outputs))
    constant = [
        strength * mix(own, trace),
        mix(size, curved, jnp.diagonal(along_trace), (earlier_pairs * later).sum(1)),
        closed(-own / 6) + strength * mix(trace * per_axis),
    ]
    onto_later = (twice**2 * later).sum(1)
    kurtosis = mix(size * per_axis, own**2, curved * per_axis, mean_fourth * rows * per_axis)
    scale = 0.04 * factor(0.5)
    tails = jnp.exp(2 * jnp.tanh((kurtosis + mix(onto_later)) / (2 * scale)))
    limits = damping.values * size + 1e-4, damping.shift, damping.log_scale
    conditioner = Conditioner(
        forms=jnp.concatenate([third, further], axis=1),
        gain=factor(strength + masked),
        constant=jnp.stack(constant, axis=1),
        linear=jnp.stack(linear, axis=1),
        quadratic=jnp.stack(quadratic, axis=1),
        cubic=jnp.concatenate([by_slice, products], axis=1),
        damping=jnp.stack([limit * factor() for limit in limits], axis=1),
        marginal=Marginal(scale * tails, scale / tails, 0.9 * jax.nn.sigmoid(1.5 + next(outputs))),
    )
    assert next(outputs, None) is None, "the outputs do not match the terms"
    return Flow(at.mean, at.root, at.whitener, at.log_determinant, conditioner)

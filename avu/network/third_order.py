"""The correction to the cubic step.

What the cubic step leaves out is mostly the fourth derivative Q, of which T(D) stores only a trace.
With D the change of covariance, Q adds Q[u u' + D] / 2 to the precision, Q[u, u u' / 3 + D] / 2
to the gradient, and Q[u] to the third derivative. The network writes Q as a weighted sum of
products of tensors that it does have, and weights some further terms for what Q cannot express.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp

from avu.network.invariants import (
    TINY,
    Coefficients,
    Correction,
    Landmarks,
    capped,
    each_capped,
    geometry,
    landmarks,
    log_size,
    norm,
    norms,
    symmetric,
    unit,
)
from avu.statistics.cubic_step import cubic_step
from avu.statistics.expansion import Expansion, matrix_exponential
from avu.values.precision import Array

_FACTORS, _PARTNERS, _MATRICES, _VECTORS = 12, 3, 18, 11
# Three uses of Q; the further terms; three couplings; and the estimate of the error.
N_OUTPUTS = 3 * (_FACTORS**2 + _PARTNERS + 1) + 2 * _MATRICES + _VECTORS + 3 + 1


class _Terms(NamedTuple):
    """Everything that the coefficients multiply. Each vanishes if the loss is quadratic."""

    factors: Array  # matrices F_i, for the products F_i (x) F_j in Q
    partners: Array  # vectors z_k, for the products z_k (x) T in Q
    matrices: Array  # added to the log precision
    vectors: Array  # added to the mean
    scale: Array  # the expected size of the correction
    invariants: Array


def correct(expansion: Expansion, network: Callable[[Array], Array]) -> Correction:
    u, log_precision = cubic_step(expansion)
    smoothing = expansion.statistic.smoothing
    widening = expansion.widening + matrix_exponential(-log_precision) - expansion.identity
    spread = smoothing * widening
    bend = expansion.third_against(jnp.stack([jnp.outer(u, u), spread]))
    terms = jax.lax.stop_gradient(_terms(expansion, u, log_precision, spread, bend))
    outputs = Coefficients(network(terms.invariants))

    # One guess at Q, with an adjustment for each of its three uses.
    def guess(*shape: int) -> Array:
        raw = outputs.take(3, *shape)
        return 0.1 * (raw[0] + 0.5 * raw.at[0].set(0.0))

    k = len(terms.factors)
    paired = jnp.tensordot(symmetric(guess(k, k)), terms.factors, 1)
    partner = guess(len(terms.partners)) @ terms.partners
    chained = guess()
    along_step = terms.factors @ u
    crossed = expansion.third_along(
        jnp.stack(
            [
                u * (partner[0] @ u) + chained[0] * bend[0],
                spread @ partner[1] + chained[1] * bend[1],
            ]
        )
    ) + symmetric(partner[:2, :, None] * bend[:, None, :])
    from_step = jnp.tensordot(along_step @ u, paired[0], 1) + 2 * symmetric(
        along_step.T @ (paired[0] @ u)
    )
    from_step += crossed[0] + 2 * chained[0] * log_precision @ log_precision
    from_spread = jnp.tensordot(jnp.tensordot(terms.factors, spread, 2), paired[1], 1) + crossed[1]
    from_spread += 2 * symmetric(jnp.einsum("kab,kbc->ac", terms.factors @ spread, paired[1]))

    change = capped((from_step + from_spread) / 2 + 0.5 * outputs.mix(terms.matrices), 2.0)
    coupling = 1 + outputs.take(3)
    move = (
        0.5 * outputs.mix(terms.vectors)
        - coupling[0] * capped(from_step / 6 + from_spread / 2, 1.0) @ u
    )
    move += 0.3 * outputs.mix(terms.matrices @ u)
    move += coupling[1] * smoothing / 2 * expansion.third_against(change)
    move = capped(move, 2 * (norm(u) + norm(spread)))
    change += coupling[2] * capped(expansion.third_along(move), 1.0)

    drift = _third_drift(expansion, u, log_precision, along_step, paired[2], partner[2], chained[2])
    higher = expansion.retained._replace(third=expansion.third + drift)
    log_kl = 2 * jnp.log(0.1 * terms.scale) + 4 * outputs.last()
    return Correction(u + move, log_precision + change, higher, log_kl)


def _third_drift(
    expansion: Expansion,
    u: Array,
    log_precision: Array,
    along_step: Array,
    paired: Array,
    partner: Array,
    chained: Array,
) -> Array:
    """Q[u] in the model's coordinates. Without it, T goes stale over a chain of requests."""
    factor = expansion.factor
    vectors = jnp.concatenate([along_step, 0.5 * partner[None]]) @ factor.T
    matrices = factor @ jnp.concatenate([paired, log_precision[None]]) @ factor.T
    mixing = (
        factor
        @ (chained * log_precision + (partner @ u) / 6 * expansion.identity)
        @ expansion.whitener
    )
    half = jnp.tensordot(vectors, matrices, (0, 0)) + jnp.tensordot(mixing, expansion.third, 1)
    return half + half.transpose(1, 0, 2) + half.transpose(2, 1, 0)


def _terms(
    expansion: Expansion, u: Array, log_precision: Array, spread: Array, bend: Array
) -> _Terms:
    marks = landmarks(expansion)
    prior_share = expansion.identity - marks.share
    size = u @ u + norm(spread) + TINY
    trace = expansion.third_against(marks.share)
    residual = expansion.newton_step - u - bend.sum(0) / 2
    probes = [
        u,
        marks.anchor,
        marks.signal,
        unit(trace),
        residual,
        *bend,
        prior_share @ bend.sum(0),
    ]
    slices = expansion.third_along(jnp.stack(probes))
    # The terms that are not built from T must vanish with it too.
    curved = jnp.tanh(1e8 * norms(slices[:4]).sum()) ** 2
    root = curved * jnp.sqrt(marks.softness / (1 + marks.softness * size))
    fourth = expansion.whiten(expansion.retained.fourth_trace)
    factors = _factors(marks, slices, fourth, u, log_precision, spread, root, size)
    trace_partner = capped(trace / marks.dimension, jax.lax.rsqrt(size))
    partners = jnp.stack(
        [
            root**2 * capped(slices[1] @ marks.anchor, 3 * norm(marks.anchor)),
            root * capped(root * marks.share @ marks.signal, 2.0),
            trace_partner,
        ]
    )
    scale = (
        root**2 * size * jnp.sqrt(marks.dimension)
        + norm(log_precision) ** 2
        + norm(slices[6])
        + TINY
    )
    scale = scale / jnp.hypot(1.0, scale)

    sample_gradient, sample_hessian, mismatch = _erased_remainder(
        expansion, marks, u, spread, slices[0]
    )
    squared = log_precision @ log_precision
    matrices = [
        slices[0] - log_precision,
        squared,
        squared @ log_precision,
        log_precision @ prior_share @ log_precision,
        *slices[4:],
        symmetric(squared @ unit(spread)),
        sample_hessian,
        fourth * (u @ u + jnp.trace(spread)) / marks.dimension,
        symmetric(fourth @ spread),
        symmetric(jnp.outer(fourth @ u, u)) / jnp.sqrt(marks.dimension),
        symmetric(fourth @ unit(squared)) * size / jnp.sqrt(marks.dimension),
        symmetric(fourth @ expansion.widening),
        symmetric(unit(fourth) @ sample_hessian),
        curved * scale * unit(sample_hessian),
        curved * scale * unit(spread),
    ]
    turned = log_precision @ u
    vectors = [
        residual,
        log_precision @ residual,
        log_precision @ turned,
        log_precision @ bend[1],
        expansion.third_against(squared),
        expansion.third_against(symmetric(log_precision @ spread)) * norm(log_precision),
        prior_share @ residual,
        scale * bend[0],
        scale * bend[1],
        curved * scale * u / jnp.sqrt(marks.dimension),
        sample_gradient,
    ]
    matrix_stack = curved * each_capped(jnp.stack(matrices), jnp.minimum(1.0, 4 * scale))
    vector_stack = curved * each_capped(jnp.stack(vectors), 4 * scale * jnp.sqrt(size))
    sizes = [
        scale * 30,
        size,
        u @ u / size,
        norm(log_precision) * 5,
        norm(spread) * 3,
        norm(slices[0]),
    ]
    invariants = [
        marks.summary,
        mismatch,
        log_size(jnp.stack(sizes), 1e-4),
        geometry(factors, root + TINY),
        jnp.arcsinh(factors @ unit(u) @ unit(u) / (root + TINY)),
        geometry(jnp.stack(matrices), scale),
        geometry(jnp.stack(vectors), scale * jnp.sqrt(size)),
        geometry(jnp.concatenate([partners, root * unit(jnp.stack([u, *bend]))]), root + TINY),
    ]
    return _Terms(factors, partners, matrix_stack, vector_stack, scale, jnp.concatenate(invariants))


def _factors(
    marks: Landmarks,
    slices: Array,
    fourth: Array,
    u: Array,
    log_precision: Array,
    spread: Array,
    root: Array,
    size: Array,
) -> Array:
    """Matrices whose products have the size of Q: moments of the rows, and slices of T."""
    centre = marks.share @ unit(marks.anchor)
    direction = unit(marks.share @ marks.signal)
    by_anchor, by_signal = each_capped(slices[1:3], 4 * jnp.sqrt(marks.dimension))
    along = log_precision / norm(u)
    return jnp.stack(
        [
            root * marks.share,
            root * by_signal,
            root * by_anchor,
            root * jnp.outer(centre, centre),
            root * jnp.outer(direction, direction),
            root * symmetric(jnp.outer(centre, by_anchor @ centre)),
            root * jnp.outer(unit(u), unit(u)),
            root * unit(spread),
            capped(along, jax.lax.rsqrt(size)),
            capped(along @ unit(along), jax.lax.rsqrt(size)),
            capped(slices[3], jax.lax.rsqrt(size)),
            root
            * capped(
                3 * fourth / (marks.softness * (marks.dimension + 4)), 6 * jnp.sqrt(marks.dimension)
            ),
        ]
    )


def _erased_remainder(
    expansion: Expansion, marks: Landmarks, u: Array, spread: Array, retained_slope: Array
) -> tuple[Array, Array, Array]:
    """What the series leaves out for the erased rows, scaled up as a sample of the retained ones.

    Also returns invariants that show how typical a sample they are.
    """
    old = expansion.erased_moments_at
    zero, none = jnp.zeros_like(u), jnp.zeros_like(spread)
    (gradient, hessian), (_, slope) = jax.jvp(lambda step: old(step, none), (zero,), (u,))
    moved_gradient, moved_hessian = old(u, spread)
    plain = expansion.whitener.T @ (jnp.outer(u, u) + spread) @ expansion.whitener
    bend = expansion.whitener @ jnp.tensordot(plain, expansion.erased_third, 2)
    ratio = expansion.n_retained / (expansion.n_erased + TINY)
    trust = expansion.n_retained / (expansion.n_erased + 5 * marks.dimension)
    mismatch = [
        geometry(jnp.stack([ratio * hessian, marks.share]), norm(marks.share)),
        geometry(jnp.stack([ratio * slope, retained_slope]), norm(retained_slope)),
    ]
    return (
        trust * (moved_gradient - gradient - hessian @ u - bend / 2),
        trust * (moved_hessian - hessian - slope),
        jnp.concatenate(mismatch),
    )

"""The correction to the Newton step, for a T(D) with a mean but no third derivatives.

The retained rows' third derivative is then guessed in two ways: from the erased rows, as a
sample, and from the form that it takes when the features are Gaussian (Stein's identity).
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp

from avu.network.invariants import (
    TINY,
    Coefficients,
    Correction,
    capped,
    each_capped,
    geometry,
    landmarks,
    log_size,
    norm,
    symmetric,
    unit,
)
from avu.statistics.expansion import Expansion
from avu.values.precision import Array

# Matrices, vectors, rescalings of the step, and the estimate of the error.
N_OUTPUTS = 9 + 9 + 7 + 1


def correct(expansion: Expansion, network: Callable[[Array], Array]) -> Correction:
    marks, delta, widening = landmarks(expansion), expansion.newton_step, expansion.widening
    gradient = expansion.whitener @ expansion.erased.gradient
    hessian = expansion.whiten(expansion.erased.hessian)
    step = capped(delta, 2 / jnp.sqrt(marks.softness))
    moved_gradient, moved_hessian = expansion.erased_moments_at(step, widening)
    trust = expansion.n_retained / (expansion.n_erased + 2 * marks.dimension)
    sample_gradient = moved_gradient - gradient - hessian @ step
    sample_hessian = moved_hessian - hessian

    centre = marks.softness * marks.share @ marks.anchor
    signal = capped(marks.softness * marks.share @ marks.signal, jnp.sqrt(marks.softness))
    turned = marks.share @ step
    matrices = [
        trust * sample_hessian,
        unit(sample_hessian) * norm(step) * jnp.sqrt(marks.softness),
    ]
    for direction in (centre, signal):
        matrices += [
            (direction @ step) * marks.share,
            symmetric(jnp.outer(direction, turned)),
            (direction @ step) * jnp.outer(unit(direction), unit(direction)),
        ]
    spread = jnp.abs(jnp.trace(widening)) + step @ turned
    vectors = [matrix @ step for matrix in matrices[:3] + matrices[5:7]]
    vectors += [spread * centre, spread * signal, widening @ signal, trust * sample_gradient]
    matrices.append(marks.softness * spread * marks.share)

    # Newton is exact for a quadratic loss, so every term must vanish there.
    nonlinearity = norm(sample_hessian) / (norm(hessian) * (norm(step) + norm(widening)) + 1e-12)
    gate = jnp.tanh((1e5 * nonlinearity) ** 2)
    size = norm(delta) + norm(widening)
    prior = expansion.request.prior
    towards_prior = expansion.whitener @ prior.precision @ (prior.mean - expansion.origin)
    rescalings = [
        delta,
        widening @ delta,
        widening @ widening @ delta,
        delta - marks.share @ delta,
        widening @ towards_prior,
        hessian @ capped(marks.signal, jnp.sqrt(marks.dimension)),
        sample_gradient,
    ]
    matrix_stack = each_capped(jnp.stack(matrices), 2.0)
    vector_stack = each_capped(jnp.stack(vectors), size)
    rescaling_stack = jnp.stack(rescalings) * capped(nonlinearity * size, 1.0)
    invariants = [
        marks.summary,
        log_size(jnp.stack([norm(delta), 3 * norm(widening), 10 * norm(widening @ widening)])),
        geometry(jnp.stack([*matrices, widening]), size * jnp.sqrt(marks.softness)),
        geometry(jnp.stack([*vectors[-4:], *rescalings, size * unit(centre)]), size),
    ]
    outputs = Coefficients(network(jax.lax.stop_gradient(jnp.concatenate(invariants))))
    change = gate * capped(0.5 * outputs.mix(matrix_stack), 3.0)
    move = gate * (0.3 * outputs.mix(vector_stack) + 0.3 * outputs.mix(rescaling_stack))
    scale = gate * size * jnp.sqrt(marks.softness * marks.dimension) + TINY
    return Correction(delta + move, change, None, 2 * jnp.log(0.3 * scale) + 4 * outputs.last())

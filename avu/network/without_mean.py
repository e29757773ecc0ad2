"""The map of W_l, for a T(D) that holds no mean.

The posterior mean is then known only as W_l, give or take the posterior's own spread. So the
erased rows' derivatives are averaged over that spread, which also makes the map smooth. A step
that is right on average must widen the draws about twice as much as retraining does. The network
trades some bias against that, and guesses at the third derivative.

Equation (4) needs the map's Jacobian, so nothing here may stop a gradient.
"""

from collections.abc import Callable

import jax.numpy as jnp

from avu.network.invariants import TINY, Coefficients, Correction, capped, log_size, task_sizes
from avu.statistics.expansion import Expansion, capped_share
from avu.values.gaussian import inverse_factor
from avu.values.precision import Array

# Vectors, matrices, and the estimate of the error.
N_OUTPUTS = 14 + 4 + 1
# Removing more of the precision makes the step so sensitive to W_l that the map can fold over.
_LARGEST_SHARE = 0.55


def correct(expansion: Expansion, network: Callable[[Array], Array]) -> Correction:
    model, rows, prior = expansion.model, expansion.request.rows, expansion.request.prior
    draw, precision, at_draw = expansion.origin, expansion.old_precision, expansion.erased
    # Here the old precision is I. Unlike the downdated one, it does not vary with the draw.
    whitener = inverse_factor(precision)
    averaged = model.moments(draw, expansion.statistic.smoothing * expansion.old_covariance, rows)
    removed = whitener @ capped_share(precision, averaged.hessian, _LARGEST_SHARE) @ whitener.T
    prior_share = whitener @ prior.precision @ whitener.T
    swap = prior_share - whitener @ expansion.statistic.prior.precision @ whitener.T
    roughness = whitener @ (at_draw.gradient - averaged.gradient)
    pull = whitener @ expansion.pull - roughness
    downdated = expansion.identity - removed + swap
    delta, roughness = jnp.linalg.solve(downdated, jnp.stack([pull, roughness], axis=1)).T

    share, mask = expansion.identity - prior_share, model.anchors(rows.x.shape[1])
    softness = mask.sum() / (mask @ jnp.diagonal(precision))
    centre = softness * share @ whitener @ precision @ mask
    signal = capped(
        model.saturates * softness * share @ whitener @ precision @ draw, 3 * jnp.sqrt(softness)
    )
    square, amount = removed @ removed, jnp.abs(jnp.trace(removed)) + TINY
    size = amount + delta @ delta
    damped = 1 / jnp.sqrt(1 + softness * size)
    towards_prior = whitener @ prior.precision @ (prior.mean - draw)
    vectors = [
        delta,
        removed @ delta,
        square @ delta,
        prior_share @ delta,
        roughness,
        removed @ roughness,
        removed @ towards_prior,
    ]
    for direction in (damped * centre, damped * signal):
        vectors += [amount * direction, (delta @ delta) * direction, (direction @ delta) * delta]
    vectors.append(damped * (signal @ delta) ** 2 * signal / softness)

    dimension = jnp.abs(jnp.trace(share)) + 1e-3
    sizes = [
        *task_sizes(expansion, dimension, softness),
        10 * amount / dimension,
        10 * jnp.trace(square) / amount,
        10 * jnp.vdot(square, square) / (jnp.trace(square) + TINY),
        size / amount,
        0.1 + signal @ signal / softness,
    ]
    alignments = jnp.stack([centre @ delta, signal @ delta]) / jnp.sqrt(softness * size)
    spreads = jnp.stack(
        [
            delta @ removed @ delta / size,
            centre @ signal / softness,
            centre @ removed @ centre / softness,
        ]
    )
    outputs = Coefficients(
        network(jnp.concatenate([log_size(jnp.stack(sizes), 1e-3), alignments, spreads]))
    )

    step = (delta + 0.3 * outputs.mix(jnp.stack(vectors))) @ whitener @ expansion.factor
    matrices = [
        expansion.whiten(at_draw.hessian - averaged.hessian),
        expansion.whiten(averaged.hessian),
        damped * (centre @ delta) * expansion.data_share,
        damped * (signal @ delta) * expansion.data_share,
    ]
    change = capped(0.3 * outputs.mix(jnp.stack(matrices)), 3.0)
    return Correction(step, change, None, jnp.log(dimension) + outputs.last())

"""The bracket on the KL from moved draws to the exact retained posterior."""

import jax
import jax.numpy as jnp
import numpy as np

from avu.certificates.bracket import blank_ends, bracket_ends
from avu.certificates.certificate import Certificate, Retraining
from avu.learners.nuts import Chains
from avu.models.base import Model
from avu.models.densities import log_joint
from avu.statistics.expansion import Request
from avu.statistics.statistic import Statistic
from avu.unlearners.draw_map import DrawMap, with_log_determinant
from avu.values.compilation import compiled
from avu.values.gaussian import Gaussian, symmetric_stretch
from avu.values.precision import Array
from avu.values.rows import Rows

Update = tuple[Statistic, Statistic, Request]
_INVERSION_STEPS, _INVERSION_ERROR = 30, 1e-4


def moved_bracket(
    method: str,
    draw_map: DrawMap,
    update: Update,
    fits: tuple[Retraining, Retraining],
    chains: tuple[Chains, Chains],
) -> list[Certificate]:
    """The moved draws f(W) have the density p(W | D) / det f'(W).

    `fits` and `chains` are for all the rows and for the retained ones. A map that folds at any
    draw, or cannot be inverted there, counts as infinitely far.
    """
    if problem := chains[0].problem or chains[1].problem:
        return [end.withhold(problem) for end in blank_ends(method)]
    model, sides = fits[0].model, [(fit.prior, fit.rows) for fit in fits]
    before, after = (np.concatenate(part.draws) for part in chains)
    starts = before, _inverse(model, draw_map, update, after)
    under_q, under_p = (
        np.reshape(_log_weights(model, draw_map, update, sides, start), part.draws.shape[:2])
        for start, part in zip(starts, chains, strict=True)
    )
    return bracket_ends(method, under_q, under_p)


@compiled(0)
def _log_weights(
    model: Model,
    draw_map: DrawMap,
    update: Update,
    sides: list[tuple[Gaussian, Rows]],
    draws: Array,
) -> Array:
    move = draw_map.function(model, *update)

    def of(draw: Array) -> Array:
        moved, log_det = with_log_determinant(move, draw)
        return log_joint(model, *sides[1], moved) + log_det - log_joint(model, *sides[0], draw)

    return jax.lax.map(of, draws, batch_size=50)


@compiled(0)
def _inverse(model: Model, draw_map: DrawMap, update: Update, points: Array) -> Array:
    """By fixed-point iteration with the map's affine part."""
    old, new, _ = update
    move = draw_map.function(model, *update)
    factor, root, stretch = symmetric_stretch(old.posterior, new.posterior)
    back = root @ jnp.linalg.solve(stretch, factor.T)

    def of(point: Array) -> Array:
        def improve(_: int, guess: Array) -> Array:
            return guess + back @ (point - move(guess))

        guess = jax.lax.fori_loop(
            0, _INVERSION_STEPS, improve, old.mean + back @ (point - new.mean)
        )
        miss = jnp.linalg.norm((point - move(guess)) @ factor)
        return jnp.where(miss < _INVERSION_ERROR, guess, jnp.nan)

    return jax.lax.map(of, points, batch_size=200)

"""A state's posterior and its draws, in the raw columns' units."""

import numpy as np

from avu.learners.nuts import CHAINS
from avu.stored.draws import gaussian_like, moments_of
from avu.stored.results import Posterior
from avu.stored.state import State
from avu.values.gaussian import Gaussian
from avu.values.precision import Array


def raw_root(state: State) -> tuple[Array, Array]:
    """The Gaussian's mean, and a matrix R with R R' its covariance."""
    matrix, shift = state.frame.model.reparametrisation(state.frame.scaling.inverse())
    mean, precision = state.statistic.posterior
    return matrix @ mean + shift, matrix @ np.linalg.inv(np.linalg.cholesky(precision)).T


def raw_posterior(state: State) -> Posterior:
    if state.draws is not None:
        return Posterior(state.frame.names, *moments_of(state.frame.to_raw(state.draws)))
    mean, root = raw_root(state)
    return Posterior(state.frame.names, mean, root @ root.T)


def one_draw(state: State, rng: np.random.Generator) -> Array:
    if state.draws is not None:
        return state.frame.to_raw(rng.choice(rng.choice(state.draws)))
    mean, root = raw_root(state)
    return mean + root @ rng.standard_normal(len(mean))


def all_draws(state: State, seed: int | None) -> Array:
    """Shaped (chain, draw, parameter): the stored ones, or fresh ones from the Gaussian."""
    if state.draws is not None:
        return state.draws
    noise = np.random.default_rng(seed).standard_normal((CHAINS, 1000, state.statistic.mean.size))
    return np.asarray(state.statistic.posterior.draws(noise))


def summary(state: State) -> Gaussian:
    return state.statistic.posterior if state.draws is None else gaussian_like(state.draws)

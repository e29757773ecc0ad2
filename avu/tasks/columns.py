"""Simulated feature columns that look like the ones people bring."""

from collections.abc import Callable

import numpy as np

from avu.values.precision import Array

Transform = Callable[[np.random.Generator, Array], Array]


def _ordinal(rng: np.random.Generator, z: Array) -> Array:
    return np.digitize(z, np.sort(rng.normal(size=rng.integers(2, 7)))).astype(float)


def _sparse(rng: np.random.Generator, z: Array) -> Array:
    excess = np.maximum(z - rng.uniform(-0.3, 2.0), 0)
    return excess * np.exp(rng.uniform(0.3, 1.4) * rng.normal(size=len(z)))


_TRANSFORMS: tuple[Transform, ...] = (
    lambda rng, z: z,
    lambda rng, z: np.exp(rng.uniform(0.15, 0.7) * np.clip(z, -8, 8)),  # skewed
    lambda rng, z: np.exp(rng.uniform(0.7, 1.8) * np.clip(z, -5, 5)),  # heavy-tailed
    lambda rng, z: np.tanh(rng.uniform(0.4, 2.0) * z + 0.5 * rng.normal()),  # bounded
    lambda rng, z: (z > 0.9 * rng.normal()).astype(float),  # binary
    _ordinal,
    _sparse,
)
# How common each transform is and, last, a one-hot block.
_POPULARITY = np.array([0.6, 0.6, 0.2, 0.35, 0.35, 0.3, 0.3, 0.35])


def log_uniform(rng: np.random.Generator, low: float, high: float) -> float:
    return float(np.exp(rng.uniform(np.log(low), np.log(high))))


def standardised(values: Array) -> Array:
    scale = values.std(0)
    return (values - values.mean(0)) / np.where(scale > 1e-12, scale, 1.0)


def simulate_columns(
    rng: np.random.Generator, n: int, d: int, n_outputs: int
) -> tuple[Array, Array]:
    """An n by d table, and `n_outputs` standardised scores that drive its target."""
    latent, cluster = _latent(rng, n, d)
    mixture = rng.dirichlet(_POPULARITY)
    columns: list[Array] = []
    while len(columns) < d:
        z, kind = latent[:, len(columns)], rng.choice(len(mixture), p=mixture)
        if columns and rng.random() < 0.02:
            columns.append(columns[rng.integers(len(columns))])
        elif kind < len(_TRANSFORMS):
            columns.append(_TRANSFORMS[kind](rng, z))
        else:
            columns.extend(_one_hot(rng, z))
    x = np.column_stack(columns[:d])
    return x, _scores(rng, x, latent, cluster, n_outputs)


def _latent(rng: np.random.Generator, n: int, d: int) -> tuple[Array, Array]:
    """Correlated and clustered columns, sometimes with rows of uneven size."""
    rank = rng.integers(1, d + 1)
    loadings = rng.normal(size=(rank, d)) / np.arange(1, rank + 1)[:, None] ** rng.uniform(0, 1.2)
    shared = standardised(rng.normal(size=(n, rank)) @ loadings)
    latent = shared + log_uniform(rng, 0.1, 5) * rng.normal(size=(n, d))
    n_clusters = rng.integers(2, 7)
    cluster = rng.choice(n_clusters, n, p=rng.dirichlet(np.full(n_clusters, 3.0)))
    latent = standardised(latent)
    if rng.random() < 0.3:
        latent *= np.exp(0.5 * rng.normal(size=n_clusters))[cluster, None]
    if rng.random() < 0.5:
        latent += (rng.uniform(0, 1.5) * rng.normal(size=(n_clusters, d)))[cluster]
    if rng.random() < 0.25:
        latent *= np.exp(rng.uniform(0, 0.5) * rng.normal(size=(n, 1)))
    return standardised(latent), cluster


def _one_hot(rng: np.random.Generator, z: Array) -> list[Array]:
    levels = min(2 + int(rng.exponential(2.5)), 14)
    cuts = np.quantile(
        z, np.cumsum(rng.dirichlet(np.full(levels, rng.uniform(0.7, 3))))[:-1].clip(0, 1)
    )
    level = np.digitize(z, cuts)
    return [(level == value).astype(float) for value in range(levels)]


def _scores(rng: np.random.Generator, x: Array, latent: Array, cluster: Array, k: int) -> Array:
    """Linear in the columns or in what lies behind them, often with a part that is neither."""
    d = x.shape[1]
    source = standardised(x) if rng.random() < 0.6 else standardised(x) + 2 * latent
    weights = rng.normal(size=(d, k)) * np.exp(rng.uniform(0, 1.2) * rng.normal(size=(d, 1)))
    if rng.random() < 0.3:
        weights = source.T @ (source @ weights)  # along the leading components
    scores = standardised(source @ weights)
    if rng.random() < 0.35:
        scores += rng.uniform(0, 1.5) * rng.normal(size=(cluster.max() + 1, k))[cluster]
    if rng.random() < 0.35:
        left, right = rng.integers(d, size=(2, k))
        scores += rng.uniform(0, 0.7) * standardised(latent[:, left] * latent[:, right])
    return standardised(scores)

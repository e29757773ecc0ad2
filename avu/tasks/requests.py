"""Kinds of erasure request. Each puts the rows in order, and a request takes the first ones."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np

from avu.errors import InputError
from avu.models.base import Model
from avu.tasks.columns import standardised
from avu.values.compilation import compiled
from avu.values.gaussian import Gaussian, inverse_factor
from avu.values.precision import Array
from avu.values.rows import Rows


@dataclass(frozen=True)
class Candidates:
    """The rows that a request may name, with their influence on the fit."""

    model: Model
    rows: Rows
    influence: Array

    @functools.cached_property
    def features(self) -> Array:
        return standardised(self.rows.x)


def _uniform(rng: np.random.Generator, table: Candidates, size: int) -> Array:
    return rng.random(len(table.rows.y))


def _by_class(rng: np.random.Generator, table: Candidates, size: int) -> Array:
    """Random rows of one class that is large enough, or of one half of a numeric target."""
    y = table.rows.y
    labels = y if table.model.target in ("binary", "classes") else y > np.median(y)
    values, counts = np.unique(labels, return_counts=True)
    chosen = rng.choice(values[counts >= min(size + 1, counts.max())])
    return rng.random(len(y)) + (labels != chosen)


def _by_region(rng: np.random.Generator, table: Candidates, size: int) -> Array:
    """The rows furthest out in a random direction."""
    return table.features @ rng.normal(size=table.features.shape[1])


def _by_group(rng: np.random.Generator, table: Candidates, size: int) -> Array:
    """Rows that resemble one another: a random row and its nearest neighbours."""
    return ((table.features - table.features[rng.integers(len(table.features))]) ** 2).sum(1)


def _influential(rng: np.random.Generator, table: Candidates, size: int) -> Array:
    """The most influential rows of a random 80%, so that two requests differ."""
    return np.where(rng.random(len(table.influence)) < 0.8, -table.influence, 1.0)


_ORDERS: dict[str, Callable[[np.random.Generator, Candidates, int], Array]] = {
    "uniform": _uniform,
    "class": _by_class,
    "region": _by_region,
    "group": _by_group,
    "influential": _influential,
}
KINDS = tuple(_ORDERS)


def check_kinds(kinds: Sequence[str]) -> None:
    for kind in kinds or ["(none given)"]:
        if kind not in KINDS:
            raise InputError(f"unknown kind of request {kind!r}; choose from {', '.join(KINDS)}")


def draw_chain(
    rng: np.random.Generator, table: Candidates, kinds: Sequence[str], sizes: Sequence[int]
) -> list[Array]:
    """Row numbers for one request after another, without repeats. One request is a chain of one."""
    n = len(table.rows.y)
    if sum(sizes) >= n:
        raise InputError(f"a request for {sum(sizes)} of {n} rows leaves none to fit")
    taken, links = np.zeros(n, bool), []
    for kind, size in zip(kinds, sizes, strict=True):
        order = np.where(taken, np.inf, _ORDERS[kind](rng, table, size))
        links.append(np.sort(np.argpartition(order, size)[:size]))
        taken[links[-1]] = True
    return links


@compiled(0)
def influence(model: Model, posterior: Gaussian, rows: Rows) -> Array:
    """g_i' S g_i: the squared length of the step that erasing row i alone would cause."""
    whitener = inverse_factor(posterior.precision)
    gradients = jax.jacfwd(model.losses)(posterior.mean, rows)
    return jnp.sum((gradients @ whitener.T) ** 2, axis=1)

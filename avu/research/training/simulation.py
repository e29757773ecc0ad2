"""Where training tables come from: the simulator, a reference table, or a user's own class."""

import abc
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from avu.core.arrays import Design, PerRow, Positions
from avu.core.errors import InputError
from avu.core.gaussian import Gaussian
from avu.core.rows import Rows
from avu.models.coding import INTERCEPT_SCALE, scaling_of
from avu.models.family import Family, Simulates


@dataclass(frozen=True)
class Shape:
    """One compiled shape of task. Tables and requests are padded up to it."""

    parameters: int  # at most this many, and at least half as many
    rows: int  # distinct rows
    erased: int  # distinct rows in one request
    batch: int  # tasks of this shape in each step
    links: int = 1  # requests in a chain
    classes: int = 3  # for softmax and ordinal
    every: int = 1  # it takes part in one step of so many

    def n_columns(self, model: Family) -> int:
        """Returns the most columns for which this model has at most `parameters` parameters."""
        return max(
            d for d in range(1, self.parameters + 1) if model.n_parameters(d) <= self.parameters
        )


class Problem(NamedTuple):
    """A table D with its prior's scale. If `standardised`, a refit may standardise again."""

    rows: Rows
    prior_scale: float
    standardised: bool
    start: Gaussian | None = None
    intercept_scale: float | None = None
    scales_indicators: bool = True


def happens(rng: np.random.Generator, chance: float) -> bool:
    """Returns True with this chance. A chance of zero takes no number from the stream."""
    return chance > 0 and rng.random() < chance


class Source(abc.ABC):
    """Where training tables come from."""

    @abc.abstractmethod
    def draw(self, rng: np.random.Generator, model: Family, shape: Shape) -> Problem:
        """Draws a table that this model can fit, and that fits within the shape."""

    def n_columns(self, model: Family, shape: Shape) -> int:
        """Returns the width that its tables are padded to."""
        return shape.n_columns(model)

    def chain(self, rng: np.random.Generator, rows: Rows, size: int, links: int) -> list[Positions]:
        """Returns `size` rows for each of `links` requests, or none to let the sampler choose."""
        return []


@dataclass(frozen=True)
class Simulator(Source):
    """Simulated tables. A table with more rows than its shape holds repeats each of them.

    A `default_prior_share` of them get the prior of `avu.fit`, which leaves indicators unscaled and
    gives the intercept a wide prior of its own.
    """

    min_rows: int = 50
    max_rows: int = 100_000
    raw_share: float = 0.25
    default_prior_share: float = 0.0

    def draw(self, rng: np.random.Generator, model: Family, shape: Shape) -> Problem:
        """Simulates columns and targets, and chooses their scaling and their prior."""
        widest = shape.n_columns(model)
        d = int(rng.integers(max(2, widest // 2 if widest > 8 else 2), widest + 1))
        fewest = min(max(self.min_rows, shape.rows // 6), shape.rows)
        n = round(log_uniform(rng, fewest, shape.rows) if rng.random() < 0.7 else shape.rows)
        features, scores = simulate_columns(rng, n, d - 1, model.n_outputs)
        targets = simulate_targets(model, rng, scores)
        raw = rng.random() < self.raw_share
        if raw:
            scales = np.exp(rng.normal(rng.uniform(-1, 2), rng.uniform(0, 2), d - 1))
            shifted = (standardised(features) + rng.exponential(2, d - 1)) * scales
            features = np.where(np.isin(features, (0, 1)).all(0), features, shifted)
        rows = Rows.of(np.column_stack([np.ones(n), features]), *targets)
        if rng.random() < (0.4 if n > 1000 else 0.1):
            copies = int(log_uniform(rng, 1, max(1, self.max_rows / n)))
            rows = rows._replace(weight=rows.weight * copies)
        prior_scale = 1.0 if rng.random() < 0.65 else log_uniform(rng, 0.3, 10)
        as_fit = happens(rng, self.default_prior_share)
        rows = rows if raw else scaling_of(model, rows, not as_fit).apply(rows)
        intercept_scale = INTERCEPT_SCALE if as_fit else None
        return Problem(rows, prior_scale, not raw, None, intercept_scale, not as_fit)


@dataclass(frozen=True)
class Reference(Source):
    """Random subsets of the rows and columns of a table that the user names.

    The trained weights depend on these rows, so no request can later erase them.
    """

    rows: Rows
    prior_scale: float = 1.0

    def draw(self, rng: np.random.Generator, model: Family, shape: Shape) -> Problem:
        """Takes random rows and columns of the table, and standardises them."""
        n, d = self.rows.x.shape
        most = min(n, shape.rows)
        sample = self.rows.take(rng.choice(n, rng.integers(-(-most // 2), most + 1), replace=False))
        columns = 1 + np.sort(rng.permutation(d - 1)[: shape.n_columns(model) - 1])
        sample = sample._replace(x=sample.x[:, np.r_[0, columns]])
        return Problem(scaling_of(model, sample).apply(sample), self.prior_scale, True)


@dataclass(frozen=True)
class OwnTasks(Source):
    """A user's object, with a `table` method, a `request` method, or both."""

    tasks: Any
    otherwise: Source

    def __post_init__(self) -> None:
        if not (hasattr(self.tasks, "table") or hasattr(self.tasks, "request")):
            raise InputError(f"{type(self.tasks).__name__} needs a table or a request method")

    def draw(self, rng: np.random.Generator, model: Family, shape: Shape) -> Problem:
        """Checks and standardises the user's table, or draws one from the other source."""
        if not hasattr(self.tasks, "table"):
            return self.otherwise.draw(rng, model, shape)
        most = shape.rows, shape.n_columns(model) - 1
        x, y = (np.asarray(part, float) for part in self.tasks.table(rng, *most))
        if x.ndim != 2 or y.shape != x.shape[:1] or len(x) < 10 or (np.array(x.shape) > most).any():
            raise InputError(
                f"table must return features with 10 to {most[0]} rows and at most {most[1]} "
                f"columns, and one target for each row, but their shapes are {x.shape} and "
                f"{y.shape}"
            )
        if not (np.isfinite(x).all() and model.possible(y).all()):
            raise InputError(f"table returned values that the {model.name} model cannot fit")
        rows = Rows.of(np.column_stack([np.ones(len(x)), x]), y)
        return Problem(scaling_of(model, rows).apply(rows), 1.0, True)

    def n_columns(self, model: Family, shape: Shape) -> int:
        """Returns the width of the other source's tables."""
        return self.otherwise.n_columns(model, shape)

    def chain(self, rng: np.random.Generator, rows: Rows, size: int, links: int) -> list[Positions]:
        """Checks the rows that the user's `request` chose, and splits them into links."""
        if not hasattr(self.tasks, "request"):
            return []
        chosen = np.asarray(self.tasks.request(rng, rows.x, rows.y, size * links))
        if not chosen.size == len(np.intersect1d(chosen, np.arange(len(rows.y)))) == size * links:
            raise InputError(f"request must return {size * links} distinct row numbers")
        return np.split(chosen.astype(int).ravel(), links)


Transform = Callable[[np.random.Generator, PerRow], PerRow]


def _ordinal(rng: np.random.Generator, z: PerRow) -> PerRow:
    return np.digitize(z, np.sort(rng.normal(size=rng.integers(2, 7)))).astype(float)


def _sparse(rng: np.random.Generator, z: PerRow) -> PerRow:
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
# How common each transform is and, last, a one-hot block. Like every number in this simulator they
# are chosen by hand, to make tables as awkward as real ones.
_POPULARITY = np.array([0.6, 0.6, 0.2, 0.35, 0.35, 0.3, 0.3, 0.35])


def simulate_targets(model: Family, rng: np.random.Generator, scores: Design) -> tuple[PerRow, ...]:
    """Draws targets from the model, given the scores that `simulate_columns` returned."""
    if not isinstance(model, Simulates):
        raise InputError(f"no table can be simulated for the {model.name} model")
    return model.simulate(rng, scores)


def log_uniform(rng: np.random.Generator, low: float, high: float) -> float:
    """Draws a number between `low` and `high` whose logarithm is uniform."""
    return float(np.exp(rng.uniform(np.log(low), np.log(high))))


def standardised(values: Design) -> Design:
    """Gives each column a mean of 0 and, unless it is constant, a standard deviation of 1."""
    scale = values.std(0)
    return (values - values.mean(0)) / np.where(scale > 1e-12, scale, 1.0)


def simulate_columns(
    rng: np.random.Generator, n: int, d: int, n_outputs: int
) -> tuple[Design, Design]:
    """Simulates features that are correlated, skewed, sparse or categorical, as real ones are.

    Args:
        rng: The source of randomness.
        n, d: The numbers of rows and columns.
        n_outputs: How many linear predictors the model has.

    Returns:
        The n by d table, and the n by `n_outputs` standardised scores that drive its target.
    """
    latent, cluster = _latent(rng, n, d)
    mixture = rng.dirichlet(_POPULARITY)
    columns: list[PerRow] = []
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


def _latent(rng: np.random.Generator, n: int, d: int) -> tuple[Design, Positions]:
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


def _one_hot(rng: np.random.Generator, z: PerRow) -> list[PerRow]:
    levels = min(2 + int(rng.exponential(2.5)), 14)
    shares = rng.dirichlet(np.full(levels, rng.uniform(0.7, 3)))
    level = np.digitize(z, np.quantile(z, np.cumsum(shares)[:-1].clip(0, 1)))
    return [(level == value).astype(float) for value in range(levels)]


def _scores(
    rng: np.random.Generator, x: Design, latent: Design, cluster: Positions, k: int
) -> Design:
    """Linear in the columns or in what lies behind them, often with a part that is neither."""
    d = x.shape[1]
    source = standardised(x) if rng.random() < 0.6 else standardised(x) + 2 * latent
    weights = rng.normal(size=(d, k)) * np.exp(rng.uniform(0, 1.2) * rng.normal(size=(d, 1)))
    if rng.random() < 0.3:
        weights[:] = source.T @ (source @ weights)  # along the leading components
    scores = standardised(source @ weights)
    if rng.random() < 0.35:
        scores += rng.uniform(0, 1.5) * rng.normal(size=(cluster.max() + 1, k))[cluster]
    if rng.random() < 0.35:
        left, right = rng.integers(d, size=(2, k))
        scores += rng.uniform(0, 0.7) * standardised(latent[:, left] * latent[:, right])
    return standardised(scores)

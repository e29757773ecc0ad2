"""Where training tables come from: the simulator, or a reference table."""

import abc
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from avu.models.base import Model
from avu.tasks.columns import log_uniform, simulate_columns, standardised
from avu.tasks.scaling import scaling_of
from avu.values.gaussian import Gaussian
from avu.values.rows import Rows


@dataclass(frozen=True)
class Shape:
    """One compiled shape of task. Tables and requests are padded up to it."""

    parameters: int  # at most this many, and at least half as many
    rows: int  # distinct rows
    erased: int  # distinct rows in one request
    batch: int  # tasks of this shape in each step
    links: int = 1  # requests in a chain
    classes: int = 3  # for softmax

    def n_columns(self, model: Model) -> int:
        return max(
            d for d in range(1, self.parameters + 1) if model.n_parameters(d) <= self.parameters
        )


class Problem(NamedTuple):
    """A table D with its prior's scale. If `standardised`, a refit may standardise again."""

    rows: Rows
    prior_scale: float
    standardised: bool
    start: Gaussian | None = None


class Source(abc.ABC):
    @abc.abstractmethod
    def draw(self, rng: np.random.Generator, model: Model, shape: Shape) -> Problem: ...

    def n_columns(self, model: Model, shape: Shape) -> int:
        """The width that its tables are padded to."""
        return shape.n_columns(model)


@dataclass(frozen=True)
class Simulator(Source):
    """Simulated tables. A table with more rows than its shape holds repeats each of them."""

    min_rows: int = 50
    max_rows: int = 100_000
    raw_share: float = 0.25

    def draw(self, rng: np.random.Generator, model: Model, shape: Shape) -> Problem:
        widest = shape.n_columns(model)
        d = int(rng.integers(max(2, widest // 2 if widest > 8 else 2), widest + 1))
        fewest = min(max(self.min_rows, shape.rows // 6), shape.rows)
        n = round(log_uniform(rng, fewest, shape.rows) if rng.random() < 0.7 else shape.rows)
        features, scores = simulate_columns(rng, n, d - 1, model.n_outputs)
        y, offset = model.simulate(rng, scores)
        raw = rng.random() < self.raw_share
        if raw:
            scales = np.exp(rng.normal(rng.uniform(-1, 2), rng.uniform(0, 2), d - 1))
            shifted = (standardised(features) + rng.exponential(2, d - 1)) * scales
            features = np.where(np.isin(features, (0, 1)).all(0), features, shifted)
        rows = Rows.of(np.column_stack([np.ones(n), features]), y, offset)
        if rng.random() < (0.4 if n > 1000 else 0.1):
            rows = rows._replace(
                weight=rows.weight * int(log_uniform(rng, 1, max(1, self.max_rows / n)))
            )
        prior_scale = 1.0 if rng.random() < 0.65 else log_uniform(rng, 0.3, 10)
        return Problem(rows if raw else scaling_of(model, rows).apply(rows), prior_scale, not raw)


@dataclass(frozen=True)
class Reference(Source):
    """Random subsets of the rows and columns of a table that the user names.

    The trained weights depend on these rows, so no request can later erase them.
    """

    rows: Rows
    prior_scale: float = 1.0

    def draw(self, rng: np.random.Generator, model: Model, shape: Shape) -> Problem:
        n, d = self.rows.x.shape
        most = min(n, shape.rows)
        sample = self.rows.take(rng.choice(n, rng.integers(-(-most // 2), most + 1), replace=False))
        columns = 1 + np.sort(rng.permutation(d - 1)[: shape.n_columns(model) - 1])
        sample = sample._replace(x=sample.x[:, np.r_[0, columns]])
        return Problem(scaling_of(model, sample).apply(sample), self.prior_scale, True)

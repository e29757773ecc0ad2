"""Fit a doctored table, erase some rows, and see what each method then releases."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

from avu.certificates.certificate import Retraining
from avu.errors import ConvergenceError
from avu.models.base import Model
from avu.statistics.expansion import Request
from avu.statistics.statistic import rung_height, summarise
from avu.unlearners.base import Unlearner
from avu.values.compilation import compiled
from avu.values.gaussian import Gaussian
from avu.values.precision import Array
from avu.values.rows import Rows
from avu.values.status import Status

_draws = compiled()(Gaussian.draws)


@dataclass(frozen=True)
class Laboratory:
    """`methods` gives each unlearner with its rung. `none` and `retrain` are always present."""

    full: Retraining
    as_request: Callable[[Rows], Request]
    methods: Mapping[str, tuple[Unlearner, str]]

    @property
    def model(self) -> Model:
        return self.full.model

    @property
    def rows(self) -> Rows:
        return self.full.rows

    def centre(self, rows: Rows) -> Array:
        return self.fit(rows).mean

    @property
    def n_rows(self) -> int:
        return int(np.count_nonzero(self.full.rows.weight))

    def fit(self, rows: Rows) -> Gaussian:
        fit = jax.device_get(self.full.learner.fit(self.full.model, self.full.prior, rows))
        if fit.status != Status.OK:
            raise ConvergenceError("a fit inside the audit did not converge")
        return fit.posterior

    def draw(self, posterior: Gaussian, rng: np.random.Generator) -> Array:
        return np.asarray(_draws(posterior, rng.standard_normal(posterior.mean.size)))

    def releases(self, rows: Rows, erased: Array, rng: np.random.Generator) -> dict[str, Array]:
        """One draw of the parameters from each method, NaN if it failed. All share their noise."""
        model, learner, prior, _, _ = self.full
        fitted, request = self.fit(rows), self.as_request(rows.take(erased))
        top = max((rung for _, rung in self.methods.values()), key=rung_height)
        statistic = summarise(top, model, learner.smoothing, prior, fitted, rows)
        learned, noise = self.draw(fitted, rng), rng.standard_normal(fitted.mean.size)
        released = {"none": _draws(fitted, noise)}
        for name, (method, rung) in self.methods.items():
            result = method.unlearn(model, learned, statistic.lowered(rung), request)
            draw = result.draw if method.moves_draws(rung) else _draws(result.posterior, noise)
            released[name] = draw if result.status == Status.OK else np.full_like(noise, np.nan)
        return jax.device_get(
            {**released, "retrain": _draws(self.fit(rows.without(erased)), noise)}
        )


def mislabelled(model: Any, rows: Rows, index: Array) -> Rows:
    """The same table, with a wrong target in the chosen rows."""
    y, present = rows.y.copy(), rows.y[rows.weight > 0]
    if model.target in ("binary", "classes"):
        y[index] = (y[index] + 1) % max(2, model.n_outputs)
    else:
        y[index] += np.ceil(3 * present.std()) if model.target == "count" else 3 * present.std()
    return rows._replace(y=y)

"""Gaussian variational inference on rows that are read a block at a time, over all devices."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from avu.core.arrays import Matrix, Status, Vector
from avu.core.compilation import compiled, either, uncompiled
from avu.core.gaussian import Gaussian
from avu.core.rows import Rows
from avu.learners.learner import Fit
from avu.learners.roots import nearest_root
from avu.learners.row_blocks import Blocks
from avu.learners.variational import (
    FreeEnergy,
    Search,
    Variational,
    accept_or_reject,
    begin,
    energy_of,
    narrow_start,
    propose,
)
from avu.models.expectations import Moments
from avu.models.family import Family

# Chosen by hand. From so many blocks to a device, a fit to one costs less than a pass over all.
# With so many rows for each parameter, it also comes near.
_LONG, _TALL = 8, 50
# A search is stuck after so many passes without a tenfold gain, and Newton's method is tried again
# each time that they double. Chosen by hand, like the squared gradient norms from which it may take
# over. Unless the model is log-concave, it could be drawn from afar to a saddle point.
_STUCK = {25 * 2**i for i in range(7)}
_NEAR_IF_CONCAVE, _NEAR = 1.0, 1e-7


class Streaming(Variational):
    """The search of `Variational` over `Blocks`, with its loop in Python so that rows can stream.

    If the search is stuck near the optimum, `nearest_root` finishes it.

    Attributes:
        on_pass: It is called with the squared natural-gradient norm after each pass.
    """

    on_pass: Callable[[float], Any] = float

    def fit(self, model: Family, prior: Gaussian, rows: Blocks, start: Gaussian | None) -> Fit:
        zero = np.zeros_like(prior.precision)
        start = start or self._start(model, prior, rows)
        q, covariance = start, np.linalg.inv(start.precision)
        none, never = np.zeros(()), np.zeros((), int)
        search = Search(q, FreeEnergy(none, q.mean, zero, zero), none, none, never, none, never)
        centre = q  # the mean of the Gaussians since the last gain, which a stuck search circles
        near = _NEAR_IF_CONCAVE if model.log_concave else _NEAR
        extra = 0  # the passes of Newton's method, which must not use up the search's own
        while search.n_passes == 0 or self.unfinished(search):
            data = rows.moments(model, q.mean, covariance)
            with uncompiled(model.built_in):  # only a NumPyro function has a penalty of its own
                following = _advance(model, prior, search, q, covariance, data)
            search, q, covariance = jax.device_get(following)
            self.on_pass(float(search.norm))
            count = int(search.waited) + 1
            centre = Gaussian(*(a + (b - a) / count for a, b in zip(centre, search.q, strict=True)))
            if count in _STUCK and search.milestone < near:
                energy_at = functools.partial(_energy_in_a_pass, model, prior, rows)
                fit = self.finish(nearest_root(energy_at, centre, self.tolerance))
                extra += int(fit.n_passes)
                if fit.status == Status.OK:
                    return fit._replace(n_passes=search.n_passes + extra)
        return self.finish(search._replace(n_passes=search.n_passes + extra))

    def _start(self, model: Family, prior: Gaussian, rows: Blocks) -> Gaussian:
        """Returns the first Gaussian. A long table starts from a rough fit to a sample.

        That saves about half of its passes. The rough fit is dropped if its loss on the whole table
        is no lower than the sample's estimate for the default start.
        """
        with uncompiled(model.in_numpy):
            mean = np.asarray(_initial_mean(model, jax.device_get(next(iter(rows)))))
        zero = 0 * prior.precision
        long = len(rows) >= _LONG * jax.device_count()
        if model.log_concave and long and rows.n_rows / len(rows) >= _TALL * mean.size:
            sample, quick = rows.sample(), Streaming(tolerance=1.0, max_passes=30)
            rough = quick.fit(model, prior, sample, None).posterior.mean
            data = rows.moments(model, rough, zero)
            if data.value < sample.moments(model, mean, zero).value:
                return narrow_start(model, prior, rough, data.hessian)
        data = rows.moments(model, mean, zero)
        return narrow_start(model, prior, mean, data.hessian)


def _energy_in_a_pass(model: Family, prior: Gaussian, rows: Blocks, q: Gaussian) -> FreeEnergy:
    covariance = np.linalg.inv(q.precision)
    data = rows.moments(model, q.mean, covariance)
    with uncompiled(model.built_in):
        return jax.device_get(_energy(model, prior, q, covariance, data))


@compiled(0)
def _energy(
    model: Family, prior: Gaussian, q: Gaussian, covariance: Matrix, data: Moments
) -> FreeEnergy:
    return energy_of(prior, q, covariance, model.with_penalty(data, q.mean, covariance))


@compiled(0)
def _initial_mean(model: Family, rows: Rows) -> Vector:
    return model.initial_mean(rows)


@compiled(0)
def _advance(
    model: Family, prior: Gaussian, search: Search, q: Gaussian, covariance: Matrix, data: Moments
) -> tuple[Search, Gaussian, Matrix]:
    """Takes in the sums from a pass at q, and proposes the Gaussian for the next pass."""
    energy = _energy(model, prior, q, covariance, data)
    first, last = search.n_passes == 0, search
    search = either(first, lambda: begin(q, energy), lambda: accept_or_reject(last, q, energy))
    q = propose(search)
    return search, q, q.covariance

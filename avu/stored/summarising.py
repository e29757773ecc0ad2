"""Choosing how much of the third derivative a stored model keeps, and summing it."""

from typing import Any

import jax
import numpy as np

from avu.errors import InputError
from avu.learners.streaming import Blocks
from avu.models.base import Higher, Model
from avu.models.glm import GeneralisedLinear
from avu.statistics.sketch import MAX_ENTRIES, Sketch, empty_sketch, largest_rank
from avu.statistics.statistic import MAX_CUBIC_PARAMETERS, Statistic
from avu.stored.state import Frame
from avu.tables.limits import check_limit
from avu.values.compilation import compiled
from avu.values.gaussian import Gaussian
from avu.values.precision import Array
from avu.values.rows import Rows

# Beyond this, few slices fit in memory. Accuracy has been measured at half of it.
MAX_SKETCHED_PARAMETERS = 512
# `auto` spends at most this many products on a sketch, so that a long table still fits quickly.
_AUTO_WORK = 10**12
_DENSE = -1


def chosen_rank(frame: Frame, as_guide: bool) -> int:
    """The number of slices in a sketch, or 0 for no third derivative, or `_DENSE`.

    Third derivatives that outnumber the table's own cells might determine its rows.
    """
    size, wanted = frame.prior.mean.size, frame.settings.statistic
    n_rows, n_cells = frame.sums.n_rows, frame.sums.n_rows * frame.n_columns
    sketches = isinstance(frame.model, GeneralisedLinear) and not as_guide
    if wanted == "gaussian":
        return 0
    if wanted == "cubic":
        limit = int(MAX_ENTRIES ** (1 / 3)) if sketches else MAX_CUBIC_PARAMETERS
        check_limit(size, limit, "parameters with the cubic statistic", "leave it as auto")
        return size if size > MAX_CUBIC_PARAMETERS else _DENSE
    if wanted == "sketch" and not as_guide:
        check_limit(size, MAX_SKETCHED_PARAMETERS, "parameters with a sketch", "leave it as auto")
        if not (sketches and (rank := largest_rank(size, n_cells))):
            raise InputError(
                "a sketch needs a model with one linear predictor, such as logistic or poisson, "
                "and at least twice as many rows as parameters"
            )
        return rank
    if size <= MAX_CUBIC_PARAMETERS:
        return _DENSE if as_guide or frame.model.n_third_sums(frame.n_columns) <= n_cells else 0
    if sketches and size <= MAX_SKETCHED_PARAMETERS:
        return min(largest_rank(size, n_cells), _AUTO_WORK // (n_rows * size**2))
    return 0


def summarise_blocks(frame: Frame, rank: int, posterior: Gaussian, blocks: Blocks) -> Statistic:
    """T(D) from a converged fit, in at most one more pass."""
    model, prior, higher = frame.model, frame.prior, None
    if rank == _DENSE:
        higher = _with_penalty(model, posterior, blocks.total(_higher, model, posterior))
    elif rank:
        sums = blocks.total(_sketch_sums, model, rank, posterior, prior)
        higher = _settled(posterior, prior, *sums)
    n_rows = np.array(float(frame.sums.n_rows))
    return Statistic(
        n_rows, prior, posterior.precision, posterior.mean, jax.device_get(higher), 1.0
    )


@compiled(0)
def _higher(model: Model, posterior: Gaussian, rows: Rows) -> Higher:
    return model.higher(posterior.mean, posterior.covariance, rows)


@compiled(0)
def _with_penalty(model: Model, posterior: Gaussian, higher: Higher) -> Any:
    return model.with_penalty(higher, posterior.mean, posterior.covariance)


@compiled(0, 1)
def _sketch_sums(
    model: GeneralisedLinear, rank: int, posterior: Gaussian, prior: Gaussian, rows: Rows
) -> tuple[Array, Array, Array]:
    empty = empty_sketch(rank, posterior, prior)
    sketch = empty.of_rows(model, posterior.mean, posterior.covariance, rows)
    return sketch.slices, sketch.trace, sketch.fourth_trace


@compiled()
def _settled(
    posterior: Gaussian, prior: Gaussian, slices: Array, trace: Array, fourth_trace: Array
) -> Sketch:
    empty = empty_sketch(len(slices), posterior, prior)
    return empty._replace(slices=slices, trace=trace, fourth_trace=fourth_trace).settled(posterior)

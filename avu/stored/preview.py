"""Many independent requests of one row each, none of which is carried out."""

import functools
import warnings
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np

from avu.errors import AvuWarning, InputError
from avu.models.base import Model
from avu.statistics.expansion import Request
from avu.statistics.sketch import Sketch
from avu.statistics.statistic import Statistic
from avu.stored.methods import Method, chosen_unlearner
from avu.stored.results import Preview
from avu.stored.state import State
from avu.tables.limits import MAX_CELLS, check_limit
from avu.unlearners.base import Unlearner
from avu.unlearners.weights import Weights
from avu.values.compilation import compiled
from avu.values.gaussian import kl_divergence
from avu.values.precision import Array, double_precision
from avu.values.rows import Rows

# A batch's matrices should stay in the cache.
_BATCH_ENTRIES, _THREADS = 2**15, 2


def preview_rows(state: State, raw: Rows, method: Method, own: Weights | None) -> Preview:
    """The prior stays as it is, so a standardised column keeps its scale."""
    frame, statistic, size = state.frame, state.statistic, state.statistic.mean.size
    if state.draws is not None or not frame.model.independent or method.name == "retrain":
        raise InputError("preview needs a Gaussian posterior, independent rows and no refit")
    check_limit(len(raw.y) * size**2, MAX_CELLS, "entries of covariances", "preview fewer rows")
    unlearner, notes = chosen_unlearner(method, own, frame.model, statistic, 1)
    for note in notes:
        warnings.warn(note, AvuWarning, stacklevel=4)
    batch = (
        1 if isinstance(statistic.higher, Sketch) else np.clip(_BATCH_ENTRIES // size**2, 1, 128)
    )
    n, to_raw = len(raw.y), frame.model.reparametrisation(frame.scaling.inverse())
    rows = frame.scaled(raw).padded(max(1, -(-n // batch)) * batch)
    batches = (rows.take(slice(start, start + batch)) for start in range(0, len(rows.y), batch))
    run = functools.partial(_each, frame.model, unlearner, *jax.device_put((statistic, to_raw)))
    # Small products keep one core busy, so batches run side by side.
    with ThreadPoolExecutor(_THREADS) as pool:
        results = pool.map(double_precision()(lambda part: jax.device_get(run(part))), batches)
        parts = [np.concatenate(part)[:n] for part in zip(*results, strict=True)]
    return Preview(frame.names, *parts)


@compiled(0)
def _each(
    model: Model, unlearner: Unlearner, statistic: Statistic, to_raw: Array, rows: Rows
) -> tuple[Array, Array, Array]:
    def of(row: Rows) -> tuple[Array, Array, Array]:
        request = Request(jax.tree.map(lambda part: part[None], row), statistic.prior)
        update = unlearner.update(model, statistic.mean, statistic, request)
        q, (matrix, shift) = update.posterior, to_raw
        kl = jnp.where(update.converged, kl_divergence(statistic.posterior, q), jnp.inf)
        failed = jnp.where(jnp.isfinite(kl), 0.0, jnp.nan)
        return matrix @ q.mean + shift + failed, matrix @ q.covariance @ matrix.T + failed, kl

    return jax.vmap(of)(rows)

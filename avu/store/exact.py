"""The exact update of a linear model, from sums of products that are kept without rounding.

Its loss reads the rows only through those sums. So a few synthetic rows with the same sums have the
same fit, and nothing of an erased row is left in it, however large that row was.
"""

from dataclasses import replace

import numpy as np

from avu import functional as F
from avu.core.arrays import Status, Vector
from avu.core.rows import Rows
from avu.learners.variational import FIT_ERROR, Variational
from avu.statistics.state import MAX_CUBIC_PARAMETERS, Statistic
from avu.store.preprocessor import Preprocessor, Snapshot
from avu.store.sums import VALUE_ROUNDING, WEIGHT_ROUNDING

NAME = "exact"
_LEARNER = Variational(1e-14, acceptable=FIT_ERROR)


def synthetic_rows(preprocessor: Preprocessor) -> Rows:
    """Rows in the fit's coordinates that have the weight, means and covariances of the preprocessor's.

    With C = sum_k r_k r_k' the covariance of the columns and the target, they are the 2 K points
    mean +- sqrt(K) r_k, with equal weights.

    Args:
        preprocessor: One that keeps `cross_products`.
    """
    assert preprocessor.cross_products is not None
    (centre, scale), spread = preprocessor.scaling, preprocessor.moments.scale
    correlations = preprocessor.cross_products.filled(
        preprocessor.schema.filling(preprocessor.fills)
    ).correlations()
    values, vectors = np.linalg.eigh(correlations)
    steps = (vectors * np.sqrt(len(values) * values.clip(0))).T * spread / scale
    points = (preprocessor.moments.centre - centre) / scale + np.concatenate([steps, -steps])
    rows = Rows.of(points[:, :-1], points[:, -1])
    return rows._replace(weight=rows.weight * preprocessor.total_weight / len(points))


def refitted(preprocessor: Preprocessor, rung: str) -> Snapshot | None:
    """The fit to the rows that the preprocessor sums, or None if it does not converge.

    Args:
        preprocessor: One that keeps `cross_products`.
        rung: What T(D) held before the request.
    """
    rows = synthetic_rows(preprocessor)
    statistic = Statistic(rung if preprocessor.n_parameters <= MAX_CUBIC_PARAMETERS else "gaussian")
    state, fit = F.learn(
        preprocessor.model,
        rows.padded(),
        prior=preprocessor.prior,
        learner=_LEARNER,
        statistic=statistic,
    )
    if fit.status != Status.OK:
        return None
    assert state.accumulated is not None
    accumulated = state.accumulated.plus(_rounding(preprocessor, state.mean))
    return Snapshot(
        preprocessor,
        replace(state, n_rows=np.array(preprocessor.total_weight), accumulated=accumulated),
    )


def _rounding(preprocessor: Preprocessor, mean: Vector) -> float:
    """An estimate of the KL to a fit to the rows themselves, which only rounding keeps above 0.

    The sums are of rounded values, which acts like a little more noise in each row. And the noise
    is what the columns leave of the target's variance, so it is found by cancellation.
    """
    in_noise = np.abs(np.append(mean[:-1], 1.0)) / preprocessor.scaling.scale / np.exp(mean[-1])
    blur = VALUE_ROUNDING * (in_noise @ np.hypot(*preprocessor.moments))
    cancelled = 16 * np.finfo(float).eps * (in_noise @ preprocessor.moments.scale) ** 2
    weights = WEIGHT_ROUNDING * bool(preprocessor.schema.weights)
    return (
        len(mean) * (blur + weights) ** 2 + preprocessor.total_weight * (blur**2 + cancelled) ** 2
    )

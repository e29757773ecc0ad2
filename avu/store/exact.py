"""The exact update of a linear model, from sums of products that are kept without rounding.

A linear model's loss depends on the rows only through those sums. So a few synthetic rows with the
same sums have the same fit, and nothing of an erased row is left in it, however large that row was.
A linear mixed model does the same with its `Pools`.
"""

from dataclasses import replace

import numpy as np

from avu import functional as F
from avu.core import struct
from avu.core.arrays import Vector
from avu.core.rows import Rows
from avu.learners.row_blocks import Blocks
from avu.learners.streaming import Streaming
from avu.models.family import Family
from avu.statistics.estimate import FIT_ERROR
from avu.statistics.state import MAX_CUBIC_PARAMETERS, State, Statistic
from avu.store.grouping import MixedPreprocessor
from avu.store.preprocessor import Preprocessor
from avu.store.sums import VALUE_ROUNDING, WEIGHT_ROUNDING
from avu.unlearners.unlearner import Info, Request, Unlearner

# The search of a stored fit. With more columns than rows, descent alone crawls and stops short.
_LEARNER = Streaming(1e-14, acceptable=FIT_ERROR)


class Exact(Unlearner[Family]):
    """Unlearns by fitting synthetic rows that have the sums of the retained rows.

    Attributes:
        preprocessor: That of the model after the request, so its sums are already up to date.
    """

    preprocessor: Preprocessor = struct.field(pytree_node=False)

    name = "exact"

    def unlearn(self, model: Family, state: State, request: Request) -> tuple[State, Info]:
        prep = self.preprocessor
        pooled = prep.pooled() if isinstance(prep, MixedPreprocessor) else None
        model, rows = pooled or (model, synthetic_rows(prep).padded())
        kept = Statistic(state.rung if prep.n_parameters <= MAX_CUBIC_PARAMETERS else "gaussian")
        blocks = Blocks([rows], len(rows.y), prep.n_parameters, size=len(rows.y))
        new, fit = F.learn(model, blocks, prior=request.prior, learner=_LEARNER, statistic=kept)
        with np.errstate(all="ignore"):
            accumulated = fit.accumulated.plus(_rounding(prep, new.mean))
        new = replace(new, n_rows=np.array(prep.total_weight), accumulated=accumulated)
        return new, Info.of_fit(new, fit)


def synthetic_rows(prep: Preprocessor) -> Rows:
    """Gives rows in the fit's coordinates with the weight, means and covariances of the model's.

    With C = sum_k r_k r_k' the covariance of the columns and the target, they are the 2 K points
    mean +- sqrt(K) r_k, with equal weights.

    Args:
        prep: One that keeps `cross_products`.

    Returns:
        The rows.
    """
    assert prep.cross_products is not None
    (centre, scale), spread = prep.scaling, prep.moments.scale
    correlations = prep.cross_products.filled(prep.schema.filling(prep.fills)).correlations()
    values, vectors = np.linalg.eigh(correlations)
    steps = (vectors * np.sqrt(len(values) * values.clip(0))).T * spread / scale
    points = (prep.moments.centre - centre) / scale + np.concatenate([steps, -steps])
    rows = Rows.of(points[:, :-1], points[:, -1])
    return rows._replace(weight=rows.weight * prep.total_weight / len(points))


def _rounding(prep: Preprocessor, mean: Vector) -> float:
    """Estimates the KL to a fit to the rows themselves, which only rounding keeps above zero.

    The sums are of rounded values, which acts like a little more noise in each row. Also, the noise
    variance is what the columns leave of the target's variance, so it suffers from cancellation.
    """
    in_noise = (
        np.abs(np.append(mean[: prep.n_columns], 1.0)) / prep.scaling.scale / np.exp(mean[-1])
    )
    blur = VALUE_ROUNDING * (in_noise @ np.hypot(*prep.moments))
    cancelled = 16 * np.finfo(float).eps * (in_noise @ prep.moments.scale) ** 2
    weights = WEIGHT_ROUNDING * bool(prep.schema.weights)
    # A row that counts many times is rounded the same way each time.
    total, copies = prep.total_weight, max(prep.total_weight / prep.sums.n_rows, 1.0)
    return copies * len(mean) * (blur + weights) ** 2 + total * (blur**2 + cancelled) ** 2

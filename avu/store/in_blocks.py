"""A stored softmax with many classes, which keeps one block of its Hessian for each."""

import functools
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import scipy

from avu.core.rows import Rows
from avu.learners import mode
from avu.models.heads import ClassifierHead, head_of
from avu.models.prediction import Prediction
from avu.statistics.blocks import ClassBlocks
from avu.statistics.estimate import AccumulatedError, Remainder
from avu.statistics.magnitudes import EDGES
from avu.statistics.state import State
from avu.store.at_mode import AtMode
from avu.store.preprocessor import Preprocessor
from avu.store.snapshot import Parts, require_shapes
from avu.unlearners import masking


@dataclass(frozen=True)
class InBlocks(AtMode):
    """A step leaves about a tenth of the rows' effect, which is far more than noise could hide."""

    state: State[ClassBlocks]  # type: ignore[assignment]

    def masked(self, remainder: Remainder, n_erased: int) -> tuple[Self, bool]:
        return self, bool(masking.share_of_one_row(n_erased, 3 * self.state.mean.size))

    def polish_hides(self, n_erased: int) -> bool:
        """A polish renews the blocks, and what it leaves in the point shows only a few rows."""
        return n_erased > masking.FEW_ROWS

    def influence(self, other: State) -> float:
        """It is half the squared step, in the present blocks."""
        steps = (other.mean - self.state.mean).reshape(len(self._blocks), -1)
        return float(np.vdot(steps, np.matvec(self._blocks, steps)) / 2)

    @functools.cached_property
    def _blocks(self) -> np.ndarray:
        return np.stack(list(self.state.curvature.blocks()))

    def predicted(self, rows: Rows, level: float) -> Prediction:
        """At the point. The intervals are on the log odds, with the classes' logits independent."""
        curvature, head = self.state.curvature, self.state.curvature.head
        log_p = head.log_probabilities(head.predictors(head.coefficients(self.state.mean), rows)).T
        variances, odds, spreads = curvature.of_rows(rows.x), [], []
        for k in range(log_p.shape[1]):
            others = np.where(np.arange(log_p.shape[1]) == k, -np.inf, log_p)
            rest = scipy.special.logsumexp(others, 1)
            odds.append(log_p[:, k] - rest)
            spreads.append(variances[:, k] + np.vecdot(np.exp(2 * (others.T - rest)).T, variances))
        reach = scipy.special.ndtri((1 + level) / 2) * np.sqrt(spreads)
        return Prediction(*(scipy.special.expit(odds + sign * reach).T for sign in (0, -1, 1)))

    def parts(self) -> Parts:
        own = self.state.curvature
        return {}, {"mean": self.state.mean, "blocks": own.inverses, "magnitudes": own.magnitudes}

    @classmethod
    def from_parts(cls, prep: Preprocessor, accumulated: AccumulatedError, parts: Parts) -> Self:
        arrays, head, c, prior = parts[1], head_of(prep.model), prep.n_columns, prep.penalty
        blocks: Any = arrays["blocks"]
        require_shapes(arrays, {"mean": (prep.n_parameters,), "magnitudes": (3, len(EDGES), c)})
        if not isinstance(head, ClassifierHead) or blocks.shape != (head.n_classes, c, c):
            raise ValueError("the blocks are not of this model")
        if blocks.dtype not in (np.float32, np.float64) or not np.isfinite(blocks).all():
            raise ValueError("the blocks have the wrong values")
        curvature = ClassBlocks(
            head, mode.penalty_of(prep.model, prior), blocks, arrays["magnitudes"]
        )
        stored = np.array(prep.total_weight), prior, curvature, arrays["mean"], None
        return cls(prep, State(*stored, 0.0, accumulated=accumulated))

"""Unlearning and polishing for a softmax head with one block of its Hessian for each class."""

import math
from dataclasses import replace
from typing import Any

import numpy as np

from avu.core import struct
from avu.core.rows import Rows
from avu.learners import blocks, mode
from avu.learners.lbfgs import descend
from avu.models.coding import Coding
from avu.models.heads import Coefficients
from avu.statistics.blocks import ClassBlocks, class_curvatures
from avu.statistics.estimate import AccumulatedError, Movement, Remainder
from avu.statistics.magnitudes import outliers_in
from avu.statistics.state import State
from avu.unlearners.polish import MANY_PASSES, Polish
from avu.unlearners.unlearner import Account, Info, Request, Unlearner

STEPS = ("newton", "influence", "none")
# Two classes that a row confuses each correct the whole of its error, so a full step overshoots.
_LENGTH = 0.9
# A loss of precision beyond this is an outlier's, and what it leaves of a block cannot be trusted.
_OUTLYING = 150.0
# The blocks cannot show what a gross outlier held back, so its error passes the default tolerance.
_OF_OUTLIER = 10.0


class BlockStep(Unlearner[Any]):
    """Moves the point by S g, where S holds the inverse blocks without the erased rows.

    The blocks leave out how two classes pull on each other. So the step mends a share of the
    distance to the refit, of about nine tenths, however small the request is.

    Attributes:
        name: One of `STEPS`.
    """

    name: str = struct.field(pytree_node=False, default="newton")  # type: ignore[misc]

    def unlearn(self, model: Any, state: State, request: Request) -> tuple[State, Info]:
        rows, signs, error = request.rows, np.sign(request.rows.weight), 0.0
        penalty = mode.penalty_of(model, request.prior)
        try:
            with np.errstate(all="ignore"):
                for sign in np.unique(signs[signs != 0]):
                    part = rows if (signs == sign).all() else rows.take(signs == sign)
                    state, own = self._stepped(state, part, penalty)
                    error += own
        except np.linalg.LinAlgError:
            error = math.inf
        if not np.isfinite(error + state.mean.sum() + signs.sum()):
            return replace(state, accumulated=None), Info(None, True, False)
        # There is a residue, though no noise that the model could bear would hide it.
        info = Info(
            None, True, state.n_rows >= 0, state.kl_estimate, error**2, remainder=Remainder()
        )
        return replace(state, prior=request.prior), info

    def _stepped(
        self, state: State[ClassBlocks], rows: Rows, penalty: np.ndarray
    ) -> tuple[State, float]:
        """Returns the new state, and the error of this step alone as the square root of a KL."""
        old, head = state.curvature, state.curvature.head
        w, swapped = head.coefficients(state.mean), old
        gradient = head.gradient(head.predictors(w, rows), rows) - (penalty - old.penalty) * w
        if state.gradient is not None:
            gradient = gradient - head.coefficients(state.gradient)
        if (penalty != old.penalty).any():
            swapped = old.repenalised(penalty)
        new, losses = swapped.downdated(rows, class_curvatures(head, w, rows))
        if swapped is not old:
            losses *= max((swapped.variances / old.variances).max(), 1.0)
        newton = new.times(gradient)
        step = _LENGTH * (old.times(gradient) if self.name == "influence" else newton)
        step *= self.name != "none"

        squared = abs((gradient * newton).sum()) + 1e-300
        share = _share_left(new, w, rows, gradient, newton)
        short = abs(_LENGTH - (gradient * step).sum() / squared)
        error = (share**0.5 + short) * (squared / 2) ** 0.5
        error += max(losses.max() / _OUTLYING - 1, 0.0) / 3
        sums = (new if (rows.weight < 0).any() else old).magnitudes
        error += _OF_OUTLIER * outliers_in(sums, penalty).among(rows.x).any()

        moves = head.parameters(newton) / new.variances**0.5
        whitened = moves * squared**0.5 / (np.linalg.norm(moves) or 1.0)
        new_state = state.after(rows, curvature=new, mean=head.parameters(w + step))
        # A block's worst direction says little of an earlier error, which lies in all the others.
        typical = losses ** (1 / len(losses) ** 0.5)
        movement = Movement.of(whitened, typical, 0.0, state.n_rows, new_state.n_rows)
        remainder = Remainder(error, length=squared**0.5)
        accumulated = state.accumulated and state.accumulated.after(error, remainder, movement)
        return replace(new_state, accumulated=accumulated), error


def _share_left(
    blocks: ClassBlocks, w: Coefficients, rows: Rows, gradient: Coefficients, newton: Coefficients
) -> float:
    """Estimates from above the share of the KL that the step does not mend.

    Classes pull on each other through the rows and not through the prior, and most where a row is
    confused between only a few. Rows of one class all pull the same way. And the curvature changes
    along a step that moves a class's logits far. The constants were chosen on simulated tables.
    """
    head, t = blocks.head, blocks.head.predictors(w, rows)
    by_class = ((head.outputs @ gradient) * (head.outputs @ newton)).sum(1)
    squared = abs(by_class.sum()) + 1e-300
    from_rows = max(1 - (blocks.penalty * newton**2).sum() / squared, 0.0)
    p, moves = np.exp(head.log_probabilities(t)).T, rows.x @ (head.outputs @ newton).T
    residuals = p - (rows.y[:, None] == np.arange(p.shape[1]))
    confusion = np.average((p**2).sum(1), weights=np.abs(residuals * moves).sum(1) + 1e-300)
    one_class, furthest = by_class.max() / squared, np.abs(moves).max()
    coupled = from_rows**2 * (0.07 + 0.3 * confusion**0.5)
    together = 0.3 * one_class**2 * min(furthest, 1.0) * (len(p) > 1)
    return float(0.025 + coupled + together + (one_class * furthest / 5) ** 2)


class BlockPolish(Polish):
    """Runs L-BFGS on the retained rows, preconditioned by the stored blocks.

    If `passes` is None, one more pass then computes the blocks afresh, so that they keep nothing of
    the erased rows.
    """

    def repair(self, model: Coding, state: State, retained: Any) -> tuple[State, Info]:  # type: ignore[override]
        objective, head = mode.objective_of(model, state.prior, retained), state.curvature.head
        aim = max(self.tolerance, blocks.FIT_AIM) / blocks.UNDERSTATED / 2
        w, passes = head.coefficients(state.mean), self.passes or MANY_PASSES
        try:
            with np.errstate(all="ignore"):
                end = descend(objective.at, state.curvature.times, w, aim, passes)
                error = blocks.UNDERSTATED * end.error
                accumulated = AccumulatedError.of_fit(abs(error) / 4)
                new = replace(state, mean=head.parameters(end.w), accumulated=accumulated)
                new = new if self.passes else blocks.measured(objective, end.w, error)
        except np.linalg.LinAlgError:
            return state, Info(None, True, False)
        figures = {"n_passes": end.n_passes + (not self.passes), "renewed_hessian": not self.passes}
        converged, estimate = bool(self.passes or end.error <= aim), float(new.kl_estimate)
        account, finite = Account(self.name, (), figures), math.isfinite(estimate)
        info = Info(None, converged, finite, estimate, estimate, account=account)
        return replace(new, gradient=None), info

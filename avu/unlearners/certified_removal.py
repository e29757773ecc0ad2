"""Certified removal, a baseline that reads the retained rows.

In the paper, the fit minimises F(W) + b.W for a secret b ~ N(0, sigma^2 I). A removal is a Newton
step with the retained rows' own Hessian, and the gradients that the steps leave are charged to a
budget. The prior here does not shrink with the number of rows, so a row takes no share of it away.

References:
    Guo, Goldstein, Hannun and van der Maaten (2020), Certified Data Removal from Machine Learning
    Models.
"""

import math
from typing import Any

import numpy as np

from avu.learners import mode
from avu.learners.lbfgs import descend
from avu.models.coding import Coding
from avu.models.head_hessian import hessian
from avu.models.head_objective import HeadObjective
from avu.models.heads import Coefficients, Head
from avu.statistics.estimate import FIT_ERROR, Remainder
from avu.statistics.state import State
from avu.unlearners.unlearner import Account, Info, Repair, Request, Unlearner

# The paper's Lipschitz constant for the logistic loss's second derivative.
_GAMMA = 1 / 4


class NoteGradient(Unlearner[Any]):
    """The first half of a removal: it keeps the point, and records the retained gradient there.

    That gradient is minus the erased rows', and gives them away, so the state must not be stored
    until `CertifiedRemoval` has run.
    """

    name = "none"

    def unlearn(self, model: Any, state: State, request: Request) -> tuple[State, Info]:
        head, rows = state.curvature.head, request.rows
        erased = head.gradient(head.predictors(head.coefficients(state.mean), rows), rows)
        gradient = (0 if state.gradient is None else state.gradient) - head.parameters(erased)
        return state.after(rows, gradient=gradient), Info(None, True, True, 0.0)


class CertifiedRemoval(Repair[Coding]):
    """The second half: a Newton step on the recorded gradient, with the retained rows' Hessian.

    The statistic and the proof are then computed afresh. The paper's guarantee needs a perturbed
    fit, so its bound on the gradient that is left is given only as the diagnostic "residual_bound".
    """

    name = "certified_removal"

    def repair(self, model: Coding, state: State, retained: Any) -> tuple[State, Info]:
        objective = mode.objective_of(model, state.prior, retained)
        gradient = 0 * state.mean if state.gradient is None else state.gradient
        w, slope = objective.head.coefficients(np.stack([state.mean, gradient]))
        w, residual = newton_step(objective, w, slope, residual_scale(objective))
        new = mode.measured(objective, w, bool(state.proof))
        new = mode.moved_to(new, descend(objective.at, new.curvature.inverse.times, w, math.inf, 1))
        # Its Hessian is fresh, so only its point has a residue.
        error, left = new.kl_estimate, Remainder(expected=(new.kl_estimate - FIT_ERROR) ** 0.5)
        notes = [f"{self.name} read the retained rows"]
        account = Account(self.name, notes, {"residual_bound": residual})
        finite = math.isfinite(error)
        return new, Info(None, True, finite, error, error, remainder=left, account=account)


def newton_step(
    retained: HeadObjective, w: Coefficients, gradient: Coefficients, scale: float
) -> tuple[Coefficients, float]:
    """Takes the step v = -H^-1 g, which leaves a gradient of at most `scale` |v| |X v|.

    Args:
        retained: The objective on the rows X that stay, which gives H.
        w: The point.
        gradient: g, which is minus the erased rows' gradient.
        scale: From `residual_scale`.

    Returns:
        The new point, and that bound, which is the paper's Corollary 1.
    """
    step = -np.linalg.solve(retained.hessian(w).dense(), gradient.ravel()).reshape(w.shape)
    changes = sum(((rows.x @ step.T) ** 2)[rows.weight != 0].sum() for rows in retained.parts)
    return w + step, scale * float(np.linalg.norm(step) * changes**0.5) if step.any() else 0.0


def residual_scale(objective: HeadObjective) -> float:
    """Returns the constant gamma |X|_2 max |x| in the bound on the gradient that a step leaves.

    X holds the objective's rows x. The result is 0 for a quadratic loss. The paper bounds only one
    predictor, so it is infinite for a softmax of more than two classes.
    """
    if objective.head.quadratic or objective.head.pairs.shape[1] > 1:
        return 0.0 if objective.head.quadratic else math.inf
    gram = hessian(Head(), objective.parts, lambda rows: np.asarray(rows.weight)[:, None] ** 2)
    longest = max(np.vecdot(rows.x, rows.x).max(initial=0) for rows in objective.parts)
    return _GAMMA * math.sqrt(np.linalg.eigvalsh(gram.dense())[-1] * longest)


def budget(sigma: float, epsilon: float, delta: float) -> float:
    """Returns the largest total of leftover gradient norms for which removal stays certified.

    By the paper's Theorem 3, that is sigma epsilon / sqrt(2 log(1.5 / delta)).

    Args:
        sigma: The standard deviation of the perturbation b.
        epsilon, delta: The parameters of the guarantee.
    """
    return sigma * epsilon / math.sqrt(2 * math.log(1.5 / delta))

"""NumPy code for the convex models that can be fitted at their mode, called heads.

They are ridge, Poisson, logistic and softmax regression. Each has a loss of r linear predictors
t = W x for each row. That row's Hessian in t is

    sum_j h_j D_j D_j',

over fixed directions D_j. For a classifier, D_j.t is the difference between the logits of a pair of
classes, and h_j is the product of their probabilities.

In the shapes, r counts the predictors, j those pairs, k the classes and c the columns.
"""

import functools
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np
import scipy
from jaxtyping import Bool, Float

from avu.core.arrays import Vector, Vectors
from avu.core.errors import InputError
from avu.core.rows import Rows
from avu.models.coding import Coding

Coefficients: TypeAlias = Float[np.ndarray, "r c"]
Predictors: TypeAlias = Float[np.ndarray, "n r"]
PerPair: TypeAlias = Float[np.ndarray, "n j"]
# The prior of a head, as a precision for each column. The first column is the intercept's.
Penalty: TypeAlias = Float[np.ndarray, " c"]
# Chosen by hand: a row with less curvature adds nothing that a request could use.
_FLAT = 1e-5


@dataclass(frozen=True)
class Head:
    """Ridge regression, with the loss (y - t)^2 / 2. It is also the base of the other heads."""

    quadratic = True

    @property
    def outputs(self) -> Float[np.ndarray, "k r"]:
        """The matrix, with orthonormal columns, that maps W to the model's own parameters."""
        return np.ones((1, 1))

    @property
    def pairs(self) -> Float[np.ndarray, "j r"]:
        """The directions D_j."""
        return np.ones((1, 1))

    def coefficients(self, parameters: Vectors) -> Coefficients:
        """Gives W from the model's flat parameters, or a gradient in W from one in those."""
        blocks = np.reshape(parameters, (*parameters.shape[:-1], len(self.outputs), -1))
        return self.outputs.T @ blocks

    def parameters(self, w: Coefficients) -> Vector:
        """Gives the model's flat parameters from W."""
        return (self.outputs @ w).reshape(*w.shape[:-2], -1)

    def predictors(self, w: Coefficients, rows: Rows) -> Predictors:
        """Gives each row's t = W x, with its offset."""
        return np.asarray(rows.x @ w.T + rows.offset[:, None])

    def loss(self, t: Predictors, rows: Rows) -> tuple[float, Predictors]:
        """Gives the weighted sum of the losses, and its slope in each row's predictors."""
        residuals = t[:, 0] - rows.y
        slopes = np.asarray(rows.weight * residuals)
        return float((slopes * residuals).sum() / 2), slopes[:, None]

    def gradient(self, t: Predictors, rows: Rows) -> Coefficients:
        """Gives the gradient in W of the rows' weighted loss, at their predictors t."""
        return np.asarray(self.loss(t, rows)[1].T @ rows.x)

    def gradient_change(self, t: Predictors, moves: Predictors, rows: Rows) -> Coefficients:
        """Gives the change in `gradient` when the predictors move from t, to first order."""
        slopes = np.asarray(rows.weight)[:, None] * self.curvatures(t) * (moves @ self.pairs.T)
        return np.asarray((slopes @ self.pairs).T @ rows.x)

    def curvatures(self, t: Predictors) -> PerPair:
        """Gives each row's h_j."""
        return np.ones_like(t)

    def curvature_along(self, t: Predictors, moves: Predictors) -> Float[np.ndarray, " n"]:
        """Gives each row's sum_j h_j (D_j.v)^2, for a move v of its predictors."""
        return (self.curvatures(t) * moves**2)[:, 0]

    def has_third_derivative(self, t: Predictors) -> Bool[np.ndarray, "n j"]:
        """Marks the rows and pairs whose third derivative is large enough to count."""
        return (self.curvatures(t) > _FLAT) & (not self.quadratic)

    def log_curvature_slopes(self, t: Predictors) -> Float[np.ndarray, "n j r"]:
        """Gives q_j = d log h_j / dt for each row and pair.

        The third derivative of a row's loss is then l'''[u, v, v] = sum_j h_j (q_j.u) (D_j.v)^2.
        """
        return np.zeros((len(t), 1, 1))

    def tilt_variances(self, t: Predictors, variances: PerPair) -> PerPair:
        """Gives the variance of each q_j.t, from that of each D_j.t."""
        return np.zeros_like(variances)


@dataclass(frozen=True)
class PoissonHead(Head):
    """Poisson regression, with half its deviance for the loss, so that no large terms cancel."""

    quadratic = False

    def loss(self, t: Predictors, rows: Rows) -> tuple[float, Predictors]:
        means = np.exp(t[:, 0])
        losses = means - rows.y + scipy.special.xlogy(rows.y, rows.y) - rows.y * t[:, 0]
        return float(rows.weight @ losses), np.asarray(rows.weight * (means - rows.y))[:, None]

    def curvatures(self, t: Predictors) -> PerPair:
        return np.exp(t)

    def log_curvature_slopes(self, t: Predictors) -> Float[np.ndarray, "n j r"]:
        return np.ones((len(t), 1, 1))

    def tilt_variances(self, t: Predictors, variances: PerPair) -> PerPair:
        return variances


@dataclass(frozen=True)
class ClassifierHead(Head):
    """Softmax regression, or logistic if `n_classes` is None.

    Softmax ignores a shift of all its logits, so only the k - 1 orthonormal contrasts are kept.
    A prior that treats the classes alike has its mode among them. Intercepts that have no prior
    then sum to zero too.
    """

    n_classes: int | None = None

    quadratic = False

    @functools.cached_property
    def logits(self) -> Float[np.ndarray, "k r"]:
        """The matrix that maps predictors to the classes' logits: Helmert contrasts.

        For logistic regression it gives the logits 0 and t.
        """
        n_classes = self.n_classes
        return scipy.linalg.helmert(n_classes).T if n_classes else np.array([[0.0], [1.0]])

    @property
    def outputs(self) -> Float[np.ndarray, "k r"]:
        return self.logits if self.n_classes else super().outputs

    @functools.cached_property
    def _ends(self) -> tuple[np.ndarray, ...]:
        return np.tril_indices(len(self.logits), -1)

    @property
    def pairs(self) -> Float[np.ndarray, "j r"]:
        return self.logits[self._ends[0]] - self.logits[self._ends[1]]

    def log_probabilities(self, t: Predictors) -> Float[np.ndarray, "k n"]:
        """Gives the log probability of each class for each row, with the classes first."""
        logits = self.logits @ t.T
        logits -= logits.max(0)
        return logits - np.log(np.exp(logits).sum(0))

    def loss(self, t: Predictors, rows: Rows) -> tuple[float, Predictors]:
        log_p, own = self.log_probabilities(t), (rows.y.astype(int), np.arange(len(t)))
        slopes = np.exp(log_p)
        slopes[own] = np.expm1(log_p[own])
        return -float((rows.weight * log_p[own]).sum()), (slopes * rows.weight).T @ self.logits

    def curvatures(self, t: Predictors) -> PerPair:
        p = np.exp(self.log_probabilities(t))
        return (p[self._ends[0]] * p[self._ends[1]]).T

    def curvature_along(self, t: Predictors, moves: Predictors) -> Float[np.ndarray, " n"]:
        """That is the variance of the logits' move under the classes' probabilities."""
        p, logits = np.exp(self.log_probabilities(t)), self.logits @ moves.T
        return (p * (logits - (p * logits).sum(0)) ** 2).sum(0)

    def log_curvature_slopes(self, t: Predictors) -> Float[np.ndarray, "n j r"]:
        centre = np.exp(self.log_probabilities(t)).T @ self.logits
        return self.logits[self._ends[0]] + self.logits[self._ends[1]] - 2 * centre[:, None]

    def tilt_variances(self, t: Predictors, variances: PerPair) -> PerPair:
        """Gives the variance of each q_j.t, from that of each D_j.t.

        If the weights q on the logits sum to zero, their combination has the variance -q' V q / 2,
        where V holds the variances of the differences between two logits.
        """
        p, (first, second) = np.exp(self.log_probabilities(t)).T, self._ends
        table = np.zeros((*p.shape, p.shape[1]))
        table[:, first, second] = table[:, second, first] = variances
        means = np.vecdot(table, p[:, None])
        overall = np.vecdot(means, p)[:, None]
        return (2 * (means[:, first] + means[:, second] - overall) - variances).clip(0)


# The models that can be fitted at their mode.
HEADS = ("logistic", "softmax", "ridge", "poisson")


def head_of(model: Coding) -> Head:
    """Gives the NumPy kernels for a model's loss, or raises `InputError` if it has none."""
    if model.name not in HEADS:
        raise InputError(f"learner='mode' fits {', '.join(HEADS)} models, not {model.name}")
    if model.name in ("ridge", "poisson"):
        return Head() if model.name == "ridge" else PoissonHead()
    return ClassifierHead(model.n_outputs if model.name == "softmax" else None)


def with_intercept_floor(penalty: Penalty) -> Penalty:
    """Raises the intercept's penalty, for an approximate Hessian that might be singular there.

    Every class has a row, which gives its intercept a curvature of about 1. So the intercepts get
    at least that, or the other columns' penalty if it is smaller. No objective uses the result.

    Args:
        penalty: The real one.

    Returns:
        A penalty that is positive in every column.
    """
    return np.maximum(penalty, penalty[1:].min(initial=1.0))

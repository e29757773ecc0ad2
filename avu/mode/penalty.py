"""The prior of a head, as a precision for each column. The first column is the intercept's."""

from typing import TypeAlias

import numpy as np
from jaxtyping import Float

Penalty: TypeAlias = Float[np.ndarray, " c"]


def penalty_of(n_columns: int, prior_scale: float, intercept_scale: float) -> Penalty:
    """Gives the precisions p in the penalty sum_aj p_j W_aj^2 / 2.

    Args:
        n_columns: The width of the design matrix.
        prior_scale: The prior's standard deviation for each coefficient but the intercepts.
        intercept_scale: That for the intercepts. If it is infinite, they are not penalised.

    Returns:
        One precision for each column, which all the predictors share.
    """
    return np.array([intercept_scale**-2.0] + [prior_scale**-2.0] * (n_columns - 1))


def with_firm_intercept(penalty: Penalty) -> Penalty:
    """Gives a stand-in penalty for a Hessian that may have lost the rows' hold on the intercepts.

    Every class has a row, which gives its intercept a curvature of about 1. So the intercepts get
    at least that, or the other columns' penalty if it is smaller. No objective uses the result.

    Args:
        penalty: The real one.

    Returns:
        A penalty that is positive in every column.
    """
    return np.maximum(penalty, penalty[1:].min(initial=1.0))

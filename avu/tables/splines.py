"""Splines in a formula. Their knots and bounds are given, so they learn nothing from the rows."""

import ast
from typing import NamedTuple

import numpy as np

from avu.core.errors import InputError
from avu.tables.cells import Column

# Chosen by hand, far above what a regression spline needs.
_MAX_KNOTS, _MAX_DEGREE = 100, 5


class Spline(NamedTuple):
    """A basis of splines, with the columns that patsy and statsmodels give it.

    Attributes:
        natural: True for cr, the natural cubic splines, and False for bs, the B-splines.
        knots: The lower bound, the inner knots and the upper bound.
        degree: That of the polynomial pieces.
    """

    natural: bool
    knots: np.ndarray
    degree: int

    @classmethod
    def of(cls, node: ast.expr) -> "Spline | None":
        """Reads a call of bs or cr, or gives None for any other expression.

        Raises:
            InputError: If the call leaves anything to be learnt from the rows, or is malformed.
        """
        if not (isinstance(node, ast.Call) and (name := ast.unparse(node.func)) in ("bs", "cr")):
            return None
        try:
            given = {own.arg: ast.literal_eval(own.value) for own in node.keywords}
            degree = given.pop("degree", 3) if name == "bs" else 3
            ends = given.pop("lower_bound"), given.pop("upper_bound")
            knots = np.array([ends[0], *sorted(given.pop("knots")), ends[1]], float)
            usable = len(node.args) == 1 and not given and degree in range(1, _MAX_DEGREE + 1)
        except (KeyError, TypeError, ValueError):
            usable = False
        if not usable:
            raise InputError(
                f"the formula's {ast.unparse(node)} needs its knots and both bounds written out, "
                "since any that came from the rows would remember erased ones; write it as "
                f"{name}(age, knots=[30, 50], lower_bound=18, upper_bound=90)"
            )
        if not (
            np.isfinite(knots).all() and (np.diff(knots) > 0).all() and len(knots) < _MAX_KNOTS
        ):
            raise InputError(
                f"the formula's {ast.unparse(node)} needs fewer than {_MAX_KNOTS} distinct knots, "
                "all between its bounds"
            )
        return cls(name == "cr", knots, int(degree))

    @property
    def size(self) -> int:
        """The number of columns. The first B-spline is left out, since there is an intercept."""
        return len(self.knots) if self.natural else len(self.knots) - 2 + self.degree

    def column(self, index: int, values: Column) -> Column:
        """Evaluates one function of the basis, at values within the bounds. A NaN stays NaN."""
        from scipy.interpolate import BSpline, CubicSpline  # slow to import

        if self.natural:
            return CubicSpline(self.knots, np.eye(self.size)[index], bc_type="natural")(values)
        knots = np.pad(self.knots, self.degree, "edge")
        return BSpline(knots, np.eye(self.size + 1)[index + 1], self.degree)(values)

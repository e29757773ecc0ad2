"""The objective of an adopted scikit-learn model, where it depends on the rows that are in it.

Three things can. `PoissonRegressor` puts its penalty beside a mean loss, so the penalty grows with
the rows. A `StandardScaler` sets the penalty in units of each column's standard deviation. Balanced
class weights follow the classes' counts. All three come from exact sums, so after a request they
are what scikit-learn would use on the rows that stay.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from avu.core.arrays import Vector
from avu.core.rows import Rows
from avu.store.sums import UNIT, ColumnSums

Tallies = Mapping[str, Sequence[int]]
BALANCED = "balanced"


@dataclass(frozen=True)
class Adopted:
    """What a model file keeps of a scikit-learn estimator. JSON can hold all of it.

    Attributes:
        estimator, parameters: The name of the class that `to_sklearn` builds, and its arguments.
        label_type: NumPy's name for the type of a classifier's labels, or None.
        class_weight: None, `BALANCED`, or a weight for each class as the model spells it.
        balances_weights: Whether balancing counts the rows' own weights.
        scaler: The arguments of the `StandardScaler` before the estimator, or None.
        scaler_weighs: Whether that was fitted with the rows' weights.
        steps: The name of each step of the pipeline. It is empty for a bare estimator.
        frozen: The class of each step before those two. A model file cannot hold their code.
        columns: The names of the input's columns, if it was a frame.
    """

    estimator: str
    parameters: dict[str, Any]
    label_type: str | None = None
    class_weight: str | dict[str, float] | None = None
    balances_weights: bool = True
    scaler: dict[str, bool] | None = None
    scaler_weighs: bool = False
    steps: Sequence[str] = ()
    frozen: Sequence[str] = ()
    columns: Sequence[str] | None = None

    @property
    def follows_rows(self) -> bool:
        """Whether a request changes the penalty, or the weights of the rows that stay."""
        return bool(self.scaler) or self.class_weight == BALANCED or self._has_mean_loss

    @property
    def _has_mean_loss(self) -> bool:
        return self.estimator == "PoissonRegressor"

    def tallies(self, raw: Rows, n_classes: int) -> dict[str, tuple[int, ...]]:
        """Sums what the objective needs of some encoded rows, exactly."""
        sums, plain = {}, raw._replace(y=0 * raw.y, weight=np.ones(len(raw.y)))
        if self.scaler:
            own = ColumnSums.of(plain._replace(weight=raw.weight) if self.scaler_weighs else plain)
            sums = {"first": own.first, "second": own.second}
        if self.class_weight == BALANCED:
            members = plain._replace(x=1.0 * (raw.y[:, None] == np.arange(n_classes)))
            members = members._replace(weight=raw.weight) if self.balances_weights else members
            sums["classes"] = ColumnSums.of(members).first[:-1]
        return sums

    def moments(self, tallies: Tallies) -> tuple[Vector, Vector, float]:
        """Gives the scaler's means and standard deviations, and how many rows it has seen."""
        sums = ColumnSums(tuple(tallies["first"]), tuple(tallies["second"]), 0)
        centre, scale = sums.moments()
        return centre[1:-1], scale[1:-1], sums.total_weight

    def penalty_factors(self, tallies: Tallies, total_weight: float, n_columns: int) -> Vector:
        """Gives what multiplies each column's penalty, but for the intercept's, which comes first.

        A penalty on the coefficient of x / s is s^2 times that penalty on the coefficient of x.
        Centring changes only the intercept, which has no penalty then.
        """
        factors = np.full(n_columns - 1, total_weight if self._has_mean_loss else 1.0)
        if self.scaler and self.scaler["with_std"]:
            scale = self.moments(tallies)[1]
            factors *= np.where(scale > 0, scale, 1.0) ** 2
        return np.append(1.0, factors)

    def class_weights(self, tallies: Tallies, classes: Sequence[str]) -> Vector | None:
        """Gives each class's weight, or None if every one is 1."""
        if isinstance(self.class_weight, dict):
            return np.array([self.class_weight.get(label, 1.0) for label in classes])
        if self.class_weight is None:
            return None
        totals = np.array([total / UNIT for total in tallies["classes"]])
        return totals.mean() / totals

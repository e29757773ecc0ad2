"""scikit-learn estimators that can forget. Earlier steps of a pipeline do not."""

import warnings
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray
from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin
from sklearn.utils import check_array, check_consistent_length
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_is_fitted, validate_data

from avu.errors import AvuWarning, ConvergenceError, InputError
from avu.fitted.ledger import Ledger
from avu.fitted.model import FittedModel, fit

__all__ = ["Classifier", "Regressor"]


class _Estimator(BaseEstimator):
    model: str
    prior_scale: float
    standardize: bool
    intercept_scale: float | None

    def fit(self, X: ArrayLike, y: ArrayLike, sample_weight: ArrayLike | None = None) -> Self:  # noqa: N803
        """Fit `model_`, a `FittedModel`, whose columns are x0, x1 and so on."""
        table = self._table(X, y, sample_weight, reset=True)
        self._weighted = sample_weight is not None
        with warnings.catch_warnings():
            for known in ("there is no ID column", "left out .* a weight of zero"):
                warnings.filterwarnings("ignore", known, AvuWarning)
            self.model_ = self._fitted(table, self.model)
        return self

    def forget(
        self,
        X: ArrayLike,  # noqa: N803
        y: ArrayLike,
        sample_weight: ArrayLike | None = None,
        *,
        retained: tuple[ArrayLike, ...] | None = None,
        tolerance: float | None = None,
    ) -> Self:
        """Erase rows. The receipt is the last of `model_.receipts`.

        Args:
            X, y, sample_weight: The rows, as they were fitted.
            retained: The rows that stay, as (X, y), or as (X, y, sample_weight) if the fit had
                weights. They are read only if the estimate passes the tolerance.
            tolerance: The most that the estimated KL to a refit may reach, which is 1 nat by
                default. Past it, the model is refitted on `retained`, and without those rows
                `ToleranceError` is raised and nothing changes.

        Returns:
            This estimator.
        """
        check_is_fitted(self)
        if self._weighted != (sample_weight is not None):
            raise InputError("give the rows' sample_weight if the fit had it, and only then")
        rest = None
        if retained is not None:
            if not (isinstance(retained, tuple | list) and len(retained) == 2 + self._weighted):
                raise InputError(f"retained must be (X, y{', sample_weight' * self._weighted})")
            rest = self._table(*(*retained, None)[:3], reset=False)
        rows = self._table(X, y, sample_weight, reset=False)
        self.model_.forget(rows, tolerance=tolerance, retained=rest)
        return self

    @property
    def coef_(self) -> NDArray[np.float64]:
        """The posterior mean of each column's coefficient, shaped as in scikit-learn."""
        return self._coefficients()[..., 1:]

    @property
    def intercept_(self) -> Any:
        return self._coefficients().T[0]

    def _coefficients(self) -> NDArray[np.float64]:
        check_is_fitted(self)
        shape = self.model_._ledger.state.frame.model.n_outputs, 1 + self.n_features_in_
        blocks = self.model_.posterior.mean[: shape[0] * shape[1]].reshape(shape)
        return blocks if isinstance(self, ClassifierMixin) else blocks[0]

    def _table(self, x: Any, y: Any, weights: Any, reset: bool) -> dict[str, Any]:
        x, y = validate_data(
            self, x, y, reset=reset, ensure_min_samples=1 + reset, dtype=np.float64
        )
        table = _columns(x)
        if weights is not None:
            table["w"] = check_array(weights, ensure_2d=False, input_name="sample_weight")
            check_consistent_length(y, table["w"])
            if table["w"].ndim != 1 or not table["w"].any():
                raise InputError(
                    "sample_weight needs one weight for each row, not all of them zero"
                )
            table, y = (
                {name: own[table["w"] != 0] for name, own in table.items()},
                y[table["w"] != 0],
            )
        return table | {"y": self._target(y, reset)}

    def _fitted(self, table: dict[str, Any], family: str) -> FittedModel:
        weights = "w" if self._weighted else None
        options: dict[str, Any] = {"learner": "mode"} if family == "ridge" else {}
        standardize = self.standardize and not options
        options |= {"weights": weights, "intercept_scale": self.intercept_scale}
        return fit(table, "y", None, family, self.prior_scale, standardize, **options)

    def _target(self, y: NDArray[Any], reset: bool) -> NDArray[Any]:
        return y.astype(np.float64)

    def _predictions(self, x: Any) -> Any:
        check_is_fitted(self)
        return self.model_.predict(_columns(validate_data(self, x, reset=False, dtype=np.float64)))

    def __getstate__(self) -> dict[str, Any]:
        """For the workers of a parallel search. To store a model, use `model_.save`."""
        state = dict(super().__getstate__())
        return state | ({"model_": self.model_._ledger.parts()} if "model_" in state else {})

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if "model_" in state:
            self.model_ = FittedModel(Ledger.from_parts(*state["model_"]))


class Classifier(ClassifierMixin, _Estimator):
    """A Bayesian classifier with `forget`.

    Args:
        model: "logistic", which is softmax for more than two classes, "probit" or "ordinal".
        prior_scale, standardize, intercept_scale: As for `avu.fit`.
    """

    def __init__(
        self,
        model: str = "logistic",
        prior_scale: float = 1.0,
        standardize: bool = True,
        intercept_scale: float | None = None,
    ):
        self.model, self.prior_scale = model, prior_scale
        self.standardize, self.intercept_scale = standardize, intercept_scale

    def predict_proba(self, X: ArrayLike) -> NDArray[np.float64]:  # noqa: N803
        """Averaged over the posterior, in the order of `classes_`."""
        chances = self._predictions(X).filter(like="probability").to_numpy(copy=True)
        return np.hstack([1 - chances, chances]) if chances.shape[1] == 1 else chances

    def predict(self, X: ArrayLike) -> NDArray[Any]:  # noqa: N803
        """The likeliest class."""
        best = self.predict_proba(X).argmax(1)
        return self.classes_[best]

    def _fitted(self, table: dict[str, Any], family: str) -> FittedModel:
        several = family == "logistic" and len(self.classes_) > 2
        return super()._fitted(table, "softmax" if several else family)

    def _target(self, y: NDArray[Any], reset: bool) -> NDArray[Any]:
        if reset:
            check_classification_targets(y)
            self.classes_ = np.unique(y)
        codes = {label: code for code, label in enumerate(self.classes_.tolist())}
        return np.array([codes.get(label, -1) for label in y.tolist()])


class Regressor(RegressorMixin, _Estimator):
    """A Bayesian regression with `forget`.

    Args:
        model: "linear", "student_t", "poisson", "negative_binomial", "gamma" or "ridge". Ridge
            is fitted at its mode, and does not standardise.
        prior_scale, standardize, intercept_scale: As for `avu.fit`.
    """

    def __init__(
        self,
        model: str = "linear",
        prior_scale: float = 1.0,
        standardize: bool = True,
        intercept_scale: float | None = None,
    ):
        self.model, self.prior_scale = model, prior_scale
        self.standardize, self.intercept_scale = standardize, intercept_scale

    def predict(self, X: ArrayLike) -> NDArray[np.float64]:  # noqa: N803
        """The posterior mean of the target."""
        return self._predictions(X)["mean"].to_numpy(copy=True)

    def _fitted(self, table: dict[str, Any], family: str) -> FittedModel:
        try:
            return super()._fitted(table, family)
        except ConvergenceError:
            if family != "linear":
                raise
        cause = "the noise cannot be estimated, as when the columns give the target exactly"
        warnings.warn(f"{cause}; fitted 'ridge', whose noise is 1", AvuWarning, stacklevel=3)
        return super()._fitted(table, "ridge")


def _columns(x: NDArray[np.float64]) -> dict[str, Any]:
    return {f"x{i}": column for i, column in enumerate(x.T)}

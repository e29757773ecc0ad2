"""Reads a fitted scikit-learn estimator or pipeline, and refuses what could not forget."""

import inspect
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from sklearn import linear_model
from sklearn.compose import ColumnTransformer
from sklearn.exceptions import NotFittedError
from sklearn.frozen import FrozenEstimator
from sklearn.pipeline import Pipeline
from sklearn.preprocessing import OneHotEncoder, OrdinalEncoder, PolynomialFeatures, StandardScaler
from sklearn.utils import get_tags
from sklearn.utils.class_weight import compute_class_weight
from sklearn.utils.validation import check_is_fitted

from avu.core.errors import InputError
from avu.store.adopted import Adopted

# For each class that can be adopted, the one that `to_sklearn` gives back.
_ADOPTABLE = {
    linear_model.LogisticRegression: "LogisticRegression",
    linear_model.LogisticRegressionCV: "LogisticRegression",
    linear_model.Ridge: "Ridge",
    linear_model.RidgeCV: "Ridge",
    linear_model.LinearRegression: "LinearRegression",
    linear_model.PoissonRegressor: "PoissonRegressor",
}
_L1 = (
    "an L1 penalty holds coefficients at exactly zero, where the loss has no curvature from which "
    "to tell how they would move; fit it with an L2 penalty"
)
_TREES = (
    "a tree's splits jump when rows leave, and no small summary says how; "
    "retrain it without the rows"
)


class Parts(NamedTuple):
    """A pipeline's fitted steps: those that never change, any scaler, and the estimator."""

    frozen: list[Any]
    scaler: StandardScaler | None
    estimator: Any
    names: list[str]


def parts_of(model: Any) -> Parts:
    """Takes a pipeline apart. A bare estimator is a pipeline with no other step.

    Raises:
        InputError: If a step learnt from the rows and cannot forget them, or the estimator is not
            one that can be adopted.
    """
    steps = _flattened(model) if isinstance(model, Pipeline) else [("", model)]
    names = [name for name, _ in steps] if isinstance(model, Pipeline) else []
    *front, (_, estimator) = steps
    _require_adoptable(estimator)
    scaler = front.pop()[1] if front and type(front[-1][1]) is StandardScaler else None
    for name, step in front:
        if not _learns_nothing(step):
            remedy = "wrap it in sklearn.frozen.FrozenEstimator if it was fitted to other rows"
            if type(step) is StandardScaler:
                remedy = f"put it directly before the estimator, or {remedy}"
            elif isinstance(step, ColumnTransformer | OneHotEncoder | OrdinalEncoder):
                remedy = f"give an encoder its categories and put any scaler last, or {remedy}"
            raise InputError(
                f"the step {name!r}, a {type(step).__name__}, learnt from the rows and cannot "
                f"forget them; {remedy}"
            )
    for step in (estimator, scaler or estimator):
        try:
            check_is_fitted(step)
        except NotFittedError as error:
            raise InputError(f"the {type(step).__name__} is not fitted yet") from error
    return Parts([step for _, step in front], scaler, estimator, names)


def frozen_steps(model: Any, adopted: Adopted) -> list[Any]:
    """Gives a pipeline's steps that never change, or raises `InputError` if they are others."""
    steps = parts_of(model).frozen
    if _kinds_of(steps) != list(adopted.frozen):
        raise InputError(
            f"the model was adopted behind the steps {list(adopted.frozen)}, not {_kinds_of(steps)}"
        )
    return steps


def _kinds_of(steps: Sequence[Any]) -> list[str]:
    """Names each step's class, looking inside a `FrozenEstimator`."""
    inner = (step.estimator if isinstance(step, FrozenEstimator) else step for step in steps)
    return [type(step).__name__ for step in inner]


def _flattened(pipeline: Pipeline, prefix: str = "") -> list[tuple[str, Any]]:
    steps = []
    for name, step in pipeline.steps:
        if isinstance(step, Pipeline):
            steps += _flattened(step, f"{prefix}{name}-")
        elif not (step is None or isinstance(step, str)):  # "passthrough"
            steps.append((prefix + name, step))
    return steps


def _learns_nothing(step: Any) -> bool:
    """`PolynomialFeatures` must be fitted, but reads only the number of columns."""
    if isinstance(step, FrozenEstimator) or type(step) is PolynomialFeatures:
        return True
    if isinstance(step, Pipeline | ColumnTransformer):
        inner = [part[1] for part in getattr(step, "steps", None) or step.transformers]
        inner.append(getattr(step, "remainder", None))
        return all(own is None or isinstance(own, str) or _learns_nothing(own) for own in inner)
    if isinstance(step, OneHotEncoder | OrdinalEncoder):
        listed = not isinstance(step.categories, str)
        return listed and step.min_frequency is None and step.max_categories is None
    return hasattr(step, "__sklearn_tags__") and not get_tags(step).requires_fit


def _require_adoptable(estimator: Any) -> None:
    kind = type(estimator)
    if kind in _ADOPTABLE:
        return
    reason = f"avu adopts {', '.join(each.__name__ for each in _ADOPTABLE)}"
    if "Lasso" in kind.__name__ or "ElasticNet" in kind.__name__:
        reason = _L1
    elif any(word in kind.__name__ for word in ("Tree", "Forest", "Boost", "XGB", "LGBM")):
        reason = _TREES
    elif hasattr(estimator, "best_estimator_"):
        reason = "adopt its best_estimator_, whose settings are then held fixed"
    raise InputError(f"a {kind.__name__} cannot be adopted: {reason}")


class Objective(NamedTuple):
    """What an estimator minimises, as the arguments of `fit`, and what else is kept of it."""

    model: str
    prior_scale: float
    intercept_scale: float
    adopted: Adopted


def objective_of(parts: Parts, columns: Sequence[str] | None) -> Objective:
    """Reads an estimator's loss, its penalty and its intercept.

    Args:
        parts: The pipeline.
        columns: The names of the input's columns, if it has any.

    Raises:
        InputError: If the estimator's settings give an objective that avu does not fit.
    """
    estimator, scaler = parts.estimator, parts.scaler
    name = _ADOPTABLE[type(estimator)]
    accepted = inspect.signature(getattr(linear_model, name)).parameters
    parameters = {
        key: value.item() if isinstance(value, np.generic) else value
        for key, value in estimator.get_params().items()
        if key in accepted and isinstance(value, np.generic | str | float | int | None)
    }
    classifies, intercept_scale = name == "LogisticRegression", math.inf
    if classifies:
        model, variance = _of_classifier(estimator)
        parameters |= {"C": variance} if math.isfinite(variance) else {}
        if estimator.solver == "liblinear":  # it penalises the intercept too
            intercept_scale = variance**0.5 * estimator.intercept_scaling
    else:
        if np.size(estimator.coef_) != estimator.n_features_in_:
            raise InputError("the estimator has several targets; adopt one model for each")
        if getattr(estimator, "positive", False):
            raise InputError(
                "with positive=True coefficients rest on a bound, so they cannot forget"
            )
        alpha = float(np.ravel(getattr(estimator, "alpha_", getattr(estimator, "alpha", 0.0)))[0])
        parameters |= {"alpha": alpha} if "alpha" in accepted else {}
        model = "poisson" if name == "PoissonRegressor" else "ridge"
        variance = 1 / alpha if alpha else math.inf
    if (
        scaler
        and scaler.with_mean
        and not (estimator.fit_intercept and intercept_scale == math.inf)
    ):
        raise InputError(
            "a StandardScaler that centres needs an intercept with no penalty to take up its "
            "means; use fit_intercept=True and a solver other than liblinear, or with_mean=False"
        )
    adopted = Adopted(
        estimator=name,
        parameters=parameters,
        label_type=_type_of(estimator.classes_) if classifies else None,
        balances_weights="sample_weight" in inspect.signature(compute_class_weight).parameters,
        scaler=scaler and {"with_mean": bool(scaler.with_mean), "with_std": bool(scaler.with_std)},
        steps=parts.names,
        frozen=_kinds_of(parts.frozen),
        columns=columns,
    )
    return Objective(
        model, variance**0.5, intercept_scale if estimator.fit_intercept else 0, adopted
    )


def _of_classifier(estimator: Any) -> tuple[str, float]:
    """Gives the model's name, and C, which is infinite if there is no penalty."""
    penalty = getattr(estimator, "penalty", "deprecated")
    ratio: Any = getattr(estimator, "l1_ratio_", getattr(estimator, "l1_ratio", 0.0))
    mixes = penalty in ("elasticnet", "deprecated") and any(np.ravel(ratio))
    if penalty == "l1" or mixes:
        raise InputError(f"this {type(estimator).__name__} cannot be adopted: {_L1}")
    several, scheme = len(estimator.classes_) > 2, getattr(estimator, "multi_class", None)
    if (
        scheme == ("ovr" if several else "multinomial")
        or several
        and estimator.solver == "liblinear"
    ):
        raise InputError(
            "avu fits two classes by one logit, and more by one softmax; "
            "fit it with the default solver and without multi_class"
        )
    chosen = float(np.mean(estimator.C_ if hasattr(estimator, "C_") else estimator.C))
    return "softmax" if several else "logistic", math.inf if penalty is None else chosen


def _type_of(labels: np.ndarray) -> str:
    """Text has no width here, which would be that of the longest label even once it is erased."""
    return "U" if labels.dtype.kind == "U" else labels.dtype.name

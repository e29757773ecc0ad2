"""Gives an adopted model back as a fitted scikit-learn estimator or pipeline."""

import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np

from avu.core.arrays import Vector
from avu.core.errors import InputError
from avu.store.adopted import Adopted
from avu.store.adopted_rows import require_steps
from avu.store.snapshot import Snapshot


def labels_of(classes: Sequence[str], adopted: Adopted) -> np.ndarray:
    """Turns the classes, as a model spells them, into labels of the estimator's type."""
    texts, kind = np.array(classes), np.dtype(adopted.label_type)
    return (texts.astype(int) if kind.kind == "b" else texts).astype(kind)


def to_sklearn(snapshot: Snapshot, steps: Sequence[Any]) -> Any:
    """Builds a new estimator that holds nothing but the model's present coefficients and scales.

    Args:
        snapshot: The model.
        steps: The steps of its pipeline that never change, which the result shares.

    Raises:
        InputError: If the model was not adopted, or needs steps that are not at hand.
    """
    from sklearn import linear_model  # slow to import
    from sklearn.pipeline import Pipeline

    prep = snapshot.preprocessor
    if not (adopted := prep.settings.adopted):
        raise InputError("to_sklearn is for a model from avu.adopt; see also avu.estimators")
    require_steps(adopted, steps)
    weights = np.array(snapshot.state.mean).reshape(-1, prep.n_columns)
    estimator, targets = getattr(linear_model, adopted.estimator)(**adopted.parameters), np.ones(2)
    if classes := prep.schema.classes:
        labels = labels_of(classes, adopted)
        targets, class_weight = np.sort(labels), adopted.class_weight
        if isinstance(class_weight, dict):
            pairs = zip(classes, labels.tolist(), strict=True)
            class_weight = {own: class_weight[text] for text, own in pairs if text in class_weight}
        estimator.set_params(class_weight=class_weight)
        weights = weights[np.argsort(labels)] if len(weights) > 1 else weights
        weights = np.diff(weights, axis=0) if len(weights) == 2 else weights
    intercepts, coefficients, fitted = weights[:, 0], weights[:, 1:], [estimator]
    if adopted.scaler:
        fitted.insert(0, scaler := _scaler(adopted, *adopted.moments(prep.tallies)))
        intercepts = intercepts + (coefficients @ scaler.mean_ if scaler.with_mean else 0.0)
        coefficients = coefficients * (scaler.scale_ if scaler.with_std else 1.0)
    # Only a fit sets the private attributes that predicting needs, so it fits a few blank rows.
    with warnings.catch_warnings(action="ignore"):
        estimator.fit(np.zeros((len(targets), coefficients.shape[1])), targets)
    for of_blank_rows in ("rank_", "singular_"):
        vars(estimator).pop(of_blank_rows, None)
    intercepts = intercepts * estimator.fit_intercept
    estimator.coef_ = coefficients if classes else coefficients[0]
    estimator.intercept_ = intercepts if classes else intercepts[0]
    if adopted.columns and not steps:
        fitted[0].feature_names_in_ = np.array(adopted.columns, object)
    if not adopted.steps:
        return estimator
    return Pipeline(list(zip(adopted.steps, [*steps, *fitted], strict=True)))


def _scaler(adopted: Adopted, centre: Vector, scale: Vector, seen: float) -> Any:
    from sklearn.preprocessing import StandardScaler

    scaler = StandardScaler(**adopted.scaler or {}).fit(np.zeros((1, len(centre))))
    scaler.n_samples_seen_ = np.float64(seen)
    if scaler.mean_ is not None:
        scaler.mean_ = centre
    if scaler.with_std:
        scaler.var_, scaler.scale_ = scale**2, np.where(scale > 0, scale, 1.0)
    return scaler

"""Makes a stored model from a fitted scikit-learn estimator and its rows."""

import secrets
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import numpy as np

from avu.core.arrays import Vector
from avu.core.compilation import double_precision
from avu.core.errors import ConvergenceError, InputError, warn
from avu.core.rows import Rows
from avu.learners import mode
from avu.store import fitting
from avu.store.adopted import BALANCED, Adopted
from avu.store.adopted_rows import VECTORS, Layout, as_table, features_of
from avu.store.draws import Sampling
from avu.store.ledger import Ledger
from avu.store.model import FittedModel, warn_without_ids
from avu.store.preprocessor import Preprocessor, model_of
from avu.store.settings import LARGEST_SCALE, SMALLEST_SCALE, Settings
from avu.store.sklearn_export import labels_of
from avu.store.sklearn_reading import Parts, objective_of, parts_of
from avu.store.snapshot import Snapshot
from avu.tables.cells import as_text
from avu.tables.inference import Roles, infer_schema
from avu.tables.reading import read_parts
from avu.tables.table import check_limit, each_part

# Each request then factorises the Hessian again.
MAX_SCALED_FEATURES = 512
# Chosen by hand: how near a scaler's own figures must be to the rows', in standard deviations.
_SAME = 1e-4
# Chosen by hand: the variance inflation at which only rounding tells columns apart, and the share
# of its objective that a fit which stopped early may lose in the polish without a warning.
_COLLINEAR, _FAR = 1e12, 0.05
_NO_SINGLE_FIT = (
    "with no penalty these rows have no single best fit, as when a column is a sum of others or "
    "the classes are separable; drop such a column, or fit with a small penalty"
)
_WHICH_ROWS = "give the X, y and sample_weight that it was fitted to, and the whole of any pipeline"


@double_precision()
def adopt(
    estimator: Any,
    X: Any,  # noqa: N803
    y: Any,
    ids: Any = None,
    *,
    sample_weight: Any = None,
    noise: float | None = None,
) -> FittedModel:
    """Turns a fitted scikit-learn model into one from which rows can be erased.

    The estimator's coefficients are polished to the exact optimum of its own objective, since
    scikit-learn stops short of that. A request then aims at what scikit-learn would fit on the rows
    that stay. The estimator itself is not changed.

    Args:
        estimator: A `LogisticRegression`, `Ridge`, `LinearRegression`, `PoissonRegressor`,
            `LogisticRegressionCV` or `RidgeCV`, or a `Pipeline` that ends in one. A penalty that
            cross-validation chose is held fixed. A `StandardScaler` directly before the estimator
            forgets with it. Any other step must learn nothing, or be a `FrozenEstimator`.
        X, y: The rows that it was fitted to. X may be an array, a frame or a sparse matrix.
        ids: Whose row each one is. Without them there is a warning, as from `fit`.
        sample_weight: The weights that it was fitted with. Later requests must then give them too.
        noise: As for `fit`. It needs a penalty, and weights, that do not change with the rows.

    Returns:
        A model at its mode. Its methods take rows as (X, y, ids), or (X, y, ids, sample_weight),
        and `to_sklearn` gives an estimator back.

    Raises:
        InputError: If the estimator or a step cannot forget, or the rows do not suit it.
        ConvergenceError: If its objective has no single optimum on these rows.
    """
    parts, names = parts_of(estimator), list(getattr(X, "columns", [None]))
    named = all(isinstance(name, str) for name in names)
    fitted_with = getattr(estimator, "feature_names_in_", names)
    name, prior_scale, intercept_scale, adopted = objective_of(
        parts, list(fitted_with) if named else None
    )
    _require_suitable(parts, adopted, X)
    features = adopted.columns if adopted.columns and not parts.frozen else [VECTORS]
    layout = _layout(features, y, ids, sample_weight)
    tables = read_parts(as_table((X, y, ids, sample_weight), adopted, layout, parts.frozen))
    scales = (np.inf if own > LARGEST_SCALE else own for own in (prior_scale, intercept_scale))
    prior_scale, intercept_scale = (max(scale, SMALLEST_SCALE) for scale in scales)
    settings = Settings.of_new_fit(name, 1.0, intercept_scale, False, "auto", True, noise)
    settings = replace(settings, prior_scale=prior_scale, adopted=adopted)
    text = [layout.target] * (adopted.label_type in ("U", "object"))
    roles = Roles(layout.target, layout.id, None, features, text, weights=layout.weights)
    schema, tables = infer_schema(tables, model_of(settings), roles)
    if any(levels is not None for levels in schema.features.values()):
        raise InputError("X must hold numbers, as it did when the estimator was fitted")
    if schema.classes:
        classes = _in_order(schema.classes, adopted, parts.estimator)
        schema = replace(schema, classes=classes)
        adopted = replace(adopted, class_weight=_class_weight(parts.estimator, classes))
    weighs = parts.scaler is not None and np.any(parts.scaler.n_samples_seen_ != len(y))
    settings = replace(settings, adopted=replace(adopted, scaler_weighs=bool(weighs)))
    prepared = fitting.Prepared.of(settings, schema, tables, model_of(settings))
    start, key = _start(parts, prepared.preprocessor), secrets.token_bytes(32)
    try:
        snapshot, index = prepared.fitted_and_indexed(Sampling(start=start), key)
    except ConvergenceError as error:
        if prior_scale < np.inf:
            raise
        raise ConvergenceError(_NO_SINGLE_FIT) from error
    if prior_scale == np.inf:
        _require_full_rank(snapshot, prepared.raw)
    moved = _compared_with_polish(snapshot, prepared.raw, start)
    warn_without_ids(schema)
    ledger = Ledger(snapshot, index, key, None)
    notes = [f"adopted from scikit-learn's {type(parts.estimator).__name__}", *moved]
    notes += [f"the pipeline's {kind} is not unlearnt" for kind in adopted.frozen]
    return FittedModel(ledger.recorded(index.checksum, "fit", notes)[0], parts.frozen)


def _require_full_rank(snapshot: Snapshot, raw: Iterable[Rows]) -> None:
    """Rounding can let a singular Hessian be inverted, and a request would then go anywhere."""
    prep = snapshot.preprocessor
    squares = sum(rows.weight @ rows.x**2 for rows in raw)
    variances = snapshot.state.curvature.variances.reshape(-1, prep.n_columns)
    if not (np.abs(variances) * squares < _COLLINEAR).all():
        raise ConvergenceError(_NO_SINGLE_FIT)


def _compared_with_polish(snapshot: Snapshot, raw: Iterable[Rows], start: Vector) -> list[str]:
    """Checks that the estimator was fitted to these rows, since a polish would fit any others.

    A solver starts from zero and descends, however early it stops.

    Returns:
        A note for the receipt, if the polish moved far.
    """
    prep, state = snapshot.preprocessor, snapshot.state
    objective = mode.objective_of(prep.model, state.prior, each_part(prep.weighted, raw))
    with np.errstate(all="ignore"):
        points = map(objective.head.coefficients, (0 * start, start, state.mean))
        blank, given, least = (objective.at(point)[0] for point in points)
    if not given <= blank + 1e-9 * abs(blank):
        raise InputError(f"the estimator fits these rows worse than no model at all; {_WHICH_ROWS}")
    # A Poisson loss has an arbitrary constant, and a fit that is nearly exact has none to lose.
    if given - least <= _FAR * max(
        least, (blank - least) / 100, prep.total_weight / 10 * (least < 0)
    ):
        return []
    note = "the polish moved the estimator far, so it predicts differently now"
    warn(f"{note}. If it did not simply stop early, {_WHICH_ROWS}")
    return [note]


def _require_suitable(parts: Parts, adopted: Adopted, x: Any) -> None:
    """Checks a few rows against the pipeline, before all of them are read."""
    first = (x.tocsr() if hasattr(x, "tocsr") else x)[:64]
    found = features_of(first, adopted, parts.frozen)
    if found.shape[1:] != (width := parts.estimator.n_features_in_,):
        raise InputError(
            f"X has rows of the shape {found.shape[1:]}, but the estimator has {width}"
        )
    if parts.scaler:
        remedy = "wrap it in a FrozenEstimator if it was fitted to other rows"
        check_limit(width, MAX_SCALED_FEATURES, "features behind a StandardScaler", remedy)
        if hasattr(found, "toarray"):
            raise InputError(
                f"a StandardScaler forgets only on dense input; pass that, or {remedy}"
            )
    if parts.frozen:
        pair = found[:1], features_of(first[:1], adopted, parts.frozen)
        together, alone = (part.toarray() if hasattr(part, "toarray") else part for part in pair)
        if not np.allclose(together, alone, rtol=1e-4, atol=1e-6 * np.abs(together).max()):
            raise InputError(
                f"one of the steps {', '.join(adopted.frozen)} gives a row other features when it "
                "is alone, so it learns from the rows and cannot forget them"
            )


def _layout(features: Any, y: Any, ids: Any, weights: Any) -> Layout:
    """A series keeps its name, so that a table with the user's own columns is a request."""
    taken = set(features)

    def name(cells: Any, usual: str) -> str | None:
        own = getattr(cells, "name", None)
        chosen = own if isinstance(own, str) and own and own not in taken else usual
        while chosen in taken:
            chosen += "_"
        taken.add(chosen)
        return None if cells is None else chosen

    return Layout(features, str(name(y, "y")), name(ids, "id"), name(weights, "weight"))


def _in_order(classes: list[str], adopted: Adopted, estimator: Any) -> list[str]:
    """Puts the classes, as the model spells them, in the estimator's order."""
    try:
        spelt = dict(zip(labels_of(classes, adopted).tolist(), classes, strict=True))
    except ValueError:
        spelt = {}
    if set(spelt) != set(own := estimator.classes_.tolist()):
        raise InputError(
            f"y has the classes {classes[:5]}, but the estimator has "
            f"{list(map(as_text, own[:5]))}; give the rows that it was fitted to"
        )
    return [spelt[label] for label in own]


def _class_weight(estimator: Any, classes: list[str]) -> str | dict[str, float] | None:
    if (given := estimator.class_weight) is None or given == BALANCED:
        return given
    labels = zip(classes, estimator.classes_.tolist(), strict=True)
    weights = {text: float(given[label]) for text, label in labels if label in given}
    if not all(weight > 0 for weight in weights.values()):
        raise InputError("every class_weight must be positive; leave out the rows of such a class")
    return weights


def _start(parts: Parts, prep: Preprocessor) -> Vector:
    """Gives the estimator's coefficients for the raw columns, as the model's parameters."""
    assert (adopted := prep.settings.adopted)
    coefficients = parts.estimator.coef_
    coefficients = coefficients.toarray() if hasattr(coefficients, "toarray") else coefficients
    coefficients = np.atleast_2d(coefficients).astype(float)
    intercepts = np.broadcast_to(np.ravel(parts.estimator.intercept_), len(coefficients))
    if scaler := parts.scaler:
        centre, scale, _ = adopted.moments(prep.tallies)
        own = [(scaler.mean_, centre), (None if scaler.var_ is None else scaler.var_**0.5, scale)]
        allowed = _SAME * (scale + 1e-2 * np.abs(centre))
        if any(a is not None and (np.abs(a - b) > allowed).any() for a, b in own):
            raise InputError(
                "the StandardScaler was not fitted to these rows; give the rows that it was fitted "
                "to, or wrap it in a FrozenEstimator"
            )
        coefficients = coefficients / (scaler.scale_ if scaler.with_std else 1.0)
        intercepts = intercepts - (coefficients @ scaler.mean_ if scaler.with_mean else 0.0)
    return np.column_stack([intercepts, coefficients]).ravel()

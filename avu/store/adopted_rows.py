"""Turns the arrays that scikit-learn takes into a table of an adopted model."""

import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from avu.core.errors import InputError
from avu.store.adopted import Adopted
from avu.tables.table import LazyParts, Table, check_shape, read_columns

VECTORS = "x"
# A sparse matrix is made dense in parts of about 16 MB.
_PART_CELLS = 2**21


class Layout(NamedTuple):
    """The names that a model's table gives to the arrays X, y, ids and sample_weight.

    Attributes:
        features: Each column of X, or only `VECTORS` if the table has X's rows as vectors.
        target, id, weights: The others. The last two may be None.
    """

    features: Sequence[str]
    target: str
    id: str | None
    weights: str | None


def as_table(given: Any, adopted: Adopted, layout: Layout, steps: Sequence[Any]) -> Any:
    """Reads rows as an adopted model's estimator would.

    Args:
        given: X, or a tuple of X and then as many as are needed of y, the IDs and the weights.
            Anything else is a table with the model's own columns, and is given back as it is.
        adopted, layout: The model's.
        steps: The fitted steps of its pipeline that never change, if the caller has them.

    Returns:
        Something that `read_table` takes.

    Raises:
        InputError: If the arrays do not suit the model, or it needs steps that are not at hand.
    """
    is_file = isinstance(given, str | os.PathLike | Table | LazyParts | list)
    if adopted.frozen and adopted.columns and is_file:
        raise InputError(
            f"rows must pass through the pipeline's {adopted.frozen[0]}, so give them as a frame, "
            "in Python, to the model from avu.load(path, model=pipeline)"
        )
    if given is None or isinstance(given, str | os.PathLike | Mapping | Table | LazyParts):
        return given
    if isinstance(given, list) and given and isinstance(given[0], Table | Mapping):
        return given
    if hasattr(given, "columns"):
        names = set(map(str, given.columns))
        if names >= set(layout.features) and not (adopted.frozen and adopted.columns):
            return given
        roles = (given[name] if name in names else None for name in layout[1:])
        given = given, *roles
    x, *others = given if isinstance(given, tuple) else (given,)
    y, ids, weights, *surplus = others + [None] * (3 - len(others))
    if surplus or weights is not None and not layout.weights:
        raise InputError("this model was adopted without sample_weight, so give (X, y, ids)")
    if y is not None and weights is None and layout.weights:
        raise InputError("this model's rows have weights, so give (X, y, ids, sample_weight)")
    named = zip(layout[1:], (y, ids, weights), strict=True)
    columns = {name: cells for name, cells in named if name and cells is not None}
    return _table(features_of(x, adopted, steps), layout, columns)


def require_steps(adopted: Adopted, steps: Sequence[Any]) -> None:
    """Raises `InputError` if the model's pipeline has frozen steps, and they are not at hand."""
    if len(steps) != len(adopted.frozen):
        raise InputError(
            f"a model file cannot hold the pipeline's {adopted.frozen[0]}; "
            "open it with avu.load(path, model=pipeline)"
        )


def features_of(x: Any, adopted: Adopted, steps: Sequence[Any]) -> Any:
    """Gives what the pipeline's scaler or estimator reads, as a matrix or a frame."""
    if adopted.columns and hasattr(x, "columns"):
        if lacking := [name for name in adopted.columns if name not in x.columns]:
            raise InputError(f"X has no column {lacking[0]!r}, which the estimator was fitted with")
        x = x[list(adopted.columns)]
    require_steps(adopted, steps)
    if not steps:
        return x if hasattr(x, "shape") else np.asarray(x)
    # A step's last digits depend on which rows it is given together, and a row is known by its
    # digits. So the steps run in float64, and what they give is rounded to float32.
    x = x.astype(float) if getattr(x, "dtype", None) == np.float32 else x
    try:
        for step in steps:
            x = step.transform(x)
    except (TypeError, ValueError) as error:
        raise InputError(f"the pipeline's {type(step).__name__} refuses X: {error}") from error
    return x.astype(np.float32) if hasattr(x, "toarray") else np.asarray(x, np.float32)


def _table(x: Any, layout: Layout, columns: dict[str, Any]) -> Any:
    named = list(layout.features) != [VECTORS]
    if len(x.shape) != 2 or named and x.shape[1] != len(layout.features):
        raise InputError(f"X has the shape {x.shape}, which is not a row of features for each row")

    def features(part: Any) -> dict[str, Any]:
        if not named:
            return {VECTORS: part}
        each = (part[name] for name in part.columns) if hasattr(part, "columns") else part.T
        return dict(zip(layout.features, each, strict=True))

    if not hasattr(x, "toarray"):
        return read_columns(features(x) | columns)
    x, size = x.tocsr(), max(1, _PART_CELLS // x.shape[1])
    rest = read_columns({"the matrix": np.arange(x.shape[0]), **columns})

    def dense(rows: slice) -> Table:
        part = rest.take(rows)
        check_shape(len(part), x.shape[1])
        own = {name: part.columns[name] for name in columns}
        return replace(part, columns=features(x[rows].toarray()) | own)

    def produce() -> Iterator[Table]:
        return (dense(slice(start, start + size)) for start in range(0, len(rest) or 1, size))

    return LazyParts(produce, lambda: dense(slice(None)))

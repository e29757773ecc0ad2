"""What each column of a table means, and the rows of numbers that follow from that."""

import warnings
from dataclasses import dataclass, replace

import numpy as np

from avu.errors import AvuWarning, InputError
from avu.models.base import Model
from avu.tables.limits import MAX_CELLS, MAX_CLASSES, MAX_LEVELS, MAX_PARAMETERS, check_limit
from avu.tables.numbers import missing_cells, read_numbers
from avu.tables.table import Column, Table, text_column
from avu.values.rows import ABSENT, Rows

MISSING_LEVEL = "(missing)"


@dataclass(frozen=True)
class Schema:
    """`features` maps a column to its sorted levels, or to None if it is numeric."""

    target: str
    features: dict[str, list[str] | None]
    classes: list[str] | None = None
    numeric_target: bool = True
    id: str | None = None
    offset: str | None = None
    missing: str = "refuse"

    @property
    def terms(self) -> list[tuple[str, str | None]]:
        """The column and level behind each column of the design matrix, after the intercept."""
        terms: list[tuple[str, str | None]] = []
        for name, levels in self.features.items():
            terms += [(name, None)] if levels is None else [(name, level) for level in levels]
        return terms

    def parameter_names(self, model: Model) -> list[str]:
        names = [
            "intercept",
            *(name if level is None else f"{name}={level}" for name, level in self.terms),
        ]
        return model.parameter_names(names, self.classes or [])

    def first_gap(self, table: Table, with_target: bool = True) -> str | None:
        """Where the first missing cell is, of those that the model needs."""
        gaps = self._gaps(table, with_target)
        firsts = [(int(mask.argmax()), name) for name, mask in gaps.items() if mask.any()]
        return table.where(*min(firsts)) if firsts else None

    def complete_rows(self, table: Table, with_target: bool = True) -> Table:
        """Apply the policy for missing cells. Rows are dropped only on request, and counted."""
        if not (place := self.first_gap(table, with_target)):
            return table
        if self.missing != "drop" or not with_target:
            raise InputError(
                f"{place}: the value is missing (empty, NaN, NA or ?); fill it in, or fit with "
                "--missing drop, or with --missing level for a text column"
            )
        incomplete = np.any(list(self._gaps(table, with_target).values()), axis=0)
        message = f"left out {incomplete.sum()} rows with missing cells; the first is {place}"
        warnings.warn(message, AvuWarning, stacklevel=2)
        return table.take(np.flatnonzero(~incomplete))

    def design(self, table: Table, unknown: str = "is not a level that the model has") -> Rows:
        """Features and offsets in raw units. The targets are left at zero."""
        blocks = [np.ones((len(table), 1))]
        for name, levels in self.features.items():
            if levels is None:
                blocks.append(self._numbers(table, name)[:, None])
            else:
                codes = _codes(table, name, levels_of(table, name), levels, unknown)
                blocks.append(codes[:, None] == np.arange(len(levels)))
        offset = read_numbers(table, self.offset) if self.offset else None
        return Rows.of(np.concatenate(blocks, axis=1), np.zeros(len(table)), offset)

    def encode(
        self, table: Table, model: Model, unknown: str = "is not a level that the model has"
    ) -> Rows:
        rows = self.design(table, unknown)
        if self.classes is not None:
            y = _codes(table, self.target, self._labels(table), self.classes, unknown)
            return rows._replace(y=y.astype(np.float64))
        y = self._numbers(table, self.target)
        if model.target == "count" and len(bad := np.flatnonzero((y < 0) | (y != np.rint(y)))):
            raise InputError(
                f"{table.where(bad[0], self.target)}: {y[bad[0]]:g} is not a count; "
                "try --model linear"
            )
        return rows._replace(y=y)

    def ids(self, table: Table) -> Column | None:
        """IDs are text, so that 007, 7 and NA stay distinct."""
        if self.id is None:
            return None
        values, ids = table.column(self.id), table.text(self.id)
        if len(empty := np.flatnonzero(ids == "")):
            raise InputError(
                f"{table.where(empty[0], self.id)}: the ID is empty; every row needs one"
            )
        if values.dtype.kind == "f" and len(large := np.flatnonzero(np.abs(values) >= 2**53)):
            raise InputError(
                f"{table.where(large[0], self.id)}: this ID was rounded to a float; "
                "read IDs as text"
            )
        return ids

    def with_levels_of(self, table: Table, model: Model | None) -> "Schema":
        """The same columns, with the levels and classes that this table holds.

        `model` is None for a NumPyro function, whose parameters do not follow from the columns.
        """
        if not len(table):
            raise InputError("the table has no rows to fit")
        features = dict(self.features)
        for name in (name for name, levels in features.items() if levels is not None):
            features[name] = levels = sorted(set(levels_of(table, name)))
            check_limit(
                len(levels),
                MAX_LEVELS,
                f"levels in column {name!r}",
                "name it with --id, or leave it out",
            )
        schema = replace(self, features=features, classes=self._classes(table, model))
        n_columns = 1 + len(schema.terms)
        size = schema.sized(model).n_parameters(n_columns) if model else 0
        check_limit(size, MAX_PARAMETERS, "parameters", "choose fewer columns with --features")
        check_limit(
            len(table) * n_columns,
            MAX_CELLS,
            "encoded cells",
            "choose fewer columns with --features",
        )
        names = schema.parameter_names(schema.sized(model)) if model else []
        if len(set(names)) < len(names):
            twice = next(name for name in names if names.count(name) > 1)
            raise InputError(f"two parameters would be named {twice!r}; rename that column")
        return schema

    def sized(self, model: Model) -> Model:
        return model.with_classes(len(self.classes)) if self.classes else model

    def _gaps(self, table: Table, with_target: bool) -> dict[str, Column]:
        names = [*self.features, *filter(None, [self.offset, self.target if with_target else None])]
        if self.missing == "keep":
            names = [name for name in names if name == self.target and not self.numeric_target]
        if self.missing == "level":
            names = [name for name in names if self.features.get(name) is None]
        return {name: missing_cells(table.column(name)) for name in names}

    def _numbers(self, table: Table, name: str) -> Column:
        if self.missing != "keep":
            return read_numbers(table, name)
        values = np.full(len(table), ABSENT)
        present = np.flatnonzero(~missing_cells(table.column(name)))
        values[present] = read_numbers(table.take(present), name)
        return values

    def _labels(self, table: Table) -> Column:
        if self.numeric_target:
            return text_column(read_numbers(table, self.target).tolist())
        return table.text(self.target)

    def _classes(self, table: Table, model: Model | None) -> list[str] | None:
        if self.numeric_target if model is None else model.target not in ("binary", "classes"):
            return None
        classes = sorted(set(self._labels(table)), key=float if self.numeric_target else str)
        if len(classes) < 2:
            raise InputError(
                f"the target {self.target!r} has only the class {classes[0]!r}; a fit needs two"
            )
        if model and model.target == "binary" and len(classes) > 2:
            raise InputError(
                f"the target {self.target!r} has {len(classes)} values, starting {classes[:4]}, "
                "but the "
                f"{model.name} model needs two; choose softmax, poisson or linear"
            )
        check_limit(
            len(classes), MAX_CLASSES, "classes", "for a numeric target choose linear or poisson"
        )
        return classes


def levels_of(table: Table, name: str) -> Column:
    text = table.text(name)
    return np.where(missing_cells(text), MISSING_LEVEL, text)


def _codes(table: Table, name: str, cells: Column, known: list[str], unknown: str) -> Column:
    position = {level: i for i, level in enumerate(known)}
    codes = np.fromiter((position.get(cell, -1) for cell in cells), int, len(cells))
    if len(bad := np.flatnonzero(codes < 0)):
        raise InputError(f"{table.where(bad[0], name)}: {cells[bad[0]][:40]!r} {unknown}")
    return codes

"""What each column of a table means, and the rows of numbers that follow from that."""

from __future__ import annotations

import functools
import warnings
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

import numpy as np

from avu.core.rows import ABSENT, Rows
from avu.errors import AvuWarning, InputError
from avu.tables.numbers import missing_cells, read_numbers, too_large
from avu.tables.table import (
    MAX_CLASSES,
    MAX_LEVELS,
    MAX_MAGNITUDE,
    MAX_PARAMETERS,
    Column,
    Table,
    check_limit,
    each_part,
    text_column,
    unique_names,
)

if TYPE_CHECKING:
    from avu.models.model import Model

MISSING_LEVEL = "(missing)"
_UNKNOWN = "is not a level that the model has"


@dataclass(frozen=True)
class Schema:
    """`features` maps a column to its sorted levels, or to None if it is numeric.

    `widths` has the numeric features that hold a vector in each row. Those in `coded` get one
    column of codes, in place of an indicator for each level.
    """

    target: str
    features: dict[str, list[str] | None]
    classes: list[str] | None = None
    numeric_target: bool = True
    id: str | None = None
    offset: str | None = None
    missing: str = "refuse"
    trials: str | None = None
    widths: dict[str, int] = field(default_factory=dict)
    coded: Sequence[str] = ()

    @functools.cached_property
    def terms(self) -> list[tuple[str, str | None]]:
        """The column and level behind each column of the design matrix, after the intercept."""
        terms: list[tuple[str, str | None]] = []
        for name, levels in self.features.items():
            if name in self.widths:
                terms += [(f"{name}[{i}]", None) for i in range(self.widths[name])]
            elif levels is None or name in self.coded:
                terms.append((name, None))
            else:
                terms += [(name, level) for level in levels]
        return terms

    @functools.cached_property
    def spans(self) -> dict[str, tuple[int, int]]:
        """Where each feature starts and stops in the design matrix."""
        spans, start = {}, 1
        for name, levels in self.features.items():
            width = 1 if levels is None or name in self.coded else len(levels)
            spans[name] = start, (start := start + self.widths.get(name, width))
        return spans

    @property
    def n_columns(self) -> int:
        return 1 + len(self.terms)

    @functools.cached_property
    def indicators(self) -> Column:
        """Which columns of the design matrix are the intercept or a level."""
        return np.array([True, *(level is not None for _, level in self.terms)])

    def parameter_names(self, model: Model) -> list[str]:
        names = [name if level is None else f"{name}={level}" for name, level in self.terms]
        return model.parameter_names(["intercept", *names], self.classes or [])

    def modelled_class(self, model: Model) -> str | None:
        """The class whose probability is modelled, unless each class has its own."""
        classes = self.classes or []
        return classes[1] if len(classes) == 2 and model.target != "classes" else None

    def first_gap(self, table: Table, with_target: bool = True) -> str | None:
        """Where the first missing cell is, of those that the model needs."""
        gaps = self._gaps(table, with_target)
        if not any(map(np.count_nonzero, gaps.values())):
            return None
        return table.where(*min((int(at.argmax()), name) for name, at in gaps.items() if at.any()))

    def complete_rows(self, table: Table, with_target: bool = True) -> Table:
        """Apply the policy for missing cells. Rows are dropped only on request, and counted."""
        (complete,) = self.complete_parts([table], with_target)
        return complete

    def complete_parts(self, parts: Iterable[Table], with_target: bool = True) -> Iterable[Table]:
        if not (place := next(filter(None, (self.first_gap(t, with_target) for t in parts)), None)):
            return parts
        if self.missing != "drop" or not with_target:
            raise InputError(
                f"{place}: the value is missing (empty, NaN, NA or ?); fill it in, remove the row "
                "if it holds totals or units, leave the column out with --features, or fit with "
                "--missing drop, or with --missing level for a text column"
            )

        def incomplete(table: Table) -> Column:
            return np.any(list(self._gaps(table, with_target).values()), axis=0)

        count, by_column = 0, Counter[str]()
        for table in parts:
            count += int(incomplete(table).sum())
            by_column.update({k: int(at.sum()) for k, at in self._gaps(table, with_target).items()})
        ((worst, most),) = by_column.most_common(1)
        message = (
            f"left out {count} rows with missing cells; the first is {place}. "
            f"Column {worst!r} has the most gaps, {most}"
        )
        warnings.warn(message, AvuWarning, stacklevel=2)
        return each_part(lambda table: table.take(np.flatnonzero(~incomplete(table))), parts)

    def design(self, table: Table, unknown: str | None = _UNKNOWN) -> Rows:
        """Features and offsets in raw units. The targets are left at zero.

        `unknown` ends the error for a level that is not known. With None, it has the code -1.
        """
        x = np.empty((len(table), self.n_columns), order="C" if self.widths else "F")
        x[:, 0], start = 1.0, 1
        for name, levels in self.features.items():
            if name in self.widths:
                block = table.vectors(name, self.widths[name])
            elif levels is not None:
                codes = _codes(table, name, levels_of(table, name), levels, unknown)
                block = (
                    codes[:, None]
                    if name in self.coded
                    else codes[:, None] == np.arange(len(levels))
                )
            elif (cells := table.column(name)).dtype == object or self.missing == "keep":
                block = self.numbers(table, name)[:, None]
            else:
                block = cells[:, None]
            x[:, start : (start := start + block.shape[1])] = block
        if len(x) and not max(x.max(), -x.min()) < MAX_MAGNITUDE:
            row, column = np.argwhere(~(np.abs(x) < MAX_MAGNITUDE))[0]
            raise too_large(table.where(row, self.terms[column - 1][0]), x[row, column])
        offset = read_numbers(table, self.offset) if self.offset else None
        return Rows.of(x, np.zeros(len(table)), offset)

    def encode(self, table: Table, model: Model, unknown: str = _UNKNOWN) -> Rows:
        rows = self.design(table, unknown)
        if self.classes is not None:
            labels, places = self._labels(table)
            y = _codes(table, self.target, labels, self.classes, unknown, places)
            return rows._replace(y=y.astype(np.float64))
        y = self.numbers(table, self.target)
        trials = read_numbers(table, self.trials) if self.trials else None

        def refuse(name: str, values: Column, wrong: Column, reason: str) -> None:
            if len(bad := np.flatnonzero(wrong)):
                raise InputError(f"{table.where(bad[0], name)}: {values[bad[0]]:g} {reason}")

        if model.target == "count":
            remedy = "give the number of successes" if self.trials else "try --model linear"
            refuse(self.target, y, (y < 0) | (y != np.rint(y)), f"is not a count; {remedy}")
        if model.target == "positive":
            refuse(self.target, y, y <= 0, f"is not positive, as the {model.name} model needs")
        if self.trials and trials is not None:
            refuse(self.trials, trials, (trials < 0) | (trials != np.rint(trials)), "is no count")
            refuse(self.target, y, y > trials, f"is more than the trials in {self.trials!r}")
        return rows._replace(y=y, known=trials)

    def numbers(self, table: Table, name: str) -> Column:
        if self.missing != "keep":
            return read_numbers(table, name)
        values = np.full(len(table), ABSENT)
        present = np.flatnonzero(~missing_cells(table.column(name)))
        values[present] = read_numbers(table.take(present), name)
        return values

    def ids(self, table: Table) -> Column | None:
        """IDs are text, so that 007, 7 and NA stay distinct."""
        if self.id is None:
            return None
        values, ids = table.column(self.id), table.text(self.id)
        if len(empty := np.flatnonzero(ids == "")):
            place = table.where(empty[0], self.id)
            raise InputError(f"{place}: the ID is empty; every row needs one")
        if values.dtype.kind == "f" and len(large := np.flatnonzero(np.abs(values) >= 2**53)):
            place = table.where(large[0], self.id)
            raise InputError(f"{place}: this ID was rounded to a float; read IDs as text")
        return ids

    def with_levels_of(self, parts: Iterable[Table], model: Model | None) -> Schema:
        """The same columns, with the levels and classes that this table holds.

        Classes that the schema already lists keep their order.
        `model` is None for a NumPyro function, whose parameters do not follow from the columns.
        """
        found = {name: set[str]() for name, levels in self.features.items() if levels is not None}
        classified = model.target in ("binary", "classes") if model else not self.numeric_target
        labels, n_rows = set[str](), 0
        for table in parts:
            n_rows += len(table)
            for name, seen in found.items():
                seen.update(levels_of(table, name))
                remedy = "name it with --id, or leave it out"
                most = MAX_PARAMETERS if name in self.coded else MAX_LEVELS
                check_limit(len(seen), most, f"levels in column {name!r}", remedy)
            if classified and len(labels) <= MAX_CLASSES:
                labels.update(self._labels(table)[0])
        if not n_rows:
            raise InputError("the table has no rows to fit")
        schema = replace(
            self,
            features=self.features | {name: sorted(map(str, found[name])) for name in found},
            classes=self._classes(labels, model) if classified else None,
        )
        names = schema.parameter_names(schema.sized(model)) if model else []
        unique_names(names, "parameters would be", "that column")
        return schema

    def sized(self, model: Model) -> Model:
        """The model for these classes, or for these trials."""
        if self.trials and model.target == "binary":
            return model.with_trials()
        return model.with_classes(len(self.classes)) if self.classes else model

    def _gaps(self, table: Table, with_target: bool) -> dict[str, Column]:
        outcome = (self.target, self.trials) if with_target else ()
        names = [*self.features, *filter(None, [self.offset, *outcome])]
        if self.missing == "keep":
            names = [name for name in names if name == self.target and not self.numeric_target]
        if self.missing == "level":
            names = [name for name in names if self.features.get(name) is None]
        return {
            name: np.isnan(table.vectors(name, self.widths[name])).any(1)
            if name in self.widths
            else missing_cells(table.column(name))
            for name in names
        }

    def _labels(self, table: Table) -> tuple[Column, Any]:
        """Labels as text, and which of them each row has. Each number is spelt only once."""
        if not self.numeric_target:
            return table.text(self.target), slice(None)
        numbers = read_numbers(table, self.target)
        distinct = np.unique(numbers)
        return text_column(distinct.tolist()), distinct.searchsorted(numbers)

    def _classes(self, labels: set[str], model: Model | None) -> list[str]:
        classes = [label for label in dict.fromkeys(self.classes or []) if label in labels]
        others = sorted(map(str, labels.difference(classes)))
        classes += sorted(others, key=float if self.numeric_target else str.casefold)
        if len(classes) < 2:
            raise InputError(
                f"the target {self.target!r} has only the class {classes[0]!r}; a fit needs two"
            )
        if model and model.target == "binary" and len(classes) > 2:
            raise InputError(
                f"the target {self.target!r} has {len(classes)} values, starting {classes[:4]}, "
                f"but the {model.name} model needs two; choose softmax, poisson or linear, "
                "or name the trials of a count"
            )
        remedy = "for a numeric target choose linear or poisson"
        check_limit(len(classes), MAX_CLASSES, "classes", remedy)
        return classes


def levels_of(table: Table, name: str) -> Column:
    text = table.text(name)
    return np.where(missing_cells(text), MISSING_LEVEL, text)


def _codes(
    table: Table,
    name: str,
    cells: Column,
    known: list[str],
    unknown: str | None,
    places: Any = slice(None),
) -> Column:
    position = {level: i for i, level in enumerate(known)}
    codes = np.fromiter((position.get(cell, -1) for cell in cells), int, len(cells))[places]
    if unknown and len(bad := np.flatnonzero(codes < 0)):
        raise InputError(f"{table.where(bad[0], name)}: {cells[places][bad[0]][:40]!r} {unknown}")
    return codes

"""Working out a schema from a table and the user's choices."""

from __future__ import annotations

import re
import unicodedata
import warnings
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from avu.errors import AvuWarning, InputError
from avu.tables.doubts import check_codes, check_offset, check_totals
from avu.tables.numbers import is_numeric, parse_numbers
from avu.tables.schema import Schema, levels_of
from avu.tables.table import Table, as_text

if TYPE_CHECKING:
    from avu.models.model import Model

MISSING_POLICIES = ("refuse", "drop", "level", "keep")
# Chosen by hand: so many levels such as "39 mm", or so many that hardly repeat, raise no doubt.
_FEW_WITH_UNITS, _FEW_UNIQUE = 5, 20
_WITH_UNIT = re.compile(r"[-+]?\d[\d.,]*\s*[^\d\s]+")


@dataclass(frozen=True)
class Roles:
    """What the user says about the columns. Those in `reserved` are not features by default."""

    target: str
    id: str | None = None
    offset: str | None = None
    features: Sequence[str] | None = None
    categorical: Sequence[str] = ()
    missing: str = "refuse"
    reserved: Sequence[str] = ()

    def __post_init__(self) -> None:
        if self.missing not in MISSING_POLICIES:
            choices = ", ".join(MISSING_POLICIES)
            raise InputError(f"missing must be one of {choices}, not {self.missing!r}")
        if isinstance(self.features, str) or isinstance(self.categorical, str):
            raise InputError(
                "features and categorical are lists of column names, not single strings"
            )

    @property
    def taken(self) -> list[str]:
        roles = (self.target, self.id, self.offset, *self.reserved)
        return [name for name in roles if name is not None]

    def resolved(self, table: Table) -> Roles:
        """With each name spelt as the table spells it."""

        def spelt(name: str) -> str:
            return table.resolve(as_text(name))

        return Roles(
            spelt(self.target),
            None if self.id is None else spelt(self.id),
            None if self.offset is None else spelt(self.offset),
            None if self.features is None else list(map(spelt, self.features)),
            list(map(spelt, self.categorical)),
            self.missing,
            list(map(spelt, self.reserved)),
        )


def infer_schema(
    parts: Iterable[Table], model: Model, roles: Roles
) -> tuple[Schema, Iterable[Table]]:
    """The schema of a built-in model, and the rows of the table that it covers."""
    if roles.offset is not None and model.target != "count" and model.packaged:
        raise InputError(f"an offset belongs to the poisson model, not to {model.name}")
    if roles.missing == "keep":
        raise InputError("only a NumPyro model, which can mask them, can keep missing cells")
    table = next(iter(parts))
    roles = roles.resolved(table)
    single = replace(roles, reserved=()).taken
    chosen = [name for name in table.columns if name not in roles.taken]
    chosen = chosen if roles.features is None else list(roles.features)
    if clash := [name for name in single if (single + chosen).count(name) > 1]:
        raise InputError(f"column {clash[0]!r} can be only one of target, ID, offset and feature")
    return infer_columns(parts, model, roles, [name for name in table.columns if name in chosen])


def infer_columns(
    parts: Iterable[Table], model: Model | None, roles: Roles, columns: list[str]
) -> tuple[Schema, Iterable[Table]]:
    """With no `model`, a function has named the columns, and a text target has classes."""
    target, table = roles.target, next(iter(parts))
    if "" in roles.taken + columns:
        raise InputError(
            "a column has no name, as a saved index does; name it, "
            "or choose columns with --features"
        )
    textual = {*roles.categorical, *table.categorical}
    kinds: dict[str, list[str] | None] = {
        name: [] if name in textual or not is_numeric(table.column(name)) else None
        for name in columns
    }
    numeric_target = target not in roles.categorical and is_numeric(table.column(target))
    declared = table.declared_order(target)
    order = [as_text(x) for x in (parse_numbers(declared, ".") if numeric_target else declared)]
    schema = Schema(target, kinds, order, numeric_target, roles.id, roles.offset, roles.missing)
    parts = schema.complete_parts(parts)
    check_totals(parts, schema)
    schema = schema.with_levels_of(parts, model)
    for name, levels in {**schema.features, target: schema.classes}.items():
        if levels and name not in textual:
            _require_categories(parts, name, levels, may_be_unique=model is None)
        elif levels is None and name not in roles.taken:
            check_codes(table, name)
    if schema.offset and model and model.target == "count":
        check_offset(next(filter(len, parts)), schema)
    return schema, parts


def _require_categories(
    parts: Iterable[Table], name: str, levels: list[str], may_be_unique: bool
) -> None:
    """Refuse text that is more likely an ID, or one category typed in two ways."""
    many = len(levels) > _FEW_UNIQUE and not may_be_unique
    if many and len(levels) > (n := sum(map(len, parts))) / 2:
        raise InputError(
            f"column {name!r} has {len(levels)} different texts in {n} rows, like an ID "
            "or a date; name it with --id or --categorical, or leave it out with --features"
        )
    if len(levels) > _FEW_WITH_UNITS and all(map(_WITH_UNIT.fullmatch, levels)):
        message = (
            f"column {name!r} holds numbers with a unit, such as {levels[0]!r}, and is fitted as "
            f"{len(levels)} categories; remove the unit, or confirm that with --categorical"
        )
        warnings.warn(message, AvuWarning, stacklevel=2)
    spellings: dict[str, str] = {}
    for level in levels:
        plain = "".join(unicodedata.normalize("NFKC", level).casefold().split()).rstrip(".")
        if (other := spellings.setdefault(plain, level)) != level:
            table = next(part for part in parts if level in levels_of(part, name))
            row = int((levels_of(table, name) == level).argmax())
            raise InputError(
                f"{table.where(row, name)}: {level!r} is nearly {other!r}; spell them alike, "
                "or keep them apart with --categorical"
            )

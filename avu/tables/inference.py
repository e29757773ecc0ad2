"""Working out a schema from a table and the user's choices."""

import unicodedata
from collections.abc import Sequence

from avu.errors import InputError
from avu.models.base import Model
from avu.tables.numbers import is_numeric
from avu.tables.schema import Schema, levels_of
from avu.tables.table import Table, as_text

MISSING_POLICIES = ("refuse", "drop", "level")


def infer_schema(
    table: Table,
    model: Model,
    target: str,
    id: str | None = None,
    offset: str | None = None,
    features: Sequence[str] | None = None,
    categorical: Sequence[str] = (),
    missing: str = "refuse",
) -> tuple[Schema, Table]:
    """The schema, and the rows of the table that it covers."""
    if missing not in MISSING_POLICIES:
        raise InputError(f"missing must be one of {', '.join(MISSING_POLICIES)}, not {missing!r}")
    if isinstance(features, str) or isinstance(categorical, str):
        raise InputError("features and categorical are lists of column names, not single strings")
    if offset is not None and model.target != "count":
        raise InputError(f"an offset belongs to the poisson model, not to {model.name}")

    def resolve(name: str) -> str:
        return table.resolve(as_text(name))

    target = resolve(target)
    id, offset = (None if name is None else resolve(name) for name in (id, offset))
    roles = [name for name in (target, id, offset) if name is not None]
    chosen = [name for name in table.columns if name not in roles]
    chosen = chosen if features is None else list(map(resolve, features))
    if clash := [name for name in roles if (roles + chosen).count(name) > 1]:
        raise InputError(f"column {clash[0]!r} can be only one of target, ID, offset and feature")
    if "" in roles + chosen:
        raise InputError(
            "a column has no name, as a saved index does; name it, "
            "or choose columns with --features"
        )

    declared = set(map(resolve, categorical))
    textual = {*declared, *table.categorical}
    kinds: dict[str, list[str] | None] = {
        name: [] if name in textual or not is_numeric(values) else None
        for name, values in table.columns.items()
        if name in chosen
    }
    numeric_target = target not in declared and is_numeric(table.column(target))
    schema = Schema(target, kinds, None, numeric_target, id, offset, missing)
    table = schema.complete_rows(table)
    schema = schema.with_levels_of(table, model)
    for name, levels in {**schema.features, target: schema.classes}.items():
        if levels and name not in textual:
            _require_categories(table, name, levels)
    return schema, table


def _require_categories(table: Table, name: str, levels: list[str]) -> None:
    """Refuse text that is more likely an ID, or one category typed in two ways."""
    if len(levels) > max(20, len(table) / 2):
        raise InputError(
            f"column {name!r} has {len(levels)} different texts in {len(table)} rows, like an ID "
            "or a date; name it with --id or --categorical, or leave it out with --features"
        )
    spellings: dict[str, str] = {}
    for level in levels:
        plain = "".join(unicodedata.normalize("NFKC", level).casefold().split()).rstrip(".")
        if (other := spellings.setdefault(plain, level)) != level:
            row = int((levels_of(table, name) == level).argmax())
            raise InputError(
                f"{table.where(row, name)}: {level!r} is nearly {other!r}; spell them alike, "
                "or keep them apart with --categorical"
            )

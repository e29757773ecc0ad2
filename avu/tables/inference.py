"""Infers a schema from a table and the user's choices, and flags what looks like a mistake."""

from __future__ import annotations

import re
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import numpy as np

from avu.core.errors import InputError, warn
from avu.tables.cells import RULES, TypedNumber, as_text, text_column
from avu.tables.expressions import Types, kind_of, with_factors
from avu.tables.formula import Formula
from avu.tables.identity import mixes_tails
from avu.tables.levels import levels_of, names_no_level
from avu.tables.numbers import is_numeric, missing_cells, parse_numbers, read_numbers
from avu.tables.schema import Schema
from avu.tables.table import Table, TableParts, each_part

if TYPE_CHECKING:
    from avu.models.family import Family

MISSING_POLICIES = ("refuse", "drop", "indicator", "level", "keep")
# Chosen by hand: so many levels such as "39 mm", or so many that hardly repeat, raise no doubt.
_FEW_WITH_UNITS, _FEW_UNIQUE = 5, 20
_WITH_UNIT = re.compile(r"[-+]?\d[\d.,]*\s*[^\d\s]+")
# What spreadsheets and pivot tables call a row that summarises others, in several languages.
_SUMMARY = re.compile(
    r"((.+ )?(sub-?)?total[es]?|totaal|sum|summe|gesamt\w*|all|mean|average|median)( ?[:(].*)?",
    re.IGNORECASE,
)
# Chosen: a footer's length, how far rounding for display moves a total, and how many terms of a
# like size make a sum unlikely to be chance.
_FOOTER_ROWS, _ROUNDING, _TERMS = 3, 1e-3, 5
# e^40 is 2e17, more than any exposure. A log likelihood ratio of 3 is odds of 20 to 1.
_MAX_LOG_EXPOSURE, _EVIDENCE = 40, 3


@dataclass(frozen=True)
class Roles:
    """What the user says about a table's columns.

    The fields are the arguments of `fit` with the same names, apart from `reserved`. That lists
    columns with another use, such as cross-validation's groups, which are not features by default.
    """

    target: str
    id: str | None = None
    offset: str | None = None
    features: Sequence[str] | None = None
    categorical: Sequence[str] = ()
    missing: str = "refuse"
    reserved: Sequence[str] = ()
    trials: str | None = None
    weights: str | None = None
    positive: Any = None
    formula: str | None = None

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
        """The columns that have a role other than feature, with the target first."""
        roles = (self.target, self.id, self.offset, self.trials, self.weights, *self.reserved)
        return [name for name in roles if name is not None]

    def resolved(self, table: Table) -> Roles:
        """Spells each name as the table does, or raises `InputError` if it has no such column."""

        def spelt(name: str) -> str:
            return table.resolve(as_text(name))

        single = {role: getattr(self, role) for role in ("id", "offset", "trials", "weights")}
        return replace(
            self,
            target=spelt(self.target),
            features=None if self.features is None else list(map(spelt, self.features)),
            categorical=list(map(spelt, self.categorical)),
            reserved=list(map(spelt, self.reserved)),
            **{role: spelt(name) for role, name in single.items() if name is not None},
        )


def infer_schema(parts: TableParts, model: Family, roles: Roles) -> tuple[Schema, TableParts]:
    """Infers the schema for a model with a design matrix.

    It parses any formula and settles which columns are features. `infer_columns` does the rest.

    Args:
        parts: The table, in parts that can be read more than once.
        model: The family, which says what kind of target is needed.
        roles: What the user said about the columns.

    Returns:
        The schema, and the rows that it covers, with any columns that the formula computes.

    Raises:
        InputError: If the roles clash, or do not suit the table or the model.
    """
    if roles.offset is not None and model.n_outputs > 1:
        raise InputError(f"the {model.name} model has a predictor for each class, and so no offset")
    model = model if roles.trials is None else model.with_trials()
    if roles.missing == "keep":
        raise InputError("only a NumPyro model, which can mask them, can keep missing cells")
    table, formula = next(iter(parts)).without_flaw(), None
    if roles.formula is not None:
        if roles.target or roles.features is not None:
            raise InputError("a formula names the target and the features, so leave those out")
        others = [table.resolve(as_text(name)) for name in roles.taken[1:]]
        formula = Formula.of(roles.formula, table, others)
        computed, types = formula.computed, Types.of(table, formula.computed)
        parts = each_part(lambda part: with_factors(part, computed, types), parts)
        table = next(iter(parts))
        roles = replace(roles, target=formula.target, features=formula.factors)
    roles = roles.resolved(table)
    single = replace(roles, reserved=()).taken
    chosen = [name for name in table.columns if name not in roles.taken]
    chosen = chosen if roles.features is None else list(roles.features)
    if clash := [name for name in single if (single + chosen).count(name) > 1]:
        raise InputError(
            f"column {clash[0]!r} can be only one of target, ID, offset, trials, weights "
            "and feature"
        )
    columns = [name for name in table.columns if name in chosen]
    return infer_columns(parts, model, roles, columns, formula=formula)


def infer_columns(
    parts: TableParts,
    model: Family | None,
    roles: Roles,
    columns: list[str],
    coded: Sequence[str] = (),
    formula: Formula | None = None,
) -> tuple[Schema, TableParts]:
    """Infers the types and levels of the chosen columns, and checks for likely mistakes.

    Types are judged from the first part of the table, and levels are collected from all of it.

    Args:
        parts: The table, in parts that can be read more than once.
        model: The family, or None for a NumPyro function. A text target then has classes.
        roles: What the user said about the columns, spelt as the table spells them.
        columns: The features, in order.
        coded: Features that, if they are text, become one column of codes and not indicators.
        formula: The parsed formula, if there is one.

    Returns:
        The schema, and the table without the rows that are dropped for missing values or for a
        weight of zero.

    Raises:
        InputError: If a needed value is missing, a text column looks like an ID or has two
            spellings of one level, a row holds totals, or the target does not suit the model.
    """
    target, table = roles.target, next(iter(parts)).without_flaw()
    if "" in roles.taken + columns:
        raise InputError(
            "a column has no name, as a saved index does; name it, "
            "or choose columns with --features"
        )
    textual = {*roles.categorical, *table.categorical}
    widths = {name: width for name in columns if (width := table.width(name))}
    kinds = dict[str, list[str] | None]()
    for name in columns:
        numeric = name not in textual and (name in widths or is_numeric(table.column(name)))
        kinds[name] = None if numeric else []
    numeric_target = target not in roles.categorical and is_numeric(table.column(target))
    declared = table.declared_order(target)
    order = [as_text(x) for x in (parse_numbers(declared, ".") if numeric_target else declared)]
    named = roles.id, roles.offset, roles.missing, roles.trials
    as_codes = tuple(name for name in coded if kinds[name] is not None)
    schema = Schema(target, kinds, order, numeric_target, *named, widths, as_codes, roles.weights)
    schema = _under(formula, schema, table) if formula else schema
    parts = schema.complete_parts(parts)
    schema = replace(schema, rules=RULES, drops_tails=_drops_tails(schema, parts))
    check_totals(parts, schema)
    schema = schema.with_levels_of(parts, model)
    if model and model.ordered and not (numeric_target or order):
        schema = _by_number(schema)
    if roles.positive is not None:
        schema = _with_positive(schema, roles.positive, model)
    for name in schema.computed:
        known = schema.features.get(name) or []
        if names_no_level(name, known):
            raise InputError(f"the formula's {name} names no level; they start {known[:5]}")
    for name, levels in {**schema.features, target: schema.classes}.items():
        if levels and name not in textual:
            _require_categories(parts, name, levels, may_be_unique=model is None)
        elif levels is None and name not in (*roles.taken, *widths):
            check_codes(table, name)
    if schema.offset and model and not schema.trials and model.target in ("count", "positive"):
        check_offset(next(filter(len, parts)), schema)
    return schema, parts


def _drops_tails(schema: Schema, parts: TableParts) -> bool:
    return schema.id is not None and not mixes_tails(parts, schema.id)


def renewed(schema: Schema, parts: TableParts) -> Schema:
    """Updates a model's schema for a refit, which reads its table by the present rules.

    Args:
        schema: The model's. Its levels still have to be found in the table.
        parts: The table.
    """
    parts = each_part(lambda table: table.under(RULES), parts)
    table = next(iter(parts))
    kinds, orders = types = Types.of(table, schema.computed)
    if schema.rules == RULES:
        # A CSV file cannot declare what the fit's frame did. And 7.0 must stay apart from 7 once it
        # is erased, or a replay of that request would erase the other.
        return replace(schema, orders={**schema.orders, **orders})
    schema = _recoded(schema, with_factors(table, schema.computed, types))
    drops_tails = _drops_tails(schema, parts)
    return replace(schema, rules=RULES, drops_tails=drops_tails, kinds=kinds, orders=orders)


def _recoded(schema: Schema, table: Table) -> Schema:
    """Drops the levels that earlier rules gave. By those, `flags & 1` was a category."""
    features: dict[str, list[str] | None] = {a: b and [] for a, b in schema.features.items()}
    for name in features.keys() & schema.computed:
        features[name] = [] if name in table.categorical or kind_of(table, name) else None
    textual = [name for name, own in features.items() if own is not None]
    if textual != [name for name, own in schema.features.items() if own is not None]:
        terms = [[name for name, _ in term] for term in schema.formula or ()]
        schema = replace(schema, formula=Formula(schema.target, terms, []).coded(textual))
    return replace(schema, features=features)


def _under(formula: Formula, schema: Schema, table: Table) -> Schema:
    """Adds a formula to a schema. True and False are then levels, as in statsmodels."""
    if vectors := list(schema.widths):
        raise InputError(f"a formula cannot use the lists of numbers in column {vectors[0]!r}")
    flags = [name for name in schema.features if kind_of(table, name) == "flag"]
    names = [name for name, levels in schema.features.items() if levels is not None] + flags
    features = schema.features | {name: list[str]() for name in names}
    computed, types = tuple(formula.computed), Types.of(table, formula.computed)._asdict()
    terms, schema = formula.coded(names), replace(schema, groups=formula.coded_groups(names))
    return replace(schema, features=features, formula=terms, computed=computed, **types)


def _with_positive(schema: Schema, positive: Any, model: Family | None) -> Schema:
    if not (model and model.target == "binary" and schema.classes):
        raise InputError("--positive chooses one of two classes, for a logistic or probit model")
    label = as_text(positive)
    if schema.numeric_target and label not in schema.classes:
        label = as_text(parse_numbers(text_column([label]), ".")[0])
    if label not in schema.classes:
        raise InputError(f"the positive class must be one of {schema.classes}, not {positive!r}")
    return replace(schema, classes=sorted(schema.classes, key=label.__eq__))


def _by_number(schema: Schema) -> Schema:
    """Sorts classes with no declared order as numbers, and refuses them if they are text."""
    try:
        return replace(schema, classes=sorted(schema.classes or [], key=float))
    except ValueError as error:
        raise InputError(
            f"the classes of {schema.target!r} are text, such as {(schema.classes or [])[:3]}, so "
            "their order is not known; number them, or make the column an ordered categorical"
        ) from error


def _require_categories(
    parts: TableParts, name: str, levels: list[str], may_be_unique: bool
) -> None:
    """Refuses text that is more likely an ID, or one category typed in two ways."""
    many = len(levels) > _FEW_UNIQUE and not may_be_unique
    if many and len(levels) > (n := sum(map(len, parts))) / 2:
        raise InputError(
            f"column {name!r} has {len(levels)} different texts in {n} rows, like an ID "
            "or a date; name it with --id or --categorical, or leave it out with --features"
        )
    if len(levels) > _FEW_WITH_UNITS and all(map(_WITH_UNIT.fullmatch, levels)):
        warn(
            f"column {name!r} holds numbers with a unit, such as {levels[0]!r}, and is fitted as "
            f"{len(levels)} categories; remove the unit, or confirm that with --categorical"
        )
    require_one_spelling(parts, name, levels, "keep them apart with --categorical")


def require_one_spelling(
    parts: TableParts, name: str, levels: Sequence[str], remedy: str, known: Sequence[str] = ()
) -> None:
    """Refuses a level that differs from another only in case, spaces or a final full stop.

    Args:
        parts, name: The table and its column, so that the message can name the row.
        levels: The levels that it holds.
        remedy: The advice that ends the message.
        known: The levels that a model has already. They are compared with, but never refused.
    """
    spellings: dict[str, str] = {}
    for level in (*known, *levels):
        plain = "".join(unicodedata.normalize("NFKC", level).casefold().split()).rstrip(".")
        if (other := spellings.setdefault(plain, level)) != level and level not in known:
            table = next(part for part in parts if level in levels_of(part, name))
            row = int((levels_of(table, name) == level).argmax())
            raise InputError(
                f"{table.where(row, name)}: {level!r} is nearly {other!r}; spell them alike, "
                f"or {remedy}"
            )


def check_totals(parts: TableParts, schema: Schema) -> None:
    """Looks for a row of totals, in the first row and in the last three.

    The signs are a label such as "Total", and a value that is the sum of the rest of its column.
    Either alone may be chance, and gives only a warning.

    Raises:
        InputError: If a row shows both signs.
    """
    names = [name for name, levels in schema.features.items() if levels is None]
    names = [name for name in names if name not in schema.widths]
    names += [schema.target] if schema.numeric_target else []
    sums, squares, ends = 0.0, 0.0, list[tuple[Table, int, np.ndarray]]()
    for table in filter(len, parts):
        columns = [read_numbers(table, name, missing_cells(table.column(name))) for name in names]
        values = np.array(columns).reshape(-1, len(table))
        sums, squares = sums + values.sum(1), squares + (values**2).sum(1)
        rows = [0, *range(len(table))[-_FOOTER_ROWS:]]
        found = [(table, row, values[:, row]) for row in rows]
        ends = [(ends or found)[0], *found[1:]]
    for table, row, own in ends:
        equal = np.abs(sums - 2 * own) < _ROUNDING * np.abs(own)
        signs = [
            f"is labelled {cells[row]!r}"
            for name, cells in table.columns.items()
            if cells.dtype == object
            and _SUMMARY.fullmatch(str(cells[row]))
            and (name == schema.id or np.count_nonzero(cells == cells[row]) == 1)
        ][:1]
        # The ratio of the squares counts the terms. A labelled row needs no such evidence.
        equal &= bool(signs) | (own**2 >= _TERMS * (squares - own**2))
        signs += [f"holds the sum of column {names[i]!r}" for i in np.flatnonzero(equal)[:1]]
        message = f"{table.where(row)} {' and '.join(signs)}, like a totals row"
        if len(signs) == 2:
            raise InputError(f"{message}; remove it, and any subtotals")
        if signs:
            warn(f"{message}, but is fitted as data; remove any totals and subtotals")


def check_offset(table: Table, schema: Schema) -> None:
    """Warns if an offset looks like an exposure whose log was not taken.

    The test is whether the targets y follow the offset x itself much better than they follow
    exp(x). With only an intercept, the Poisson log likelihood ratio is

        sum_i y_i log(p_i / q_i),    p = x / sum(x),    q = softmax(x).

    It is divided by Pearson's dispersion, as in a quasi-likelihood test. An offset above 40 also
    gives the warning.
    """
    x, y = schema.numbers(table, str(schema.offset)), schema.numbers(table, schema.target)
    if x.min() < 0 or not y[x > 0].sum() > 0:
        return
    x, y = x[x > 0], y[x > 0]
    ratio = y @ (np.log(x / x.sum()) - x + np.logaddexp.reduce(x))
    expected = y.sum() * x / x.sum()
    dispersion = max(1, np.mean((y - expected) ** 2 / expected))
    if x.max() > _MAX_LOG_EXPOSURE or ratio > _EVIDENCE * dispersion:
        warn(
            f"the offset {schema.offset!r}, which reaches {x.max():g}, looks like an exposure that "
            "was not logged; an offset must be the natural log of the exposure"
        )


def check_codes(table: Table, name: str) -> None:
    """Warns of a numeric feature that is whole numbers stored as text, as codes often are."""
    cells = table.column(name)
    if not table.typed or cells.dtype != object or TypedNumber in map(type, cells):
        return
    cells = cells[~missing_cells(cells)]
    if len(cells) and all(cell.removeprefix("-").isdecimal() for cell in cells):
        warn(
            f"column {name!r} holds whole numbers as text, such as {cells[0]!r}, and is fitted as "
            "a number; if they are codes, name it in categorical, and otherwise store it as numbers"
        )

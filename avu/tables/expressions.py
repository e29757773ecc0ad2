"""Computing a formula's factors, which become columns of the table.

They are computed from a small set of operations on one row at a time. So a stored formula can run
no code, and no transform can remember a row. Each column has the type that it had at the fit, so
that a row means the same in a frame and in a CSV file.
"""

import ast
import functools
import hashlib
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from avu.core.errors import InputError
from avu.tables.cells import DATE, DURATION, FIRST_RULES, Column, as_text, meaning, text_column
from avu.tables.group_terms import group_codes
from avu.tables.numbers import is_numeric, missing_cells, read_numbers
from avu.tables.splines import Spline
from avu.tables.table import Table

_ORDERINGS: dict[type, Any] = {
    ast.Lt: np.less,
    ast.LtE: np.less_equal,
    ast.Gt: np.greater,
    ast.GtE: np.greater_equal,
}
_OPERATORS: dict[type, Any] = {
    ast.Add: np.add,
    ast.Sub: np.subtract,
    ast.Mult: np.multiply,
    ast.Div: np.divide,
    ast.FloorDiv: np.floor_divide,
    ast.Mod: np.mod,
    ast.Pow: np.power,
    ast.BitAnd: np.bitwise_and,
    ast.BitOr: np.bitwise_or,
    ast.BitXor: np.bitwise_xor,
    ast.LShift: np.left_shift,
    ast.RShift: np.right_shift,
    ast.USub: np.negative,
    ast.UAdd: np.positive,
    ast.Invert: np.invert,
    ast.Eq: np.equal,
    ast.NotEq: np.not_equal,
    **_ORDERINGS,
}
_BY_FIRST_RULES = {ast.BitAnd: np.logical_and, ast.BitOr: np.logical_or, ast.Invert: np.logical_not}
_OF_WHOLE_NUMBERS = (
    *(np.bitwise_and, np.bitwise_or, np.bitwise_xor, np.invert),
    *(np.left_shift, np.right_shift, np.gcd, np.lcm),
)
# Each function of one row, with its number of arguments.
_FUNCTIONS: dict[str, tuple[Any, int]] = {
    name: (function, function.nin)
    for name, function in vars(np).items()
    if isinstance(function, np.ufunc) and function.nout == 1 and not function.signature
} | {"where": (np.where, 3), "clip": (np.clip, 3), "I": (np.asarray, 1)}
_TIMES = ("pd.Timestamp", "pd.Timedelta", "np.datetime64", "np.timedelta64")
_LOCAL_DATE = re.compile(r"\d\d?[./-]\d\d?[./-]\d{2,4}\b.*")


class Types(NamedTuple):
    """What a formula's columns held at the fit.

    Attributes:
        kinds: "text", "flag", "date" or "duration", for each column that does not hold numbers.
        orders: For each declared categorical that is compared by size, a digest of each category,
            in order. They are the column's type, which is the same whichever rows it has.
    """

    kinds: Mapping[str, str]
    orders: Mapping[str, Sequence[str]]

    @classmethod
    def of(cls, table: Table, expressions: Sequence[str]) -> "Types":
        """Records the types of the columns that these expressions compute with."""
        kinds, orders = dict[str, str](), dict[str, list[str]]()
        for node in (without_coding(expression)[0] for expression in expressions):
            if _bare_column(node) or _grouping(node):
                continue
            kinds |= {name: kind for name in columns_in(node) if (kind := kind_of(table, name))}
            for part in ast.walk(node):
                if isinstance(part, ast.Compare) and type(part.ops[0]) in _ORDERINGS:
                    for name in filter(None, map(_column_name, (part.left, *part.comparators))):
                        if (own := table.resolve(name)) in table.categorical:
                            orders[name] = list(map(_digest, table.declared_order(own)))
        return cls(kinds, orders)


def kind_of(table: Table, name: str) -> str | None:
    """Says what a column holds: "flag", "date", "duration" or "text", or None for numbers."""
    cells = table.column(name)
    if cells.dtype != object:
        return "flag" if cells.dtype == bool else None
    found = set(cells[~missing_cells(cells)])
    if found and all(cell.lower() in ("true", "false") for cell in found):
        return "flag"
    if is_numeric(cells):
        return None
    patterns = {"date": DATE, "duration": DURATION}.items()
    return next((kind for kind, own in patterns if all(map(own.fullmatch, found))), "text")


def _digest(category: str) -> str:
    """Hashes a category, so that a model need not keep its name after its last row has gone."""
    return hashlib.sha256(str(meaning(category)).encode(errors="replace")).hexdigest()[:16]


def with_factors(table: Table, expressions: Sequence[str], types: Types) -> Table:
    """Computes a formula's expressions, and adds each to the table as a column.

    Args:
        table: The table.
        expressions: The factors as the formula spells them. Those are the new columns' names.
        types: What the columns held at the fit.

    Returns:
        The wider table. A new cell is missing wherever a cell that it reads is missing.

    Raises:
        InputError: If an expression is not an allowed operation on one row, does not suit its
            columns' types, or gives a number that is not finite.
    """
    columns, categorical = {}, dict(table.categorical)
    for expression in expressions:
        node, reference = without_coding(expression)
        if name := _bare_column(node):
            own = table.resolve(name)
            columns[expression] = table.column(own) if reference is None else table.text(own)
            if reference is not None or own in table.categorical:
                categorical[expression] = table.categorical.get(own)
            continue
        reader = _Reader(table, expression, types, np.zeros(len(table), bool))
        with np.errstate(all="ignore"):
            values = np.broadcast_to(reader.value(node), len(table))
        if reference is None and values.dtype.kind in "mM":
            raise InputError(
                f"the formula's {expression} is a time, and not a number; compare it, or divide a "
                "duration by one such as pd.Timedelta('1D')"
            )
        if reference is not None or values.dtype.kind not in "fiu":
            categorical[expression] = None
            columns[expression] = np.where(reader.gaps, "", text_column(values.tolist()))
            continue
        if len(bad := np.flatnonzero(~np.isfinite(values) & ~reader.gaps)):
            raise InputError(
                f"{table.where(bad[0])}: the formula's {expression} is {values[bad[0]]} there"
            )
        categorical.pop(expression, None)
        columns[expression] = np.where(reader.gaps, np.nan, values)
    return replace(table, columns={**table.columns, **columns}, categorical=categorical)


def reference_of(expression: str) -> str | None:
    """Gives the level that is named in C(column, Treatment(level)), or else None."""
    named = expression.startswith("C(") and "reatment" in expression
    return (without_coding(expression)[1] or None) if named else None


def without_reference(factor: str) -> str:
    """Turns C(column, Treatment(level)) into C(column), and leaves any other factor as it is."""
    return f"C({ast.unparse(without_coding(factor)[0])})" if reference_of(factor) else factor


@functools.lru_cache(maxsize=1024)
def without_coding(expression: str) -> tuple[ast.expr, str | None]:
    """Parses a factor, and takes off any C(...) around it.

    Returns:
        The syntax tree of what is inside, and the reference level. That is "" if C names no level,
        and None if there is no C.

    Raises:
        InputError: If the factor cannot be parsed, or asks for a coding other than treatment.
    """
    quoted = re.sub("`([^`]*)`", lambda name: f"Q({name[1]!r})", expression)
    try:
        node = ast.parse(quoted, mode="eval").body
    except (SyntaxError, ValueError, RecursionError) as error:
        raise InputError(f"cannot read the formula's {expression}") from error
    match node:
        case ast.Call(func=ast.Name(id="C"), args=[inner], keywords=[]):
            return without_coding(ast.unparse(inner))[0], ""
        case ast.Call(func=ast.Name(id="C"), args=[inner, coding], keywords=[]):
            call = coding if isinstance(coding, ast.Call) else ast.Call(coding, [], [])
            given = [*call.args, *(keyword.value for keyword in call.keywords)]
            if ast.unparse(call.func) in ("Treatment", "contr.treatment"):
                with suppress(ValueError, TypeError):
                    return inner, as_text(ast.literal_eval(given[0])) if given else ""
    if quoted.startswith("C("):
        raise InputError(
            f"the formula's {expression} is not a treatment coding; "
            "write C(column) or C(column, Treatment('level'))"
        )
    return node, None


def columns_in(node: ast.AST) -> Iterator[str]:
    """Yields the names of the columns that an expression reads, as it spells them."""
    if name := _column_name(node):
        yield name
    elif not isinstance(node, ast.Attribute):
        for part in node.args if isinstance(node, ast.Call) else ast.iter_child_nodes(node):
            yield from columns_in(part)


def _column_name(node: ast.AST) -> str | None:
    match node:
        case ast.Name(id=name):
            return name
        case ast.Call(func=ast.Name(id="Q"), args=[ast.Constant(value=str() as name)]):
            return name
    return None


def _bare_column(node: ast.expr) -> str | None:
    match node:
        case ast.Call(func=ast.Name(id="I"), args=[inner], keywords=[]):
            return _bare_column(inner)
    return _column_name(node)


def _grouping(node: ast.expr) -> list[str]:
    """Gives the columns of group(...), which is how a `GroupTerm` names its factor."""
    grouping = isinstance(node, ast.Call) and ast.unparse(node.func) == "group"
    return list(columns_in(node)) if grouping else []


def _label(node: ast.expr) -> str | None:
    match node:
        case ast.Constant(str(label)):
            return as_text(label)
    return None


def _is_text(value: Any) -> bool:
    return np.asarray(value).dtype.kind in "OU"


class _Reader(NamedTuple):
    """Computes an expression, and marks in `gaps` the rows that lack a cell which it reads.

    With `wall_clock`, times are read without their zones, as pandas compares them with plain ones.
    """

    table: Table
    expression: str
    types: Types
    gaps: Column
    wall_clock: bool = False

    def value(self, node: ast.expr) -> Any:
        if name := _column_name(node):
            return self._column(name)
        if names := _grouping(node):
            return group_codes(list(map(self._text, names)))
        match node:
            case ast.Subscript(ast.Call() as call, ast.Constant(int(i))) if own := Spline.of(call):
                return self._spline(own, i, self.value(call.args[0]))
            case ast.Call(func=ast.Name(id="offset")):
                raise self._refusal("put it in a column of its own, and name that with --offset")
            case ast.Call(func=ast.Name(id="cbind")):
                raise self._refusal(
                    "put the successes before the ~, and name the trials with --trials"
                )
            case ast.Constant(value=bool() as truth) if self.table.rules > FIRST_RULES:
                return np.bool_(truth)
            case ast.Constant(value=int() | float() as number):
                return np.float64(number)
            case ast.Constant(value=str() as label):
                return as_text(label)
            case ast.Attribute(value=ast.Name(id="np" | "numpy"), attr="pi" | "e" as constant):
                return np.float64(getattr(np, constant))
            case ast.UnaryOp(operator, operand) if type(operator) in _OPERATORS:
                return self._operated(operator, operand)
            case ast.BinOp(left, operator, right) if type(operator) in _OPERATORS:
                return self._operated(operator, left, right)
            case ast.Compare(left, [test], [right]) if type(test) in _OPERATORS:
                sides = self._sides([left, right], by_size=type(test) in _ORDERINGS)
                return self._applied(_OPERATORS[type(test)], sides)
            case ast.Call(func=function) if ast.unparse(function) in _TIMES:
                return self._time(node)
            case ast.Call(func=function, args=arguments, keywords=[]):
                found = _FUNCTIONS.get(re.sub(r"^(np|numpy)\.", "", ast.unparse(function)))
                if found and found[1] == len(arguments):
                    return self._applied(found[0], list(map(self.value, arguments)))
        raise InputError(
            f"the formula's {ast.unparse(node)} is not arithmetic or a NumPy function of one row. "
            "A transform that learns from the rows, as center, scale and poly do, would "
            "remember erased ones; write its constants out, as in I((age - 40) ** 2)"
        )

    def _spline(self, spline: Spline, index: int, values: Any) -> Column:
        values = np.broadcast_to(values, len(self.table))
        if values.dtype.kind not in "fiub" or index >= spline.size:
            raise self._refusal("it needs numbers")
        if len(bad := np.flatnonzero((values < spline.knots[0]) | (values > spline.knots[-1]))):
            raise self._refusal(f"{self.table.where(bad[0])} has {values[bad[0]]:g}, past a bound")
        return spline.column(index, values)

    def _operated(self, operator: ast.AST, *operands: ast.expr) -> Any:
        earlier = _BY_FIRST_RULES if self.table.rules == FIRST_RULES else {}
        function = (_OPERATORS | earlier)[type(operator)]
        return self._applied(function, list(map(self.value, operands)))

    def _refusal(self, cause: str) -> InputError:
        return InputError(f"cannot compute the formula's {self.expression}: {cause}")

    def _applied(self, function: Any, values: list[Any]) -> Any:
        texts = set(map(_is_text, values[function is np.where :]))
        if len(texts) > 1:
            raise self._refusal("it needs numbers where it has text")
        if function in _OF_WHOLE_NUMBERS:
            values = list(map(self._whole, values))
        try:
            return function(*values)
        except (TypeError, ValueError, AttributeError) as error:
            cause = "it needs numbers" if True in texts else "its types do not go together"
            raise self._refusal(cause) from error

    def _whole(self, value: Any) -> Any:
        if np.asarray(value).dtype.kind != "f":
            return value
        known = np.nan_to_num(value)
        if np.any((known != np.rint(known)) | (np.abs(known) >= 2**53)):
            raise self._refusal("&, | and ~ need True and False, or whole numbers below 2^53")
        return known.astype(np.int64)

    def _sides(self, nodes: list[ast.expr], by_size: bool) -> list[Any]:
        """Evaluates both sides of a comparison. A quoted side takes the type of the other."""
        names, labels = list(map(_column_name, nodes)), list(map(_label, nodes))
        if by_size and (ordered := [name for name in names if name in self.types.orders]):
            return [self._ranks(node, str(ordered[0])) for node in nodes]
        if labels.count(None) != 1:
            return list(map(self.value, nodes))
        at = labels.index(None)
        other, label, name = nodes[at], str(labels[1 - at]), names[at]
        if name and self.table.rules == FIRST_RULES:
            sides = [self._text(name), label]
        elif name and not by_size and self.types.kinds.get(name, "flag") == "flag":
            sides = [text_column(list(map(meaning, self._text(name)))), str(meaning(label))]
        else:
            zoned = (match := DATE.fullmatch(label)) and match["zone"]
            value = self._replace(wall_clock=not zoned).value(other)
            sides = [value, self._like(np.asarray(value), label, by_size)]
        return sides[::-1] if at else sides

    def _like(self, value: Column, label: str, by_size: bool) -> Any:
        if value.dtype.kind not in "mM":
            if by_size and _LOCAL_DATE.fullmatch(label):
                raise self._refusal("write its dates, and the table's, as 2021-03-02")
            return label
        import pandas as pd  # slow to import

        try:
            return (pd.Timestamp if value.dtype.kind == "M" else pd.Timedelta)(label).to_numpy()
        except ValueError as error:
            raise self._refusal(f"{label!r} is not a time") from error

    def _time(self, call: ast.Call) -> Any:
        import pandas as pd  # slow to import

        module, name = ast.unparse(call.func).split(".")
        try:
            named = {str(own.arg): ast.literal_eval(own.value) for own in call.keywords}
            make = getattr(pd if module == "pd" else np, name)
            time = make(*map(ast.literal_eval, call.args), **named)
        except (TypeError, ValueError) as error:
            raise self._refusal(f"{ast.unparse(call)} is not a time") from error
        return time.to_numpy() if module == "pd" else time

    def _ranks(self, node: ast.expr, column: str) -> Any:
        """Gives the rank of a column's cells, or of a constant, in the order of `column`."""
        places = {digest: i for i, digest in enumerate(self.types.orders[column])}
        if not places:
            raise self._refusal(f"the categories of {column!r} have no order; declare one")
        if name := _column_name(node):
            cells = self._text(name)
        else:
            cells = text_column(np.broadcast_to(self.value(node), len(self.table)).tolist())
        ranks = {cell: places.get(_digest(cell), -1) for cell in set(cells)}
        found = np.fromiter(map(ranks.__getitem__, cells), float, len(cells))
        if len(bad := np.flatnonzero((found < 0) & ~missing_cells(cells))):
            place = f"{self.table.where(bad[0], name)}: " if name else ""
            raise self._refusal(f"{place}{cells[bad[0]]!r} is not a category of {column!r}")
        return found

    def _text(self, name: str) -> Column:
        self.gaps[missing_cells(self.table.column(name))] = True
        return self.table.text(name)

    def _column(self, name: str) -> Column:
        cells, kind = self.table.column(name), self.types.kinds.get(name)
        missing = missing_cells(cells)
        self.gaps[missing] = True
        if kind == "text":
            return self.table.text(name)
        if kind in ("date", "duration"):
            return self._times(name, kind, missing)
        values = read_numbers(self.table, name, missing, np.nan)
        return values != 0 if kind == "flag" else values

    def _times(self, name: str, kind: str, missing: Column) -> Column:
        import pandas as pd  # slow to import

        cells = np.where(missing, "NaT", self.table.text(name))
        if kind == "duration":
            times = pd.to_timedelta(cells, errors="coerce").as_unit("us").to_numpy()
        else:
            zones = r"(?<=\d\d:\d\d)(Z|[-+]\d\d:?\d\d)$" if self.wall_clock else "$^"
            local = pd.Index(cells, object).str.replace(zones, "", regex=True)
            read = pd.to_datetime(local, format="ISO8601", utc=True, errors="coerce")
            times = read.tz_localize(None).as_unit("us").to_numpy()
        if len(bad := np.flatnonzero(np.isnat(times) & ~missing)):
            example = "2021-03-02" if kind == "date" else "2 days 12:00:00"
            place = self.table.where(bad[0], name)
            raise InputError(f"{place}: {cells[bad[0]][:40]!r} is not a {kind} such as {example}")
        return times

"""Formulas such as "y ~ age * plan + np.log(income)", whose factors become columns of the table.

formulaic reads the formula and chooses each term's coding, once, at the fit. The factors are
computed here, from a small set of operations on one row at a time. So a stored formula can run no
code, and no transform can remember a row.
"""

import ast
import re
from contextlib import suppress
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from avu.errors import InputError
from avu.tables.numbers import is_numeric, missing_cells, read_numbers
from avu.tables.table import Column, Table, as_text, text_column

# Each term's factors, with whether a categorical one leaves out its reference level.
Terms = list[list[tuple[str, bool]]]

_OPERATORS: dict[type, Any] = {
    ast.Add: np.add,
    ast.Sub: np.subtract,
    ast.Mult: np.multiply,
    ast.Div: np.divide,
    ast.FloorDiv: np.floor_divide,
    ast.Mod: np.mod,
    ast.Pow: np.power,
    ast.BitAnd: np.logical_and,
    ast.BitOr: np.logical_or,
    ast.USub: np.negative,
    ast.UAdd: np.positive,
    ast.Invert: np.logical_not,
    ast.Eq: np.equal,
    ast.NotEq: np.not_equal,
    ast.Lt: np.less,
    ast.LtE: np.less_equal,
    ast.Gt: np.greater,
    ast.GtE: np.greater_equal,
}
# Each function of one row, with its number of arguments.
_FUNCTIONS: dict[str, tuple[Any, int]] = {
    name: (function, function.nin)
    for name, function in vars(np).items()
    if isinstance(function, np.ufunc) and function.nout == 1 and not function.signature
} | {"where": (np.where, 3), "clip": (np.clip, 3), "I": (np.asarray, 1)}


class Formula(NamedTuple):
    """`computed` are the factors, and any target, that are not columns as they stand."""

    target: str
    terms: list[list[str]]
    computed: list[str]

    @classmethod
    def of(cls, text: Any, table: Table, not_features: list[str]) -> "Formula":
        import formulaic  # slow to import

        example = "such as 'y ~ age * plan + np.log(income)'"
        if not isinstance(text, str):
            raise InputError(f"a formula is text, {example}")
        for_dot = [name for name in table.columns if name not in not_features]
        try:
            parsed: Any = formulaic.Formula(
                text, _context={"__formulaic_variables_available__": for_dot}
            )
        except (formulaic.errors.FormulaicError, SyntaxError) as error:
            cause = str(error).splitlines()[0].rstrip(".")
            raise InputError(f"cannot read the formula {text!r}: {cause}") from error
        sides: list[Any] = [getattr(parsed, side, None) for side in ("lhs", "rhs")]
        if not all(isinstance(side, formulaic.SimpleFormula) for side in sides):
            raise InputError(f"the formula {text!r} needs one ~ and no |, {example}")
        left, right = ([term.factors for term in side if term != "1"] for side in sides)
        if list(map(len, left)) != [1]:
            raise InputError(f"the formula {text!r} needs one target before its ~")
        if len(right) == len(parsed.rhs):
            raise InputError("every model has an intercept, so take the 0 or -1 out of the formula")
        computed: dict[str, None] = {}

        def named(factor: Any) -> str:
            if factor.eval_method.value == "lookup":
                return table.resolve(as_text(factor.expr))
            computed[factor.expr] = None
            return factor.expr

        terms = [list(map(named, term)) for term in right]
        return cls(named(left[0][0]), terms, list(computed))

    @property
    def factors(self) -> list[str]:
        return list(dict.fromkeys(name for term in self.terms for name in term))

    def coded(self, categorical: list[str]) -> Terms:
        """With the coding that gives the design full rank, in statsmodels' order."""
        import formulaic
        import pandas as pd

        alias = {name: f"f{i}" for i, name in enumerate(self.factors)}
        sample = pd.DataFrame(
            {alias[name]: ["a", "b"] if name in categorical else [0.0, 1.0] for name in alias}
        )
        text = " + ".join(["1", *(":".join(map(alias.__getitem__, term)) for term in self.terms)])
        spec = formulaic.model_matrix(text, sample, cluster_by="numerical_factors").model_spec
        return [
            [(self.factors[int(part.factor.expr[1:])], bool(part.reduced)) for part in term.factors]
            for entry in spec.structure
            for term in entry.scoped_terms
            if term.factors
        ]


def with_factors(table: Table, expressions: list[str]) -> Table:
    """The table with a column for each expression. A gap in what it reads is a gap in it."""
    columns, categorical = {}, dict(table.categorical)
    for expression in expressions:
        node, reference = _without_coding(expression)
        reader = _Reader(table, expression, np.zeros(len(table), bool))
        with np.errstate(all="ignore"):
            values = np.broadcast_to(reader.value(node, reference is not None), len(table))
        if reference is not None or values.dtype.kind not in "fiu":
            source = _column_name(node)
            categorical[expression] = source and table.categorical.get(table.resolve(source))
            columns[expression] = np.where(reader.gaps, "", text_column(values.tolist()))
            continue
        if len(bad := np.flatnonzero(~np.isfinite(values) & ~reader.gaps)):
            raise InputError(
                f"{table.where(bad[0])}: the formula's {expression} is {values[bad[0]]} there"
            )
        columns[expression] = np.where(reader.gaps, np.nan, values)
    return replace(table, columns={**table.columns, **columns}, categorical=categorical)


def reference_of(expression: str) -> str | None:
    """The level named in C(column, Treatment(level)), if any."""
    named = expression.startswith("C(") and "reatment" in expression
    return (_without_coding(expression)[1] or None) if named else None


def without_reference(factor: str) -> str:
    """C(column) for C(column, Treatment(level)). Any other factor stays as it is."""
    return f"C({ast.unparse(_without_coding(factor)[0])})" if reference_of(factor) else factor


def _without_coding(expression: str) -> tuple[ast.expr, str | None]:
    """What is inside any C(...), and its reference level: "" for the first, and None without C."""
    quoted = re.sub("`([^`]*)`", lambda name: f"Q({name[1]!r})", expression)
    try:
        node = ast.parse(quoted, mode="eval").body
    except (SyntaxError, ValueError, RecursionError) as error:
        raise InputError(f"cannot read the formula's {expression}") from error
    match node:
        case ast.Call(func=ast.Name(id="C"), args=[inner], keywords=[]):
            return _without_coding(ast.unparse(inner))[0], ""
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


def _column_name(node: ast.expr) -> str | None:
    match node:
        case ast.Name(id=name):
            return name
        case ast.Call(func=ast.Name(id="Q"), args=[ast.Constant(value=str() as name)]):
            return name
    return None


class _Reader(NamedTuple):
    """Computes an expression, and marks in `gaps` the rows that lack a cell which it reads."""

    table: Table
    expression: str
    gaps: Column

    def value(self, node: ast.expr, as_labels: bool = False) -> Any:
        if name := _column_name(node):
            return self._column(name, as_labels)
        match node:
            case ast.Constant(value=int() | float() as number):
                return np.float64(number)
            case ast.Constant(value=str() as label) if as_labels:
                return as_text(label)
            case ast.UnaryOp(op=operator, operand=operand) if type(operator) in _OPERATORS:
                return self._applied(_OPERATORS[type(operator)], [operand])
            case (
                ast.BinOp(left=left, op=operator, right=right)
                | ast.Compare(left=left, ops=[operator], comparators=[right])
            ) if type(operator) in _OPERATORS:
                labels = any(isinstance(getattr(n, "value", 0), str) for n in (left, right))
                return self._applied(_OPERATORS[type(operator)], [left, right], labels)
            case ast.Call(func=function, args=arguments, keywords=[]):
                found = _FUNCTIONS.get(re.sub(r"^(np|numpy)\.", "", ast.unparse(function)))
                if found and found[1] == len(arguments):
                    return self._applied(found[0], arguments)
        raise InputError(
            f"the formula's {ast.unparse(node)} is not arithmetic or a NumPy function of one row. "
            "A transform that learns from the rows, as center, scale, poly and splines do, would "
            "remember erased ones; write its constants out, as in I((age - 40) ** 2)"
        )

    def _applied(self, function: Any, nodes: list[ast.expr], as_labels: bool = False) -> Any:
        values = [self.value(node, as_labels) for node in nodes]
        try:
            return function(*values)
        except (TypeError, ValueError) as error:
            raise InputError(f"cannot compute the formula's {self.expression}") from error

    def _column(self, name: str, as_labels: bool) -> Column:
        cells = self.table.column(name)
        missing = missing_cells(cells)
        self.gaps[missing] = True
        if as_labels:
            return self.table.text(name)
        if not is_numeric(cells):
            raise InputError(f"the formula's {self.expression} needs numbers in column {name!r}")
        return read_numbers(self.table, name, missing, np.nan)

"""Parses formulas such as "y ~ age * plan + np.log(income)".

The library formulaic reads the formula and chooses each term's coding, once, at the fit. The module
`expressions` computes the factors, which become columns of the table.
"""

import itertools
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple

from avu.core.errors import InputError
from avu.tables.cells import as_text
from avu.tables.expressions import columns_in, without_coding
from avu.tables.group_terms import GroupTerm, Terms, split_off
from avu.tables.splines import Spline
from avu.tables.table import Table

_EXAMPLE = "such as 'y ~ age * plan + np.log(income)'"


class Formula(NamedTuple):
    """A parsed formula, whose names are spelt as the table spells them.

    Attributes:
        target: The column or expression before the ~.
        terms: The factors that each term multiplies. The intercept is not listed.
        computed: The factors, and any target, that are expressions and not plain columns.
        groups: The group terms. Their slopes are not coded yet, so each keeps every level.
    """

    target: str
    terms: list[list[str]]
    computed: list[str]
    groups: Sequence[GroupTerm] = ()

    @classmethod
    def of(cls, text: Any, table: Table, not_features: list[str]) -> "Formula":
        """Parses a formula for a table.

        Args:
            text: The formula.
            table: The table whose columns it names.
            not_features: The columns that `.` leaves out, besides those that the target reads.

        Raises:
            InputError: If the formula cannot be read, names an unknown column, has other than one
                target, or removes the intercept.
        """
        if not isinstance(text, str):
            raise InputError(f"a formula is text, {_EXAMPLE}")
        with _reading(text):
            fixed, of_groups = split_off(text)
        grouped = [
            (_sides(f"y ~ {effects}", [], text)[1], correlated, columns)
            for effects, correlated, by in of_groups
            for columns in _grouping(by, table, text)
        ]
        not_features = [*not_features, *(name for _, _, columns in grouped for name in columns)]
        for_dot = _behind_the_dot(fixed, table, not_features) if "." in fixed else []
        sides = _sides(fixed, for_dot, text)
        left, right = ([term.factors for term in side if term != "1"] for side in sides)
        if list(map(len, left)) != [1]:
            raise InputError(f"the formula {text!r} needs one target before its ~")
        if len(right) == len(sides[1]):
            raise InputError("every model has an intercept, so take the 0 or -1 out of the formula")
        computed: dict[str, None] = {}

        def named(factor: Any) -> str:
            if factor.eval_method.value == "lookup":
                return table.resolve(as_text(factor.expr))
            computed[factor.expr] = None
            return factor.expr

        def columns_of(factor: Any) -> list[str]:
            plain = factor.eval_method.value == "lookup"
            if plain or not (spline := Spline.of(without_coding(factor.expr)[0])):
                return [named(factor)]
            names = [f"{factor.expr}[{i}]" for i in range(spline.size)]
            computed.update(dict.fromkeys(names))
            return names

        def expanded(side: Any) -> list[list[str]]:
            each = (map(columns_of, term.factors) for term in side if term != "1")
            return [list(term) for factors in each for term in itertools.product(*factors)]

        terms, groups = expanded(sides[1]), []
        for effects, correlated, columns in grouped:
            if not len(effects):
                raise InputError(f"a group term of the formula {text!r} has no effect before its |")
            slopes = [[(name, False) for name in term] for term in expanded(effects)]
            groups.append(GroupTerm(columns, any(t == "1" for t in effects), slopes, correlated))
            computed[groups[-1].factor] = None
        return cls(named(left[0][0]), terms, list(computed), groups)

    @property
    def factors(self) -> list[str]:
        """The distinct factors of all the terms, in the order in which they first appear."""
        names = [name for term in self.terms for name in term]
        for own in self.groups:
            names += [*(name for term in own.slopes for name, _ in term), own.factor]
        return list(dict.fromkeys(names))

    def coded_groups(self, categorical: list[str]) -> tuple[GroupTerm, ...]:
        """Gives the group terms, with their slopes coded as `coded` does."""

        def coded(own: GroupTerm) -> GroupTerm:
            slopes = Formula("", [[name for name, _ in term] for term in own.slopes], [])
            return own._replace(slopes=slopes.coded(categorical, own.intercept))

        return tuple(map(coded, self.groups))

    def coded(self, categorical: list[str], intercept: bool = True) -> Terms:
        """Chooses the coding that gives the design matrix full rank, in statsmodels' order.

        Args:
            categorical: The factors that have levels.
            intercept: Whether the design has one.

        Returns:
            Each term's factors, each with whether it leaves out its reference level.
        """
        import formulaic
        import pandas as pd

        alias = {name: f"f{i}" for i, name in enumerate(self.factors)}
        cells = {alias[name]: ["a", "b"] if name in categorical else [0.0, 1.0] for name in alias}
        sample = pd.DataFrame(cells)
        terms = (":".join(map(alias.__getitem__, term)) for term in self.terms)
        text = " + ".join([str(int(intercept)), *terms])
        spec = formulaic.model_matrix(text, sample, cluster_by="numerical_factors").model_spec
        return [
            [(self.factors[int(part.factor.expr[1:])], bool(part.reduced)) for part in term.factors]
            for entry in spec.structure
            for term in entry.scoped_terms
            if term.factors
        ]


@contextmanager
def _reading(formula: str) -> Iterator[None]:
    import formulaic  # slow to import

    try:
        yield
    except (formulaic.errors.FormulaicError, SyntaxError) as error:
        cause = str(error).splitlines()[0].rstrip(".")
        raise InputError(f"cannot read the formula {formula!r}: {cause}") from error


def _sides(text: str, for_dot: list[str], typed: str) -> list[Any]:
    """Parses a formula with no group terms. `typed` is the user's own, for messages."""
    import formulaic

    with _reading(typed):
        parsed = formulaic.Formula(text, _context={"__formulaic_variables_available__": for_dot})
    sides = [getattr(parsed, side, None) for side in ("lhs", "rhs")]
    if not all(isinstance(side, formulaic.SimpleFormula) for side in sides):
        raise InputError(
            f"the formula {typed!r} needs one ~, {_EXAMPLE}, and brackets around each term with a "
            "|, as in (1 | group)"
        )
    return sides


def _grouping(text: str, table: Table, typed: str) -> list[list[str]]:
    """Lists the columns of each factor after a bar, where a/b stands for a and a:b."""
    terms = [term.factors for term in _sides(f"y ~ {text}", [], typed)[1] if term != "1"]
    if not terms or any(own.eval_method.value != "lookup" for term in terms for own in term):
        raise InputError(f"after its |, the formula {typed!r} needs columns, such as g, a:b or a/b")
    return [[table.resolve(as_text(own.expr)) for own in term] for term in terms]


def _behind_the_dot(text: str, table: Table, not_features: list[str]) -> list[str]:
    """Lists the columns that `.` stands for, spelt as the formula does, for `. - age`."""
    taken, typed = set(not_features), {}
    for term in _sides(text, list(table.columns), text)[0]:
        for factor in term.factors:
            if factor.eval_method.value == "lookup":
                taken.add(table.resolve(as_text(factor.expr)))
            else:
                taken.update(map(table.resolve, columns_in(without_coding(factor.expr)[0])))
    for quoted, plain in re.findall(r"-\s*(?:`([^`]*)`|(\w+))", text):
        with suppress(InputError):
            typed[table.resolve(quoted or plain)] = quoted or plain
    return [typed.get(name, name) for name in table.columns if name not in taken]

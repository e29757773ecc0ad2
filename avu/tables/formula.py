"""Parses formulas such as "y ~ age * plan + np.log(income)".

The library formulaic reads the formula and chooses each term's coding, once, at the fit. The module
`expressions` computes the factors, which become columns of the table.
"""

import re
from contextlib import suppress
from typing import Any, NamedTuple

from avu.core.errors import InputError
from avu.tables.cells import as_text
from avu.tables.expressions import columns_in, without_coding
from avu.tables.table import Table

# Each term's factors, with whether a categorical one leaves out its reference level.
Terms = list[list[tuple[str, bool]]]
_EXAMPLE = "such as 'y ~ age * plan + np.log(income)'"


class Formula(NamedTuple):
    """A parsed formula, whose names are spelt as the table spells them.

    Attributes:
        target: The column or expression before the ~.
        terms: The factors that each term multiplies. The intercept is not listed.
        computed: The factors, and any target, that are expressions and not plain columns.
    """

    target: str
    terms: list[list[str]]
    computed: list[str]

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
        sides = _sides(text, _behind_the_dot(text, table, not_features) if "." in text else [])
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

        terms = [list(map(named, term)) for term in right]
        return cls(named(left[0][0]), terms, list(computed))

    @property
    def factors(self) -> list[str]:
        """The distinct factors of all the terms, in the order in which they first appear."""
        return list(dict.fromkeys(name for term in self.terms for name in term))

    def coded(self, categorical: list[str]) -> Terms:
        """Chooses the coding that gives the design matrix full rank, in statsmodels' order.

        Args:
            categorical: The factors that have levels.

        Returns:
            Each term's factors, each with whether it leaves out its reference level.
        """
        import formulaic
        import pandas as pd

        alias = {name: f"f{i}" for i, name in enumerate(self.factors)}
        cells = {alias[name]: ["a", "b"] if name in categorical else [0.0, 1.0] for name in alias}
        sample = pd.DataFrame(cells)
        text = " + ".join(["1", *(":".join(map(alias.__getitem__, term)) for term in self.terms)])
        spec = formulaic.model_matrix(text, sample, cluster_by="numerical_factors").model_spec
        return [
            [(self.factors[int(part.factor.expr[1:])], bool(part.reduced)) for part in term.factors]
            for entry in spec.structure
            for term in entry.scoped_terms
            if term.factors
        ]


def _sides(text: str, for_dot: list[str]) -> list[Any]:
    import formulaic  # slow to import

    try:
        parsed = formulaic.Formula(text, _context={"__formulaic_variables_available__": for_dot})
    except (formulaic.errors.FormulaicError, SyntaxError) as error:
        cause = str(error).splitlines()[0].rstrip(".")
        raise InputError(f"cannot read the formula {text!r}: {cause}") from error
    sides = [getattr(parsed, side, None) for side in ("lhs", "rhs")]
    if not all(isinstance(side, formulaic.SimpleFormula) for side in sides):
        raise InputError(f"the formula {text!r} needs one ~ and no |, {_EXAMPLE}")
    return sides


def _behind_the_dot(text: str, table: Table, not_features: list[str]) -> list[str]:
    """Lists the columns that `.` stands for, spelt as the formula does, for `. - age`."""
    taken, typed = set(not_features), {}
    for term in _sides(text, list(table.columns))[0]:
        for factor in term.factors:
            if factor.eval_method.value == "lookup":
                taken.add(table.resolve(as_text(factor.expr)))
            else:
                taken.update(map(table.resolve, columns_in(without_coding(factor.expr)[0])))
    for quoted, plain in re.findall(r"-\s*(?:`([^`]*)`|(\w+))", text):
        with suppress(InputError):
            typed[table.resolve(quoted or plain)] = quoted or plain
    return [typed.get(name, name) for name in table.columns if name not in taken]

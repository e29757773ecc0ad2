"""The scale on which each column of a design matrix gets its prior.

A number is centred and divided by its standard deviation. An indicator is left at 0 and 1: a rare
one has a tiny spread, so scaling it would give it an almost flat prior that each of its rows
changes (Gelman, Jakulin, Pittau and Su 2008 leave indicators unscaled too).
"""

import math
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool

from avu.core.arrays import Matrix, Positions
from avu.core.rows import Scaling
from avu.tables.schema import Schema, Term


class Interaction(NamedTuple):
    """A column that is an indicator times a number, as `age:plan[T.pro]` is.

    Attributes:
        column: Its place in the design matrix.
        scale: What it is divided by. That comes from the number over all the rows, and so does not
            hang on the few that have the indicator.
        indicator: The place of the indicator's own column, or None if the design lacks it.
        centre: The number's mean, in units of `scale`. It is 0 if `indicator` is None.
    """

    column: int
    scale: float
    indicator: int | None = None
    centre: float = 0.0


def numbers_in(schema: Schema, binary: Bool[np.ndarray, " c"]) -> list[tuple[Term, ...]]:
    """Lists, for each column of the design matrix, its factors that are not indicators.

    Args:
        schema: The columns.
        binary: Which columns of the encoded rows hold only 0 and 1, the intercept first.
    """
    numeric = {term for term, plain in zip(schema.terms, binary[1:], strict=True) if not plain}
    return [tuple(term for term in terms if term in numeric) for terms in schema.products]


def interactions(
    schema: Schema, numbers: list[tuple[Term, ...]], design: Scaling, encoded: Scaling
) -> list[Interaction]:
    """Finds the design columns that multiply indicators by numbers, and chooses their scales.

    Where the formula also has the number and the indicator by themselves, the number is
    standardised. Otherwise no coefficient could make up for centring it, and it is divided by its
    root mean square.

    Args:
        schema: The columns.
        numbers: From `numbers_in`.
        design: The means and standard deviations of the design matrix.
        encoded: The same for the encoded rows.
    """
    places, found = {frozenset(terms): i for i, terms in enumerate(schema.products)}, []
    sizes = dict(zip(schema.terms, np.hypot(*encoded)[1:], strict=False))
    formula = [dict(factors) for factors in schema.formula or ()]
    for column, (terms, own) in enumerate(zip(schema.products, numbers, strict=True)):
        if not 0 < len(own) < len(terms):
            continue
        indicators = frozenset(terms).difference(own)
        coding = next(f for f in formula if f.keys() == dict(terms).keys())
        # With the same coding, the indicator keeps its column whichever level is the reference.
        alone = {name: coding[name] for name, _ in indicators} in formula
        if alone and (number := places.get(frozenset(own))) and design.scale[number] > 0:
            centre, scale = design.centre[number], design.scale[number]
            found.append(Interaction(column, scale, places[indicators], centre / scale))
        else:
            found.append(Interaction(column, math.prod(map(sizes.__getitem__, own)) or 1.0))
    return found


def centred_precision(precision: Matrix, starts: Positions, mixed: list[Interaction]) -> Matrix:
    """Rewrites a prior's precision so that it applies to interactions with centred numbers.

    With I the indicator and z = N / scale, b I + c I z = (b + c centre) I + c I (z - centre). So
    b + c centre, the indicator's effect at the number's mean, takes the prior that b had.

    Args:
        precision: Of the prior on the coefficients of the centred columns.
        starts: Where each linear predictor's coefficients start among the parameters.
        mixed: From `interactions`.
    """
    coupled = [own for own in mixed if own.indicator is not None]
    if not coupled:
        return precision
    centring = np.eye(len(precision))
    for column, _, indicator, centre in coupled:
        centring[starts + (indicator or 0), starts + column] = centre
    return centring.T @ precision @ centring

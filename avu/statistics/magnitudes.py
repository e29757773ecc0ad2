"""Sums of each column by order of magnitude, which show whether it holds gross outliers.

A row with a date in its age column can supply nearly all of that coefficient's curvature, and loses
it again after a tiny move. No derivative at the mode shows what lies beneath, and these sums do.
"""

from typing import NamedTuple, TypeAlias

import numpy as np
from jaxtyping import Bool, Float

from avu.core.arrays import Design, Positions, Vector, selected
from avu.core.rows import Rows

# The count, the sum and the sum of squares of each column's values in each bin.
Magnitudes: TypeAlias = Float[np.ndarray, "3 bin c"]
# Each bin spans a factor of 4 and starts at its edge. Values below the second count as zero.
EDGES = 2.0**-11 * 4.0 ** np.arange(24)
# Chosen by hand: how many times a value outweighs the rest, if nothing else about them matters.
_FAR = 25


def magnitudes_of(rows: Rows) -> Magnitudes:
    """Sums the rows' values, each row once and with the sign of its weight.

    The values are cut to 8 significant bits, so the sums are exact. Subtracting a row therefore
    leaves just what a fit without it would store.
    """
    n_columns, signs = rows.x.shape[1], np.sign(np.asarray(rows.weight))[:, None]
    bits = np.asarray(rows.x).clip(-EDGES[-1], EDGES[-1]).astype(np.float32).view(np.int32)
    bins = (((bits >> 24) & 127) - 58).clip(0, len(EDGES) - 1)
    values = (bits & -(2**16)).view(np.float32) * (bins > 0)
    places = (bins * n_columns + np.arange(n_columns)).ravel()
    terms = np.broadcast_to(signs, values.shape), signs * values, signs * values**2
    sums = [np.bincount(places, term.ravel(), len(EDGES) * n_columns) for term in terms]
    return np.array(sums, float).reshape(3, len(EDGES), n_columns)


def selected_magnitudes(sums: Magnitudes, sources: Positions) -> Magnitudes:
    """Gives the sums of these columns. A new one, whose source is -1, is zero in every row."""
    new = selected(sums, sources, 1)
    new[0, 0, sources < 0] = sums[0, :, 0].sum()
    return new


class Outliers(NamedTuple):
    """The columns that hold gross outliers.

    Attributes:
        columns: Their positions.
        first_bin: For each, the bin from which its values are outliers.
        bulk: For each, the sum of squares of its other values about their mean.
    """

    columns: Positions
    first_bin: Positions
    bulk: Vector

    def among(self, x: Design) -> Bool[np.ndarray, "n j"]:
        """Marks the outliers among some rows' values, in each of `columns`."""
        return np.abs(x[:, self.columns]) >= EDGES[self.first_bin]


def outliers_in(sums: Magnitudes, penalty: Vector | float = 0.0) -> Outliers:
    """Finds the values that each outweigh all the smaller ones of their column together.

    They count as outliers if they are few, and if the smaller values hold the coefficient more
    firmly than its prior does. So the rows of a rare category are not outliers. Values that far
    outweigh the prior too always count, since a prior that is scaled by them swamps the others.

    Args:
        sums: From `magnitudes_of`.
        penalty: The prior's precision for each column. Leave it out if the columns are scaled.
    """
    count, total, squares = np.tri(len(EDGES), k=-1) @ sums  # over the lower bins
    mean = total / count.clip(1)
    bulk, own = squares - mean * total, sums[2] - mean * (2 * sums[1] - mean * sums[0])
    few = 4 * (sums[0].sum(0) - count) <= count - sums[0, 0]
    far = own > _FAR * (bulk + penalty) * sums[0]
    outlying = few & (far | (bulk > 4 * penalty) & (own > bulk * sums[0]))
    columns = np.flatnonzero(outlying.any(0))
    first = outlying[:, columns].argmax(0)
    return Outliers(columns, first, bulk[first, columns])

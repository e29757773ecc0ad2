"""Exact sums over the groups of a linear mixed model, pooled by their design.

With them a request is exact, as a plain linear model's is. `models/mixed/pooled.py` says why.
"""

from dataclasses import dataclass
from typing import Self

import numpy as np

from avu.core.arrays import Design, Matrix, PerRow, Positions
from avu.core.rows import Rows, Scaling
from avu.models.mixed.pooled import pooled_rows
from avu.store.sums import UNIT, CrossProducts, canonical


@dataclass(frozen=True)
class Pools:
    """For each Z'Z that some groups have, the exact sums over them of the products of (1, Z'C).

    C is the design matrix and the target, and Z'C is flattened one effect after another.
    """

    sums: dict[tuple[float, ...], CrossProducts]

    @classmethod
    def of(cls, groups: PerRow, z: Design, columns: Design, most: float = np.inf) -> Self | None:
        """Sums whole groups, or gives None if that would take more than `most` numbers.

        Args:
            groups, z, columns: Each row's group, its Z and its C. A group's sums are rounded, so
                its rows must always come in the same order.
            most: The limit.
        """
        places = np.unique(groups, return_inverse=True)[1]
        sums = np.zeros((places.max() + 1, q := z.shape[1], q + columns.shape[1]))
        np.add.at(sums, places, z[:, :, None] * np.hstack([z, columns])[:, None])
        designs, pools = np.unique(canonical(sums[:, :, :q]), False, True, axis=0)
        lines = np.column_stack([np.ones(len(sums)), sums[:, :, q:].reshape(len(sums), -1)])
        if len(designs) * lines.shape[1] ** 2 / 2 > most:
            return None
        rows, keys = (
            Rows.of(lines[:, :-1], lines[:, -1]),
            designs.reshape(len(designs), -1).tolist(),
        )
        return cls(
            {tuple(key): CrossProducts.of(rows.take(pools == i)) for i, key in enumerate(keys)}
        )

    @property
    def size(self) -> float:
        """About how many numbers it holds."""
        return sum(own.totals.size / 2 for own in self.sums.values())

    def plus(self, other: "Pools", sign: int) -> Self:
        """Adds or subtracts other groups. A pool that is left with none is dropped."""
        sums = dict(self.sums)
        for key, own in other.sums.items():
            sums[key] = sums[key].plus(own, sign) if key in sums else own
        return type(self)({key: sums[key] for key in sorted(sums) if sums[key].totals[0, 0]})

    def select(self, sources: Positions, width: int) -> Self:
        """Picks these of the design's `width` columns. A source of -1 gives a column of zeros."""
        own, q = np.append(sources, width), round(len(next(iter(self.sums))) ** 0.5)
        places = np.where(own < 0, -1, 1 + own + (width + 1) * np.arange(q)[:, None])
        chosen = np.append(0, places)[:-1]
        return type(self)({key: sums.select(chosen) for key, sums in self.sums.items()})

    def rows(self, whole: CrossProducts, scaling: Scaling) -> Rows:
        """Gives the rows of `Pooled` in the fit's coordinates, with C'C taken from `whole`."""
        q, c = round(len(next(iter(self.sums))) ** 0.5), len(scaling.scale)
        counts = np.array([own.totals[0, 0] / UNIT**2 for own in self.sums.values()])
        products = np.array([_scaled(own.totals[1:, 1:], scaling) for own in self.sums.values()])
        designs = np.reshape(list(self.sums), (-1, q, q))
        return pooled_rows(
            _scaled(whole.totals, scaling), counts, designs, products.reshape(-1, q, c, q, c)
        )


def _scaled(totals: np.ndarray, scaling: Scaling) -> Matrix:
    """Centres each block of columns in whole numbers, so that nothing cancels, and scales it."""
    ratios = [float(centre).as_integer_ratio() for centre in scaling.centre]
    unit, c = max(below for _, below in ratios), len(ratios)
    centres = np.array([above * (unit // below) for above, below in ratios], object)
    for _ in range(2):
        blocks = totals.reshape(len(totals), -1, c)
        totals = (blocks * unit - blocks[:, :, :1] * centres).reshape(totals.shape).T
    scales = np.resize(scaling.scale, len(totals))
    return (totals / (UNIT * unit) ** 2).astype(float) / np.outer(scales, scales)

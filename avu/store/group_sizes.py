"""What a mixed model knows of its groups: their sizes, by hashed label, and whether they nest."""

import itertools
from collections.abc import Sequence
from typing import NamedTuple, Self

import numpy as np

from avu.core.arrays import Design, PerRow, Positions


class GroupSizes(NamedTuple):
    """How many rows each group of one factor has. A group is known only by its hashed label."""

    codes: PerRow
    sizes: Positions

    @classmethod
    def of(cls, codes: PerRow) -> Self:
        return cls(*np.unique(codes, return_counts=True))

    def plus(self, other: "GroupSizes", sign: int) -> Self:
        """Adds or subtracts the other's rows. A group that is left with none is dropped."""
        new = other.codes[self.places(other.codes) < 0]
        at = self.codes.searchsorted(new)
        codes, sizes = np.insert(self.codes, at, new), np.insert(self.sizes, at, 0)
        sizes[codes.searchsorted(other.codes)] += sign * other.sizes
        return type(self)(codes[sizes != 0], sizes[sizes != 0])

    def places(self, codes: PerRow) -> Positions:
        """Gives the position of each of these groups, or -1 if it has no rows."""
        at = self.codes.searchsorted(codes)
        return np.where(np.append(self.codes, np.nan)[at] == codes, at, -1)

    def sizes_of(self, codes: PerRow) -> Positions:
        return np.append(self.sizes, 0)[self.places(codes)]


def are_nested(codes: Design, chain: Sequence[int]) -> bool:
    """Says whether each group of these factors, from the innermost, lies within one of the next."""
    pairs = (codes[:, list(pair)] for pair in itertools.pairwise(chain))
    return all(len(np.unique(own, axis=0)) == len(np.unique(own[:, 0])) for own in pairs)

"""A grouping factor, and the parameters of the covariance that its effects share."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from avu.core.arrays import Matrix, Vector
from avu.core.compilation import array_namespace


@dataclass(frozen=True)
class Factor:
    """The effects u that each level of one grouping factor has, with u ~ N(0, G).

    G has a parameter for each effect, which is the log of its standard deviation. It then has one
    for each pair of correlated effects, which is the atanh of their partial correlation given the
    earlier effects. Any real values give a valid G.

    Attributes:
        blocks: The sizes of the runs of effects that are correlated with one another.
        label, names: What the factor and its effects are called.
        centres: What is subtracted from each effect's column, if anything. The intercept among the
            parameters is then a group's effect at those values.

    References:
        Lewandowski, Kurowicka and Joe (2009), Generating random correlation matrices based on vines
        and extended onion method.
    """

    blocks: tuple[int, ...]
    label: str = field(default="", compare=False)
    names: tuple[str, ...] = field(default=(), compare=False)
    centres: tuple[float, ...] = field(default=(), compare=False)

    @property
    def size(self) -> int:
        """How many effects each level has."""
        return sum(self.blocks)

    @property
    def pairs(self) -> list[tuple[int, int]]:
        """The pairs of effects that are correlated, each with the earlier one first."""
        runs = itertools.pairwise(itertools.accumulate(self.blocks, initial=0))
        return [pair for run in runs for pair in itertools.combinations(range(*run), 2)]

    @property
    def n_scales(self) -> int:
        """How many parameters G has."""
        return self.size + len(self.pairs)

    def root(self, scales: Vector) -> Matrix:
        """Gives the lower Cholesky factor of G, for parameters along the last axis."""
        xp, lines = array_namespace(), []
        angles = {pair: scales[..., i] for i, pair in enumerate(self.pairs, self.size)}
        for i in range(self.size):
            rest = xp.exp(scales[..., i])
            line: list[Any] = [xp.zeros_like(rest)] * self.size
            for j in range(i):
                if (j, i) in angles:
                    line[j], rest = rest * xp.tanh(angles[j, i]), rest / xp.cosh(angles[j, i])
            line[i] = rest
            lines.append(xp.stack(line, -1))
        return xp.stack(lines, -2)

    @property
    def uncentring(self) -> np.ndarray:
        """The matrix that moves the intercept among some effects to where every column is zero."""
        matrix = np.eye(self.size)
        if any(self.centres):
            matrix[self.names.index("Intercept")] -= self.centres
        return matrix

    def natural(self, scales: np.ndarray) -> dict[str, np.ndarray]:
        """Gives the standard deviations and the correlations by name, for draws of the scales."""
        root = self.uncentring @ np.asarray(self.root(scales))
        covariance, sds = root @ root.mT, np.linalg.norm(root, axis=-1)
        correlations = [covariance[..., a, b] / sds[..., a] / sds[..., b] for a, b in self.pairs]
        return dict(zip(self._named("sd", "cor", self.names), [*sds.T, *correlations], strict=True))

    @property
    def scale_names(self) -> list[str]:
        """Names the parameters of G."""
        at = [f"{name}={own:g}" for name, own in zip(self.names, self.centres, strict=False) if own]
        moved = f"Intercept at {' and '.join(at)}"
        names = [moved if at and name == "Intercept" else name for name in self.names]
        return self._named("log_sd", "atanh_cor", names)

    def _named(self, single: str, paired: str, names: Sequence[str]) -> list[str]:
        pairs = [f"{paired}({names[a]},{names[b]}|{self.label})" for a, b in self.pairs]
        return [*(f"{single}({name}|{self.label})" for name in names), *pairs]

"""Cross-validation of a mixed model, whose rows within a group are not independent."""

import functools
from dataclasses import dataclass, fields, replace
from typing import Any

import jax.numpy as jnp
import numpy as np
from scipy.linalg import block_diag

from avu.core.arrays import Matrix, PerRow, Positions, Vector
from avu.core.gaussian import Gaussian
from avu.core.rows import Rows
from avu.crossval.folds import Deletions
from avu.models.automatic import Expected, expected_whole
from avu.models.mixed.model import Mixed
from avu.models.model import total_loss
from avu.store.grouping import MixedPreprocessor
from avu.tables.table import check_limit

# Chosen by hand. NUTS moves every kept effect, and each move of the draws is a dense map.
_MAX_KEPT = 300


@dataclass(frozen=True)
class GroupDeletions(Deletions):
    """Deletions from a mixed model. A group that keeps some rows is replaced by what is left.

    Attributes:
        model: The model whose rows `terms` are.
    """

    model: Any = None

    @classmethod
    def of(cls, prep: Any, raw: Rows, parts: list[Positions]) -> "GroupDeletions":
        places = np.argsort(prep.order(raw))
        removed = [places[part] for part in parts]
        return cls(prep.scaled(raw), removed, [np.zeros(0, int)] * len(parts), prep.model)

    @functools.cached_property
    def _groups(self) -> list[tuple[Positions, Positions]]:
        """For each deletion, the rows of the groups that it touches, and those that stay."""
        codes = self.model.known(self.terms).codes[:, self.model.integrated[-1]]
        touched = (np.flatnonzero(np.isin(codes, codes[part])) for part in self.removed)
        return [
            (own, np.setdiff1d(own, part)) for own, part in zip(touched, self.removed, strict=True)
        ]

    @functools.cached_property
    def widest(self) -> int:
        return max(len(before) + len(after) for before, after in self._groups)

    def changes(self, chosen: Positions) -> Rows:
        def of(i: int) -> Rows:
            before, after = self._groups[i]
            rows, joins = self.terms.take(np.r_[before, after]), slice(len(before), None)
            rows.weight[joins] *= -1
            self.model.known(rows).codes[joins, list(self.model.integrated)] *= -1
            return rows.padded(self.widest)

        return Rows(*map(np.stack, zip(*map(of, chosen), strict=True)))


@dataclass(frozen=True)
class WithKeptEffects(Mixed):
    """A model with crossed factors whose kept effects are parameters, so that NUTS can sample it.

    They are in their non-centred form, and so have a standard normal prior.

    Attributes:
        levels: How many levels each kept factor has.
    """

    levels: tuple[int, ...] = ()

    @property
    def n_kept(self) -> int:
        return sum(self.factors[i].size * n for i, n in zip(self.kept, self.levels, strict=True))

    def n_parameters(self, n_columns: int) -> int:
        return super().n_parameters(n_columns) + self.n_kept

    def initial_mean(self, rows: Rows) -> Any:
        return jnp.pad(super().initial_mean(rows), (0, self.n_kept))

    def losses(self, parameters: Vector, rows: Rows) -> PerRow:
        shared, known, offset = parameters[: -self.n_kept], self.known(rows), rows.offset
        for i, own in self.kept_effects(parameters[-self.n_kept :], self.levels).items():
            effects = own @ self.root(shared[rows.x.shape[1] :], i).T
            offset = offset + (known.z[i] * effects[known.codes[:, i].astype(int)]).sum(1)
        return super().losses(shared, rows._replace(offset=offset))

    def _expected(self, mean: Vector, covariance: Matrix, rows: Rows) -> Expected:
        return expected_whole(functools.partial(total_loss, self, rows), mean, covariance)


@dataclass(frozen=True)
class _WithKeptEffects(MixedPreprocessor):
    @functools.cached_property
    def model(self) -> Mixed:
        plain = self._plain.model
        return WithKeptEffects(
            plain.base, plain.factors, plain.integrated, levels=self._plain.n_levels
        )

    @functools.cached_property
    def _plain(self) -> MixedPreprocessor:
        return MixedPreprocessor(*(getattr(self, own.name) for own in fields(self)))

    @functools.cached_property
    def prior(self) -> Gaussian:
        mean, precision = self._plain.prior
        extra = self.n_parameters - len(mean)
        return Gaussian(np.pad(mean, (0, extra)), block_diag(precision, np.eye(extra)))


def for_sampling(prep: MixedPreprocessor) -> MixedPreprocessor:
    """Gives the coordinates in which NUTS samples a mixed model.

    Raises:
        InputError: If crossed factors leave too many effects for that.
    """
    if not prep.model.kept:
        return prep
    prep = replace(prep, settings=replace(prep.settings, statistic="gaussian"))
    wider = _WithKeptEffects(*(getattr(prep, own.name) for own in fields(prep)))
    remedy = "fit the model to a part of the table, and predict the rest"
    check_limit(
        wider.n_parameters - prep.n_parameters,
        _MAX_KEPT,
        "effects of the smaller factors in a cross-validation",
        remedy,
    )
    return wider

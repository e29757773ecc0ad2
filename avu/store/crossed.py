"""A stored model with crossed factors, whose state also holds the smaller factors' effects."""

import functools
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import scipy

from avu import functional as F
from avu.certificates.certificate import RERUN, Certificate, attacker_limit
from avu.core.arrays import Positions, Vectors, require_ok, selected
from avu.core.errors import InputError
from avu.core.gaussian import Gaussian
from avu.core.progress import progress_bar
from avu.core.rows import Rows, request_size
from avu.learners.crossed import CrossedLearner
from avu.reports.report import contour_data
from avu.statistics.crossed import CrossedCurvature
from avu.statistics.curvature import Dense
from avu.statistics.estimate import AccumulatedError, Remainder
from avu.statistics.state import State
from avu.store.coordinates import (
    CoordinateChange,
    parameters_for,
    parameters_of,
    without_empty_levels,
)
from avu.store.degenerate import refuse_degenerate
from avu.store.draws import Sampling
from avu.store.gaussian import GaussianSnapshot
from avu.store.group_sizes import GroupSizes
from avu.store.grouping import MixedPreprocessor
from avu.store.outliers import fitted_magnitudes, stored_magnitudes
from avu.store.snapshot import Parts, PreparedRequest, require_shapes
from avu.unlearners.amortized import Weights
from avu.unlearners.crossed import Recoding
from avu.unlearners.methods import Method, method_for
from avu.unlearners.unlearner import Request


@dataclass(frozen=True)
class CrossedSnapshot(GaussianSnapshot):
    """Its Hessian stays as it was at the earlier point, which no affordable noise could hide."""

    preprocessor: MixedPreprocessor

    @classmethod
    def fitted(cls, prep: Any, raw: Iterable[Rows], sampling: Sampling) -> Self:
        if (
            sampling.per_chain
            or sampling.given is not None
            or prep.settings.statistic not in ("auto", "gaussian")
        ):
            raise InputError(
                "a model with crossed factors keeps a Gaussian and no draws or third derivatives; "
                "leave learner, draws and statistic as they are"
            )
        model, blocks = prep.in_blocks(raw)
        with progress_bar("fitting", unit=" passes") as bar:
            learner = CrossedLearner(prep.n_levels, lambda _: bar.update())
            parts = [part.each(np.asarray) for part in blocks]
            state, fit = F.learn(
                model, parts, prior=prep.prior, learner=learner, start=sampling.start
            )
        if fit.status:
            refuse_degenerate(prep, raw)
        require_ok(fit.status, "the fit")
        sums = fitted_magnitudes(prep, state, raw)
        return cls._of(prep, state.mean, state.curvature.hessian, fit.accumulated, sums)

    @classmethod
    def _of(cls, prep: Any, point: Any, hessian: Any, accumulated: Any, sums: Any = None) -> Self:
        curvature = CrossedCurvature(prep.model, prep.n_levels, prep.prior, point, hessian)
        stored = np.array(prep.total_weight), prep.prior, curvature, point, None
        return cls(prep, State(*stored, 0.0, accumulated=accumulated), sums)

    def method(self, asked: Any, given: Weights | None, own: Weights | None) -> Method:
        if given or own:
            raise InputError("no network serves a model with crossed factors")
        return method_for(self.state.curvature, asked)

    def prepared(self, after: Any, raw: Rows, unlearner: Any) -> PreparedRequest:
        prep = self.preprocessor
        final: Any = without_empty_levels(after)
        # A level that joins has no rows in the old Hessian, and one that leaves is dropped last.
        pairs = zip(prep.groups, after.groups, strict=True)
        either = tuple(GroupSizes.of(np.union1d(a.codes, b.codes)) for a, b in pairs)
        both = replace(prep, groups=either)
        change, old = CoordinateChange(both, after), self.reindex(both)
        unread = parameters_of(change.end, change.end.unread)
        sources = _sources(replace(after.reordered(), groups=either), final)
        recoding = Recoding(*change.maps, unread, sources, final.n_levels)
        rows = change.terms(raw).padded(request_size(len(raw.y)))
        unlearner = replace(
            unlearner, recoding=recoding, rows_per_group=prep.sums.n_rows / prep.total_weight
        )

        def carry(new: State) -> "CrossedSnapshot":
            result = self._of(final, new.mean, new.curvature.hessian, new.accumulated)
            return self._with_outliers(result, raw, old.state, new)

        return PreparedRequest(old.state, Request(rows, final.prior), unlearner, carry)

    def masked(self, remainder: Remainder, n_erased: int) -> tuple[Self, bool]:
        return self, True

    def reindex(self, prep: Any) -> Self:
        sources, state = _sources(self.preprocessor, prep), self.state
        point, hessian = state.mean, state.curvature.hessian
        if not np.array_equal(sources, np.arange(len(point))):
            point, hessian = selected(point, sources), selected(hessian, sources)
        return self._of(prep, point, hessian, state.accumulated, self.magnitudes)

    @functools.cached_property
    def marginal(self) -> State:
        size, state = self.preprocessor.n_parameters, self.state
        covariance = state.curvature.solve(np.eye(size, state.mean.size))[:, :size]
        return replace(state, mean=state.mean[:size], curvature=Dense(np.linalg.inv(covariance)))

    def skewed(self, draws: Vectors) -> Vectors:
        """Bends each log standard deviation s to the shape that it has in a balanced design.

        There K + 1 levels give it the negative log likelihood

            K (log v + V / v) / 2,    v = exp(2 s) + c,

        where c is the sampling variance of one level's effect. The slope and the curvature at the
        mode settle c and V. Each draw keeps its rank.
        """
        prep, q, draws = self.preprocessor, self.marginal.posterior, draws.copy()
        model, variances = prep.model, np.linalg.inv(q.precision).diagonal()
        sizes = [
            [len(own.codes)] * f.n_scales for f, own in zip(model.factors, prep.groups, strict=True)
        ]
        slopes = prep.prior.precision @ (q.mean - prep.prior.mean)
        for i, count in zip(
            prep.n_columns + np.flatnonzero(model.log_sds),
            np.concatenate(sizes)[np.flatnonzero(model.log_sds)] - 1,
            strict=True,
        ):
            of_prior, slope, sd = prep.prior.precision[i, i], -slopes[i], variances[i] ** 0.5
            curvature = 1 / variances[i] - of_prior
            # The share of v that is exp(2 s), and V / v, both at the mode.
            root = max(slope**2 + count * (curvature / 2 - slope), 0.0) ** 0.5
            share = np.clip((slope + root) / count, 1e-9, 1.0)
            ratio = max(1 - slope / (count * share), 0.0)
            moves = sd * np.linspace(-12, 12, 2401)
            v = 1 + share * np.expm1(2 * moves)
            energy = count * (np.log(v) + ratio / v) / 2 + moves * (
                slopes[i] + of_prior * moves / 2
            )
            mass = np.cumsum(np.exp(energy.min() - energy))
            ranks = scipy.special.ndtr((draws[:, i] - q.mean[i]) / sd)
            draws[:, i] = q.mean[i] + np.interp(ranks * mass[-1], mass, moves + sd / 200)
        return draws

    def certificates(self, retained: Iterable[Rows], n_erased: int) -> Any:
        refit = self.fitted(self.preprocessor, retained, Sampling())
        q, other = (Gaussian(own.state.mean, own.state.precision) for own in (self, refit))
        needs = ("the refit converged",)
        kl = Certificate("kl_to_refit", "this model", "exact", RERUN, assumptions=needs)
        kl = kl.at(float(F.kl(q, other)))
        shown = self.marginal.posterior, refit.marginal.posterior
        return (kl, attacker_limit(kl)), contour_data(self.preprocessor.names, None, *shown)

    def parts(self) -> Parts:
        sums = {} if self.magnitudes is None else {"magnitudes": self.magnitudes}
        return {}, {"mean": self.state.mean, "hessian": self.state.curvature.hessian} | sums

    @classmethod
    def from_parts(cls, prep: Any, accumulated: AccumulatedError, parts: Parts) -> Self:
        arrays, size = parts[1], len(_sources(prep, prep))
        require_shapes(arrays, {"mean": (size,), "hessian": (size, size)})
        sums = stored_magnitudes(prep, arrays)
        return cls._of(prep, arrays["mean"], arrays["hessian"], accumulated, sums)


def _sources(old: MixedPreprocessor, new: MixedPreprocessor) -> Positions:
    """Gives the position of each new parameter among the old ones, or -1 if it has none."""
    sources, start = [parameters_for(old, new)], old.n_parameters
    for i in old.model.kept:
        places, size = old.groups[i].places(new.groups[i].codes)[:, None], old.model.factors[i].size
        sources.append(np.where(places < 0, -1, start + places * size + np.arange(size)).ravel())
        start += len(old.groups[i].codes) * size
    return np.concatenate(sources)

"""A stored Gaussian posterior, with any draws of the exact posterior beside it."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

import numpy as np

from avu import functional as F
from avu.core.errors import InputError, warn
from avu.core.noise import Secret
from avu.core.rows import Rows, request_size
from avu.models.expectations import DenseThirdOrder
from avu.models.groups import Arrow, GroupedThird
from avu.models.prediction import Prediction, predict
from avu.statistics.curvature import Dense
from avu.statistics.estimate import AccumulatedError, Remainder
from avu.statistics.magnitudes import Magnitudes, outliers_in
from avu.statistics.sketch import Sketch
from avu.statistics.state import State
from avu.store.coordinates import CoordinateChange, parameters_of, reindex, without_empty_levels
from avu.store.draws import Sampling, gaussian_of, moments_of
from avu.store.exact import Exact
from avu.store.gaussian_fit import fit_state
from avu.store.outliers import (
    ambiguity_of_fit,
    error_among_outliers,
    error_of_slopes,
    fitted_magnitudes,
    magnitudes_of_numbers,
    numbers_of,
    stored_magnitudes,
)
from avu.store.posterior import Posterior
from avu.store.preprocessor import Preprocessor
from avu.store.snapshot import Parts, PreparedRequest, Snapshot, require_shapes
from avu.tables.table import MAX_PARAMETERS, whole
from avu.unlearners import residue
from avu.unlearners.amortized import Weights, load_weights
from avu.unlearners.draws import MoveDraws
from avu.unlearners.hierarchical import by_groups
from avu.unlearners.methods import DEFAULT, Method, method_for
from avu.unlearners.unlearner import Request

_GROUPED = ("shared_third", "own_third", "shared_fourth", "own_fourth")


@dataclass(frozen=True)
class GaussianSnapshot(Snapshot):
    """Its coordinates follow from its rows, so each request carries the state into new ones.

    Attributes:
        magnitudes: The sums that show gross outliers. An older file has none.
    """

    magnitudes: Magnitudes | None = None

    max_parameters = MAX_PARAMETERS

    @classmethod
    def network(cls, run: Any) -> Weights | None:
        if run is None:
            return None
        weights = run if isinstance(run, Weights) else load_weights(Path(run))
        if not weights.provenance.simulated:
            risk = "this unlearner was trained on a real table"
            warn(f"{risk}; no request erases rows from its weights")
        return weights

    @classmethod
    def fitted(cls, prep: Preprocessor, raw: Iterable[Rows], sampling: Sampling) -> Self:
        state = fit_state(prep, raw, sampling)
        return cls(prep, state, fitted_magnitudes(prep, state, raw))

    def method(self, asked: Any, given: Weights | None, own: Weights | None) -> Method:
        """Weights that come with a request must suit the model. Its own did at the fit."""
        if isinstance(asked, Weights):
            if given:
                raise InputError("give a trained network as method or as unlearner, not as both")
            self.network(asked)
        method = method_for(self.state.curvature, asked, weights=given)
        policy: Any = method.unlearner
        policy.check_weights(self.preprocessor.model, self.state)
        return method._replace(unlearner=replace(policy, weights=policy.weights or own))

    def prepared(self, after: Preprocessor, raw: Rows, unlearner: Any) -> PreparedRequest:
        """For a series, `raw` holds the terms that change, in the fit's coordinates already."""
        cls, prep, state = type(self), self.preprocessor, self.state
        regression = state.draws is None and not (prep.program or prep.series)
        # A method or a network that was asked for is the one that runs.
        by_default = unlearner.name == DEFAULT and not unlearner.weights
        exact = regression and by_default and after.cross_products
        if exact and (end := without_empty_levels(after)).cross_products:
            request = Request(raw, end.prior)
            return PreparedRequest(state, request, Exact(end), lambda new: cls(end, new))
        joins = after.sums.n_rows > prep.sums.n_rows
        change = CoordinateChange(prep, after, state if regression and not joins else None)
        terms = raw if prep.series else change.terms(raw)
        if regression and joins:
            state = change.warm_start(state, terms._replace(weight=-terms.weight))
        request = Request(terms.padded(request_size(len(terms.y))), change.refit_prior)
        empty = after.empty_groups
        if state.draws is None:
            unlearner = by_groups(prep.model, state, unlearner, empty)
        else:
            emptied = empty & ~prep.empty_groups
            unlearner = MoveDraws(unlearner, empty, emptied, prep.scaling.scale[-1], Secret())

        def carry(new: State) -> Snapshot:
            return self._with_outliers(cls(*change.carry(new)), raw, state, new)

        return PreparedRequest(state, request, unlearner, carry)

    def _with_outliers(self, result: Self, raw: Rows, old: State, new: State) -> Self:
        """Gives a request's result its sums by magnitude, and the error that its outliers add."""
        if self.magnitudes is None:
            return result
        prep, accumulated = self.preprocessor, result.state.accumulated
        assert accumulated is not None
        sums = self.magnitudes - (changed := magnitudes_of_numbers(prep, [raw]))
        if prep.program or prep.schema.groups:
            error = error_of_slopes(sums, self, result)
        else:
            error = error_among_outliers(prep, sums, changed, old, new)
            # It belongs to the fit, so it does not build up over requests.
            noise = np.maximum(accumulated.noise, ambiguity_of_fit(prep, sums, old))
            accumulated = accumulated._replace(noise=noise)
        accumulated = accumulated._replace(steps=accumulated.steps + error)
        return replace(
            result, state=replace(result.state, accumulated=accumulated), magnitudes=sums
        )

    def masked(self, remainder: Remainder, n_erased: int) -> tuple[Self, bool]:
        prep = self.preprocessor
        groups = prep.program.sparse if prep.program else None
        unread = None if prep.program else parameters_of(prep, prep.unread)
        if groups:
            unread = np.isin(np.arange(prep.n_parameters), groups.own[prep.empty_groups])
        state, partial = residue.masked(self.state, remainder, n_erased, Secret(), groups, unread)
        return replace(self, state=state), partial

    def stand_out(self, raw: Rows) -> bool:
        sums, schema = self.magnitudes, self.preprocessor.schema
        return sums is not None and bool(outliers_in(sums).among(numbers_of(schema, raw)).any())

    @property
    def outlying_columns(self) -> list[str]:
        if self.magnitudes is None:
            return []
        numbers = [name for name, level in self.preprocessor.schema.terms if level is None]
        return [numbers[place] for place in outliers_in(self.magnitudes).columns]

    def reindex(self, prep: Preprocessor) -> Self:
        return replace(self, preprocessor=prep, state=reindex(self.state, self.preprocessor, prep))

    @property
    def statistic(self) -> str:
        return "sketch" if self.state.higher and self.state.higher.coverage < 1 else self.state.rung

    @property
    def posterior(self) -> Posterior:
        prep, state = self.preprocessor, self.marginal
        if state.draws is not None:
            return Posterior(prep.names, *moments_of(prep.to_raw(state.draws)))
        root = prep.unscaling.matrix @ state.curvature.sample(np.eye(state.mean.size)).T
        return Posterior(prep.names, prep.to_raw(state.mean), np.asarray(root @ root.T))

    def predicted(self, rows: Rows, level: float) -> Prediction:
        return predict(self.preprocessor.model, gaussian_of(self.state), rows, level)

    def influence(self, other: State) -> float:
        """It is KL(this || the other)."""
        return float(F.kl(self.state, other))

    def certificates(self, retained: Iterable[Rows], n_erased: int) -> Any:
        from avu.store.gaussian_certificates import certificates_of  # slow to import

        return certificates_of(self.preprocessor, self.state, whole(retained), n_erased)

    def parts(self) -> Parts:
        state, higher = self.state, self.state.higher
        arrays = {"mean": state.mean, "precision": state.precision}
        if state.draws is not None:
            arrays["draws"] = state.draws
        if self.magnitudes is not None:
            arrays["magnitudes"] = self.magnitudes
        if isinstance(higher, GroupedThird):
            arrays |= dict(zip(_GROUPED, (*higher.third, *higher.fourth), strict=True))
        elif higher:
            arrays |= higher.packed() if isinstance(higher, Sketch) else higher._asdict()
        return {}, arrays

    @classmethod
    def from_parts(cls, prep: Preprocessor, accumulated: AccumulatedError, parts: Parts) -> Self:
        arrays, size = parts[1], prep.n_parameters
        higher: Any = None
        ranks, draws = {"mean": 1, "precision": 2}, arrays.get("draws")
        if "slices" in arrays:
            higher = Sketch.unpacked(arrays)
            ranks |= {"scale": 0, "trace": 1, "fourth_trace": 2}
        elif _GROUPED[0] in arrays:
            higher = _grouped(prep, [arrays[key] for key in _GROUPED])
        elif "third" in arrays:
            higher = DenseThirdOrder(arrays["third"], arrays["fourth_trace"])
            ranks |= {"third": 3, "fourth_trace": 2}
        require_shapes(arrays, {key: (size,) * rank for key, rank in ranks.items()})
        if draws is not None:
            require_shapes(arrays, {"draws": (*draws.shape[:2], size)})
        sums = stored_magnitudes(prep, arrays)
        np.linalg.cholesky(arrays["precision"])
        stored = np.array(prep.total_weight), prep.prior, Dense(arrays["precision"]), arrays["mean"]
        return cls(prep, State(*stored, higher, 1.0, accumulated=accumulated, draws=draws), sums)


def _grouped(prep: Preprocessor, parts: list[np.ndarray]) -> GroupedThird:
    if not (prep.program and (groups := prep.program.sparse)):
        raise ValueError("the model has no groups")
    (k, b), g = groups.own.shape, len(groups.shared)
    if [part.shape for part in parts] != [(g, g, g), (k, b, g + b, g + b), (g, g), (k, b, g + b)]:
        raise ValueError("an array has the wrong shape")
    return GroupedThird(groups, Arrow(*parts[:2]), Arrow(*parts[2:]))

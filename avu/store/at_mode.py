"""A stored model at its mode: its fit, its requests, what it hands back, and its part of a file."""

import functools
import math
from collections.abc import Iterable
from dataclasses import asdict, dataclass, fields, replace
from pathlib import Path
from typing import Any, Self

import numpy as np
import scipy

from avu import functional as F
from avu.core.arrays import Status, require_ok, selected
from avu.core.noise import Secret
from avu.core.progress import progress_bar
from avu.core.rows import CHUNK, Rows
from avu.learners import mode
from avu.migrations.wide_run import pass_over_network
from avu.models.head_hessian import Symmetric
from avu.models.heads import ClassifierHead, head_of
from avu.models.prediction import Prediction
from avu.statistics.blocks import MAX_WHOLE_PARAMETERS
from avu.statistics.by_class import ByClass
from avu.statistics.estimate import AccumulatedError, Remainder
from avu.statistics.inverse import StoredInverse
from avu.statistics.magnitudes import EDGES, Outliers, outliers_in
from avu.statistics.proof import Proof
from avu.statistics.state import State
from avu.statistics.traces import ThirdOrderTraces
from avu.store.adopted import BALANCED
from avu.store.coordinates import parameters_for, without_empty_levels
from avu.store.draws import Sampling
from avu.store.posterior import Posterior, WidePosterior
from avu.store.preprocessor import Preprocessor
from avu.store.snapshot import Parts, PreparedRequest, Snapshot, require_shapes
from avu.tables.inference import Roles
from avu.tables.table import each_part
from avu.unlearners import head_residue
from avu.unlearners.amortized import Weights
from avu.unlearners.head import Reweighting
from avu.unlearners.methods import DEFAULT, Method, method_for
from avu.unlearners.unlearner import Info, Repair, Request, Unlearner

# How near its mode, in nats, the refit of a certificate is.
_REFIT_ERROR = 1e-18
_BY_CLASS = "class_gradients", "class_hessians"


@dataclass(frozen=True)
class AtMode(Snapshot):
    """It stays in the raw columns' coordinates. Only an adopted model's prior follows its rows.

    Attributes:
        by_class: The sums that balanced class weights need, or None.
    """

    state: State[StoredInverse]
    by_class: ByClass | None = None

    max_parameters = MAX_WHOLE_PARAMETERS
    polishes = many_passes = True
    statistic = "mode"

    @classmethod
    def objection(cls, roles: Roles) -> str | None:
        if roles.formula is not None:
            return "learner='mode' takes no formula; put its terms in the table"
        return roles.trials and "learner='mode' takes no trials; give each trial a row"

    @classmethod
    def network(cls, run: Any) -> None:
        if run is not None:
            pass_over_network(Path(run))

    @classmethod
    def fitted(cls, prep: Preprocessor, raw: Iterable[Rows], sampling: Sampling) -> Self:
        with progress_bar("fitting", unit=" passes") as bar:
            learner = mode.Mode(bool(prep.settings.noise), bar.update)
            start = None if sampling.start is None else prep.penalty._replace(mean=sampling.start)
            options: Any = {"prior": prep.penalty, "learner": learner, "start": start}
            state, fit = F.learn(prep.model, each_part(prep.weighted, raw), **options)
        require_ok(fit.status, "the fit")
        return cls(prep, replace(state, n_rows=np.array(prep.total_weight)))._with_sums_of(raw)

    def _with_sums_of(self, raw: Iterable[Rows]) -> Self:
        adopted = self.preprocessor.settings.adopted
        balanced = adopted and adopted.class_weight == BALANCED
        return replace(self, by_class=self._sums_of(raw) if balanced else None)

    def _sums_of(self, raw: Iterable[Rows]) -> ByClass:
        head, n_classes = self.state.curvature.head, self.preprocessor.model.n_labels
        return ByClass.of(head, n_classes, head.coefficients(self.state.mean), raw)

    def _at(self, state: State) -> Self:
        """Gives it with another state, whose point the classes' own sums follow."""
        step = state.curvature.head.coefficients(state.mean - self.state.mean)
        return replace(self, state=state, by_class=self.by_class and self.by_class.moved(step))

    def method(self, asked: Any, given: Weights | None, own: Weights | None) -> Method:
        return method_for(self.state.curvature, asked)

    def prepared(self, after: Preprocessor, raw: Rows, unlearner: Unlearner) -> PreparedRequest:
        def carry(new: State) -> Snapshot:
            by_class = self.by_class and self.by_class.less(self._sums_of([raw]))
            moved = replace(self, preprocessor=after, by_class=by_class)
            counted = replace(new, n_rows=np.array(after.total_weight))
            return moved._at(counted).reindex(without_empty_levels(after))

        state, rows = self.state, after.weighted(raw)
        old, new = self.preprocessor.class_weights, after.class_weights
        if self.by_class and old is not None and new is not None:
            change = Reweighting(*self.by_class.weighted(new - old), new / old)
            unlearner = replace(unlearner, reweighting=change)  # type: ignore[call-arg]
        if new is not None:  # the count that the step leaves must not have the classes' weights
            state = replace(state, n_rows=state.n_rows + rows.n_rows - raw.n_rows)
        return PreparedRequest(state, Request(rows, after.penalty), unlearner, carry)

    def masked(self, remainder: Remainder, n_erased: int) -> tuple[Self, bool]:
        state, partial = head_residue.masked(self.state, remainder, n_erased, secret := Secret())
        masked = self._at(state)
        if (sums := masked.by_class) and (weights := self.preprocessor.class_weights) is not None:
            sums = head_residue.masked_by_class(sums, weights, self.state, state, secret)
        return replace(masked, by_class=sums), partial

    @property
    def _outliers(self) -> Outliers | None:
        sums = self.state.higher and self.state.higher.magnitudes
        return None if sums is None else outliers_in(sums, self.state.curvature.penalty)

    def stand_out(self, raw: Rows) -> bool:
        found = self._outliers
        return found is not None and bool(found.among(raw.x).any())

    @property
    def outlying_columns(self) -> list[str]:
        found, terms = self._outliers, self.preprocessor.schema.terms
        return [] if found is None else [terms[column - 1][0] for column in found.columns]

    def repaired(self, method: Repair, retained: Iterable[Rows]) -> tuple[Self, Info]:
        prep = self.preprocessor
        new, info = super().repaired(method, each_part(prep.weighted, retained))
        new = replace(new, state=replace(new.state, n_rows=np.array(prep.total_weight)))
        return new._with_sums_of(retained) if info.status == Status.OK else new, info

    def reindex(self, prep: Preprocessor) -> Self:
        old, state = self.preprocessor, self.state
        if prep.n_columns == old.n_columns:
            return replace(self, preprocessor=prep)
        columns, sources = old.columns_for(prep.schema), parameters_for(old, prep)
        prior = prep.penalty
        new = replace(
            state,
            prior=prior,
            curvature=state.curvature.select(columns, mode.penalty_of(prep.model, prior)),
            mean=selected(state.mean, sources),
            gradient=None if state.gradient is None else selected(state.gradient, sources),
            higher=state.higher and state.higher.select(columns),
            proof=state.proof and state.proof.narrowed(),
        )
        return type(self)(prep, new)

    @functools.cached_property
    def kl_bound(self) -> float:
        proof, noise = self.state.proof, self.preprocessor.settings.noise
        if not (proof and noise):
            return math.inf
        return proof.kl(self.state.mean, self.state.curvature.penalty, noise)

    @property
    def posterior(self) -> Posterior:
        state = self.state
        return WidePosterior(self.preprocessor.names, np.array(state.mean), state.curvature)

    def influence(self, other: State) -> float:
        """It is half the squared step, in the present Hessian."""
        step = self.state.curvature.head.coefficients(other.mean - self.state.mean)
        return float((step * self._hessian.times(step)).sum() / 2)

    @functools.cached_property
    def _hessian(self) -> Symmetric:
        return self.state.curvature.inverse.inverse()

    def predicted(self, rows: Rows, level: float) -> Prediction:
        """At the point. The intervals are Laplace's, on the scale of each class's log odds."""
        head, inverse = self.state.curvature.head, self.state.curvature.inverse
        t = head.predictors(head.coefficients(self.state.mean), rows)
        z = scipy.special.ndtri((1 + level) / 2)
        covariances = np.concatenate([inverse.of_rows(piece.x) for piece in rows.pieces(CHUNK)])
        if not isinstance(head, ClassifierHead):
            reach = z * covariances[:, 0, 0].clip(0) ** 0.5
            means = t[:, 0], t[:, 0] - reach, t[:, 0] + reach
            return Prediction(*(means if head.quadratic else np.exp(means)))
        log_p, odds, reach = head.log_probabilities(t).T, [], []
        for k, own in enumerate(head.logits):
            others = np.delete(log_p, k, 1)
            rest = np.logaddexp.reduce(others, 1)
            slope = own - np.exp(others - rest[:, None]) @ np.delete(head.logits, k, 0)
            odds.append(log_p[:, k] - rest)
            reach.append(z * np.vecdot(np.matvec(covariances, slope), slope).clip(0) ** 0.5)
        ends = (scipy.special.expit(np.array(odds) + sign * np.array(reach)) for sign in (0, -1, 1))
        return Prediction(*(end.T if head.n_classes else end[1] for end in ends))

    def certificates(self, retained: Iterable[Rows], n_erased: int) -> Any:
        from avu.certificates.rerun import point_certificates  # slow to import
        from avu.reports.report import Contours

        model, state = self.preprocessor.model, self.state
        polish = replace(method_for(state.curvature, DEFAULT).polish, tolerance=_REFIT_ERROR)
        retained = each_part(self.preprocessor.weighted, retained)
        refit, info = F.repair(model, replace(state, proof=None), retained, method=polish)
        require_ok(info.status, "the refit")
        points = state.curvature.head.coefficients(np.stack([state.mean, refit.mean]))
        error = mode.objective_of(model, state.prior, retained).error(*points)
        noise, gap = self.preprocessor.settings.noise, state.mean - refit.mean
        return point_certificates(error, gap, noise, self.kl_bound), Contours()

    def parts(self) -> Parts:
        state = self.state
        proof = state.proof and {key: float(own) for key, own in asdict(state.proof).items()}
        arrays = {"mean": state.mean, "inverse": state.curvature.inverse.blocks}
        arrays |= dict(zip(_BY_CLASS, self.by_class or (), strict=False))
        return {"proof": proof}, arrays | {
            k: v for k, v in state.higher._asdict().items() if v is not None
        }

    @classmethod
    def from_parts(cls, prep: Preprocessor, accumulated: AccumulatedError, parts: Parts) -> Self:
        (header, arrays), head, c, prior = parts, head_of(prep.model), prep.n_columns, prep.penalty
        j, r = head.pairs.shape
        shapes = {"inverse": (r * (r + 1) // 2, c, c), "trace": (j, r, c), "sizes": (3, j)}
        shapes |= {"magnitudes": (3, len(EDGES), c)} if "magnitudes" in arrays else {}
        by_class = None
        if (adopted := prep.settings.adopted) and adopted.class_weight == BALANCED:
            k, by_class = prep.model.n_labels, ByClass(*(arrays[name] for name in _BY_CLASS))
            shapes |= dict(zip(_BY_CLASS, [(k, r, c), (k, *shapes["inverse"])], strict=True))
        require_shapes(arrays, shapes | {"mean": (prep.n_parameters,)})
        if proof := header["proof"]:
            proof = Proof(*(float(proof[field.name]) for field in fields(Proof)))
        penalty = mode.penalty_of(prep.model, prior)
        curvature = StoredInverse(head, penalty, Symmetric(arrays["inverse"]))
        traces = ThirdOrderTraces(arrays["trace"], arrays["sizes"], arrays.get("magnitudes"))
        stored = np.array(prep.total_weight), prior, curvature, arrays["mean"], traces
        return cls(prep, State(*stored, 0.0, accumulated=accumulated, proof=proof), by_class)

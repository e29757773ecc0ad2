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
from avu.core.arrays import require_ok, selected
from avu.core.gaussian import IndependentNormal
from avu.core.noise import Secret
from avu.core.progress import progress_bar
from avu.core.rows import CHUNK, Rows
from avu.learners import mode
from avu.migrations.wide_run import pass_over_network
from avu.models.head_hessian import Symmetric
from avu.models.heads import ClassifierHead, head_of
from avu.models.prediction import Prediction
from avu.statistics.estimate import AccumulatedError, Remainder
from avu.statistics.inverse import StoredInverse
from avu.statistics.magnitudes import EDGES
from avu.statistics.proof import Proof
from avu.statistics.state import State
from avu.statistics.traces import ThirdOrderTraces
from avu.store.coordinates import parameters_for, without_empty_levels
from avu.store.draws import Sampling
from avu.store.posterior import Posterior, WidePosterior
from avu.store.preprocessor import Preprocessor
from avu.store.snapshot import Parts, PreparedRequest, Snapshot, require_shapes
from avu.tables.inference import Roles
from avu.unlearners import head_residue
from avu.unlearners.amortized import Weights
from avu.unlearners.methods import Method, method_for
from avu.unlearners.polish import HeadPolish
from avu.unlearners.unlearner import Request, Unlearner

# How near its mode, in nats, the refit of a certificate is.
_REFIT_ERROR = 1e-18


@dataclass(frozen=True)
class AtMode(Snapshot):
    """It does not standardise, so a request changes neither its coordinates nor its prior."""

    state: State[StoredInverse]

    max_parameters = mode.MAX_PARAMETERS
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
            state, fit = F.learn(prep.model, raw, prior=_prior(prep), learner=learner)
        require_ok(fit.status, "the fit")
        return cls(prep, state)

    def method(self, asked: Any, given: Weights | None, own: Weights | None) -> Method:
        return method_for(self.state.curvature, asked)

    def prepared(self, after: Preprocessor, raw: Rows, unlearner: Unlearner) -> PreparedRequest:
        def carry(new: State) -> Snapshot:
            counted = replace(new, n_rows=np.array(after.total_weight))
            return type(self)(after, counted).reindex(without_empty_levels(after))

        return PreparedRequest(self.state, Request(raw, self.state.prior), unlearner, carry)

    def masked(self, remainder: Remainder, n_erased: int) -> tuple[Self, bool]:
        state, partial = head_residue.masked(self.state, remainder, n_erased, Secret())
        return replace(self, state=state), partial

    def reindex(self, prep: Preprocessor) -> Self:
        old, state = self.preprocessor, self.state
        if prep.n_columns == old.n_columns:
            return type(self)(prep, state)
        columns, sources = old.columns_for(prep.schema), parameters_for(old, prep)
        prior = _prior(prep)
        new = replace(
            state,
            prior=prior,
            curvature=state.curvature.select(columns, mode.penalty_of(prep.model, prior)),
            mean=selected(state.mean, sources),
            gradient=None if state.gradient is None else selected(state.gradient, sources),
            higher=state.higher.select(columns),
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
            return Prediction(t[:, 0], t[:, 0] - reach, t[:, 0] + reach)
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
        polish = HeadPolish(None, _REFIT_ERROR)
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
        return {"proof": proof}, arrays | {
            k: v for k, v in state.higher._asdict().items() if v is not None
        }

    @classmethod
    def from_parts(cls, prep: Preprocessor, accumulated: AccumulatedError, parts: Parts) -> Self:
        (header, arrays), head, c, prior = parts, head_of(prep.model), prep.n_columns, _prior(prep)
        j, r = head.pairs.shape
        shapes = {"inverse": (r * (r + 1) // 2, c, c), "trace": (j, r, c), "sizes": (3, j)}
        shapes |= {"magnitudes": (3, len(EDGES), c)} if "magnitudes" in arrays else {}
        require_shapes(arrays, shapes | {"mean": (prep.n_parameters,)})
        if proof := header["proof"]:
            proof = Proof(*(float(proof[field.name]) for field in fields(Proof)))
        penalty = mode.penalty_of(prep.model, prior)
        curvature = StoredInverse(head, penalty, Symmetric(arrays["inverse"]))
        traces = ThirdOrderTraces(arrays["trace"], arrays["sizes"], arrays.get("magnitudes"))
        stored = np.array(prep.total_weight), prior, curvature, arrays["mean"], traces
        return cls(prep, State(*stored, 0.0, accumulated=accumulated, proof=proof))


def _prior(prep: Preprocessor) -> IndependentNormal:
    settings = prep.settings
    return prep.model.prior(prep.n_columns, settings.prior_scale, settings.intercept_scale)

"""A stored model at its mode: its fit, its requests, what it hands back, and its part of a file."""

import functools
import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np
import scipy

from avu.core.arrays import Array
from avu.core.errors import InputError
from avu.core.noise import Secret
from avu.core.progress import progress_bar
from avu.core.rows import CHUNK, Rows
from avu.mode import point, residue
from avu.mode.certified_removal import CertifiedRemoval
from avu.mode.correction import ThirdOrderTraces
from avu.mode.curvature import Symmetric
from avu.mode.descent import Objective
from avu.mode.heads import Classifier, Head
from avu.mode.old_runs import pass_over_network
from avu.mode.penalty import Penalty, penalty_of
from avu.mode.point import Mode
from avu.mode.proof import Proof
from avu.statistics.estimate import AccumulatedError
from avu.store.coordinates import reindex, without_empty_levels
from avu.store.preprocessor import Preprocessor, Snapshot
from avu.tables.schema import Schema
from avu.unlearners.remainder import Remainder

_READ_RETAINED = ("polish", "certified_removal", "retrain")
_METHODS = ("avu", *point.METHODS, *_READ_RETAINED)
# Where a polish ends if no finite tolerance is given, in nats.
_POLISHED = 1e-8
# The file's keys, in their order.
_PROOF = "gradient plain_gradient slack plain_slack reach plain_reach bend widest stiffest".split()  # noqa: SIM905
_SKEW = ("trace", "sizes")


class Choice(NamedTuple):
    """The method that a request asks for."""

    name: str

    @classmethod
    def of(cls, method: Any, run: Any = None) -> Self:
        if not (isinstance(method, str) and method in _METHODS):
            known = ", ".join(_METHODS)
            raise InputError(f"a model at its mode has the methods {known}, and not {method!r}")
        if run is not None:
            pass_over_network(Path(run), stacklevel=5)
        return cls(method)

    def step(self, mode: Mode) -> str:
        """The update that runs on the erased rows. One that reads the retained rows comes after."""
        if self.name in ("avu", "cubic", "polish"):
            return "newton" if mode.head.quadratic else "cubic"
        return "none" if self.reads_retained else self.name

    @property
    def refits(self) -> bool:
        return self.name == "retrain"

    @property
    def reads_retained(self) -> bool:
        return self.name in _READ_RETAINED


def _head(preprocessor: Preprocessor) -> Head:
    if preprocessor.settings.model == "ridge":
        return Head()
    return Classifier(
        preprocessor.model.n_outputs if preprocessor.settings.model == "softmax" else None
    )


def _penalty(preprocessor: Preprocessor) -> Penalty:
    return penalty_of(
        preprocessor.n_columns,
        preprocessor.settings.prior_scale,
        preprocessor.settings.intercept_prior,
    )


def with_columns_of(schema: Schema, state: "Snapshot | AtMode") -> "Snapshot | AtMode":
    """Either kind of state under a schema with more levels, whose parameters have their prior."""
    preprocessor = state.preprocessor.reindex(schema)
    return (
        state.reindex(preprocessor) if isinstance(state, AtMode) else reindex(state, preprocessor)
    )


def objective_of(preprocessor: Preprocessor, raw: Iterable[Rows]) -> Objective:
    return Objective(_head(preprocessor), _penalty(preprocessor), raw)


@dataclass(frozen=True)
class AtMode:
    """What `Snapshot` is to a Gaussian posterior."""

    preprocessor: Preprocessor
    statistic: Mode

    draws = None

    @classmethod
    def fitted(cls, preprocessor: Preprocessor, raw: Iterable[Rows]) -> Self:
        with progress_bar("fitting", unit=" passes") as bar:
            objective = replace(objective_of(preprocessor, raw), on_pass=bar.update)
            return cls(preprocessor, point.learn(objective, bool(preprocessor.settings.noise)))

    @functools.cached_property
    def kl_estimate(self) -> float:
        return float(self.statistic.accumulated.kl)

    @functools.cached_property
    def kl_bound(self) -> float:
        return self.statistic.kl_bound(self.preprocessor.settings.noise)

    @property
    def unproved(self) -> bool:
        return bool(self.preprocessor.settings.noise) and math.isinf(self.kl_bound)

    @property
    def diagnostics(self) -> dict[str, float]:
        proof = self.statistic.proof
        return {"distance_bound": proof.distance} if proof else {}

    def advice(self, large: bool) -> list[str]:
        trouble = "the proof's condition fails, so the bound is infinite" if self.unproved else ""
        trouble = trouble or large * "the estimate is large"
        return (
            [f"{trouble}; refit with `avu refit`, or polish at the next request"] if trouble else []
        )

    def without(
        self, remaining: Preprocessor, rows: Rows, choice: Choice
    ) -> tuple[Self, Remainder] | None:
        """None if the update is not finite."""
        try:
            with np.errstate(all="ignore"):
                mode, remainder = point.unlearn(self.statistic, rows, choice.step(self.statistic))
        except np.linalg.LinAlgError:
            return None
        if not (np.isfinite(mode.w).all() and np.isfinite(mode.accumulated.kl)):
            return None
        new = replace(
            self, preprocessor=remaining, statistic=replace(mode, n_rows=remaining.total_weight)
        )
        return new.reindex(without_empty_levels(remaining)), remainder

    def masked(self, remainder: Remainder, n_erased: int) -> tuple[Self, bool]:
        """With the noise that hides a request's residue, and whether that noise falls short."""
        mode, partial = residue.masked(self.statistic, remainder, n_erased, Secret())
        return replace(self, statistic=mode), partial

    def reindex(self, preprocessor: Preprocessor) -> Self:
        if preprocessor.n_columns == self.preprocessor.n_columns:
            return replace(self, preprocessor=preprocessor)
        mode = self.statistic.select(
            self.preprocessor.columns_for(preprocessor.schema), _penalty(preprocessor)
        )
        return replace(self, preprocessor=preprocessor, statistic=mode)

    def polished(
        self, raw: Iterable[Rows], tolerance: float | None
    ) -> tuple[Self, Mapping[str, float]]:
        aim = _POLISHED if tolerance is None or math.isinf(tolerance) else tolerance
        mode, n_passes, renewed = point.polish(
            self.statistic, objective_of(self.preprocessor, raw), aim
        )
        return replace(self, statistic=mode), {"n_passes": n_passes, "renewed_hessian": renewed}

    def removed(self, erased: Rows, raw: Iterable[Rows]) -> tuple[Self, Mapping[str, float]]:
        """The baseline's step. Its guarantee needs a perturbed fit, so only ours is recorded."""
        objective = objective_of(self.preprocessor, raw)
        removal = CertifiedRemoval.of(objective, self.statistic.w).without(erased, objective)
        mode = point.moved_to(self.statistic, objective, removal.w)
        return replace(self, statistic=mode), {"residual_bound": removal.residual}

    def predicted(self, rows: Rows, level: float) -> tuple[Array, Array, Array]:
        """At the point. The intervals are Laplace's, on the scale of each class's log odds."""
        head, inverse = self.statistic.head, self.statistic.inverse
        t, z = head.predictors(self.statistic.w, rows), scipy.special.ndtri((1 + level) / 2)
        covariances = np.concatenate([inverse.of_rows(piece.x) for piece in rows.pieces(CHUNK)])
        if not isinstance(head, Classifier):
            reach = z * covariances[:, 0, 0].clip(0) ** 0.5
            return t[:, 0], t[:, 0] - reach, t[:, 0] + reach
        log_p, odds, reach = head.log_probabilities(t).T, [], []
        for k, own in enumerate(head.logits):
            others = np.delete(log_p, k, 1)
            rest = np.logaddexp.reduce(others, 1)
            slope = own - np.exp(others - rest[:, None]) @ np.delete(head.logits, k, 0)
            odds.append(log_p[:, k] - rest)
            reach.append(z * np.vecdot(np.matvec(covariances, slope), slope).clip(0) ** 0.5)
        ends = (scipy.special.expit(np.array(odds) + sign * np.array(reach)) for sign in (0, -1, 1))
        return tuple(end.T if head.n_classes else end[1] for end in ends)

    def parts(self) -> tuple[dict[str, Any], dict[str, Any]]:
        mode = self.statistic
        proof = mode.proof and {key: float(getattr(mode.proof, key)) for key in _PROOF}
        arrays = {key: getattr(mode.skew, key) for key in _SKEW}
        return {"proof": proof}, {"point": mode.w, "inverse": mode.inverse.blocks, **arrays}

    @classmethod
    def from_parts(
        cls,
        preprocessor: Preprocessor,
        accumulated: AccumulatedError,
        header: dict[str, Any],
        arrays: dict[str, Any],
    ) -> Self:
        head, c = _head(preprocessor), preprocessor.n_columns
        j, r = head.pairs.shape
        shapes = {"point": (r, c), "inverse": (r * (r + 1) // 2, c, c)}
        shapes |= dict(zip(_SKEW, ((j, r, c), (3, j)), strict=True))
        for key, shape in shapes.items():
            part = arrays[key]
            if part.shape != shape or part.dtype != np.float64 or not np.isfinite(part).all():
                raise ValueError("an array has the wrong shape or values")
        proof = header["proof"] and Proof(**{key: float(header["proof"][key]) for key in _PROOF})
        stored = (
            arrays["point"],
            Symmetric(arrays["inverse"]),
            ThirdOrderTraces(*(arrays[key] for key in _SKEW)),
        )
        return cls(
            preprocessor,
            Mode(
                head, _penalty(preprocessor), preprocessor.total_weight, *stored, proof, accumulated
            ),
        )

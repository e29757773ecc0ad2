"""Scrubs against retrained ensembles: tuning them, and reading them out."""

import dataclasses
import time
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from avu.certificates.certificate import Certificate
from avu.evaluation.outcomes import spread
from avu.neural import readouts
from avu.neural.lagrangian import lagrangian_bound
from avu.neural.scrubs import Scrub, Scrubbed, knowledge_of
from avu.neural.trials import Bench, Trial, new_seeds
from avu.values.precision import Array
from avu.values.rows import Rows

Setting = dict[str, float]
GROUPS = ("erased", "retained", "test")
_PAIRS, _RELEARNERS = 2, 3


class Contest:
    """One request. The reference ensemble is retrained from seeds of its own.

    So the ensemble retrained from the learned one's seeds is an independent retrain, and its
    distance from the reference is the noise floor.
    """

    def __init__(
        self,
        bench: Bench,
        rows: Rows,
        test: Rows,
        kind: str,
        members: int,
        rng: np.random.Generator,
    ):
        self.bench, self.model, self.test = bench, bench.learner.model, test
        self.trial: Trial = bench.trial(
            kind, *bench.request(rng, rows, kind), new_seeds(rng, members)
        )
        start = time.perf_counter()
        reference = bench.ensemble(self.trial.retained, new_seeds(rng, members))
        self.retraining_seconds = (time.perf_counter() - start) / members
        self._seed, n = int(rng.integers(2**31)), len(rows.y)
        self._rows = jax.device_put(
            jax.tree.map(lambda *parts: np.concatenate(parts), self.trial.rows, test)
        )
        kept = np.delete(np.arange(n), self.trial.index)
        self._groups = dict(
            zip(GROUPS, (self.trial.index, kept, n + np.arange(len(test.y))), strict=True)
        )
        self._reference = readouts.behaviour(self.model, reference, self._rows)[0]

    def scrubbed(self, method: Scrub | None, setting: Setting) -> Scrubbed:
        """With no method, the retrained ensemble."""
        if method is None:
            return jax.vmap(Scrubbed.exactly)(self.trial.retrained)
        return self.trial.scrubbed(self.bench.learner, method, setting)

    def scores(self, scrubbed: Scrubbed) -> dict[str, Any]:
        pooled, wrong, losses = jax.device_get(
            readouts.behaviour(self.model, self._draws(scrubbed), self._rows)
        )
        kls = readouts.predictive_kl(pooled, self._reference)
        information = float(readouts.mean_information(self.model, scrubbed, self.trial.retrained))
        return {
            "predictive_kl": float(kls.mean()),
            "information": information if information >= 0 else np.inf,
            **{f"predictive_kl_{name}": float(kls[at].mean()) for name, at in self._groups.items()},
            **{f"error_{name}": float(wrong[:, at].mean()) for name, at in self._groups.items()},
            **{f"loss_{name}": float(losses[:, at].mean()) for name, at in self._groups.items()},
        }

    def read_out(self, method: Scrub | None, setting: Setting) -> dict[str, Any]:
        scrubbed, trial = jax.block_until_ready(self.scrubbed(method, setting)), self.trial
        seconds = self.retraining_seconds if method is None else self._seconds(method, setting)
        some = slice(min(_RELEARNERS, len(trial.retrained)))
        parts = self._draws(scrubbed)[some], trial.known.weights[some], trial.known.origin[some]
        epochs = readouts.relearning_epochs(self.bench.learner, *parts, trial.rows, trial.erased)
        return {
            **self.scores(scrubbed),
            "relearning_epochs": float(np.median(np.asarray(epochs))),
            "seconds": seconds,
        }

    def bound(self, method: Scrub, setting: Setting, confidence: float) -> Certificate:
        scrubbed = self.scrubbed(method, setting)
        scores, noised = self.scores(scrubbed), scrubbed._replace(mean=self.trial.retrained)
        losses = np.asarray(readouts.behaviour(self.model, self._draws(noised, 16), self._rows)[2])
        gaps = losses[:, self._groups["test"]].mean(1) - losses[:, self._groups["retained"]].mean(1)
        terms = scores["loss_retained"], scores["information"], 1 / setting["lambda"], gaps
        certificate = lagrangian_bound(method.name, *terms, self.model.n_outputs, confidence)
        return dataclasses.replace(certificate, measured=scores["loss_test"])

    def _seconds(self, method: Scrub, setting: Setting) -> float:
        """For one network, with the downdate of T(D) if the method reads it."""
        known, start = self.trial.known, time.perf_counter()
        if "T(D)" in method.reads:
            jax.block_until_ready(
                knowledge_of(
                    self.model, known.weights, known.origin, known.stored, self.trial.erased
                )
            )
        jax.block_until_ready(self.scrubbed(method, setting))
        return (time.perf_counter() - start) / len(known.weights)

    def _draws(self, scrubbed: Scrubbed, pairs: int = _PAIRS) -> Array:
        return readouts.draws_of(self.model, pairs, scrubbed, self._seed)


class Candidate(NamedTuple):
    method: Scrub
    settings: list[Setting]


def tuned(candidate: Candidate, contests: Sequence[Contest]) -> Setting:
    """The setting with the lowest predictive KL, on rows that the evaluation never uses."""

    def score(setting: Setting) -> float:
        return sum(
            c.scores(c.scrubbed(candidate.method, setting))["predictive_kl"] for c in contests
        )

    return min(candidate.settings, key=score)


def summarise_method(results: Mapping[str, list[dict[str, Any]]]) -> dict[str, Any]:
    """`results` has each request's read-out, by kind. Figures are means over requests."""

    def mean(rows: list[dict[str, Any]]) -> dict[str, float]:
        return {key: float(np.mean([row[key] for row in rows])) for key in rows[0]}

    pooled = [row for rows in results.values() for row in rows]
    return {
        **mean(pooled),
        **{
            f"kl_{name}": value
            for name, value in spread([row["information"] for row in pooled]).items()
        },
        "kl_kind": "estimate",
        "failed": sum(not np.isfinite(row["predictive_kl"]) for row in pooled),
        "requests": len(pooled),
        "by_kind": {kind: mean(rows) for kind, rows in results.items()},
    }

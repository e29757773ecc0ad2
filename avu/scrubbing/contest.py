"""Scrubs against retrained ensembles: tuning them, attacking them, and what that shows."""

import dataclasses
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import numpy as np

from avu.certificates.certificate import Certificate
from avu.core.arrays import Array
from avu.core.rows import Rows
from avu.reports.outcomes import spread
from avu.reports.report import Findings, Line, Plot, Table
from avu.reports.text import number
from avu.scrubbing import readouts
from avu.scrubbing.amortized import lagrangian_bound
from avu.scrubbing.classifier import Classifier
from avu.scrubbing.readouts import draws_of
from avu.scrubbing.scrubs import Scrub, Scrubbed, knowledge_of
from avu.scrubbing.trials import Bench, Trial, new_seeds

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


@dataclass(frozen=True)
class NetworkLaboratory:
    """Every run has a fresh seed, which the attacker does not know."""

    bench: Bench
    rows: Rows
    methods: Mapping[str, tuple[Scrub, dict[str, float]]]
    rng: np.random.Generator

    @property
    def model(self) -> Classifier:
        return self.bench.learner.model

    @property
    def n_rows(self) -> int:
        return len(self.rows.y)

    def centre(self, rows: Rows) -> Array:
        return self.bench.ensemble(rows, new_seeds(self.rng, 1))[0]

    def releases(self, rows: Rows, erased: Array, rng: np.random.Generator) -> dict[str, Array]:
        trial, seed = (
            self.bench.trial("mislabelled", rows, erased, new_seeds(rng, 1)),
            rng.integers(2**31),
        )
        released = {
            name: np.asarray(
                draws_of(self.model, 1, trial.scrubbed(self.bench.learner, *method), seed)
            )[0]
            for name, method in self.methods.items()
        }
        return {**released, "retrain": trial.retrained[0]}


_SUBJECT = "amortized_scrub"
_COLUMNS = {
    "predictive_kl": "predictive KL",
    "error_erased": "error: erased",
    "error_retained": "retained",
    "error_test": "test",
    "relearning_epochs": "epochs to relearn",
    "information": "information",
}
# Perez-Ortiz et al. (2021), fully connected, quoted second-hand.
_PUBLISHED = {"risk_data_free_prior": 0.3155, "risk_learnt_prior": 0.0279}
_MEANINGS = (
    "Predictive KL is the mean over erased, retained and test rows of KL(unlearned || retrained) "
    "between two ensembles' mean predictions. It can refute a claim of forgetting, and cannot "
    "certify one. The line for retrain is a second, independent retrain: the noise floor.",
    "Information is the KL between the weights of a scrubbed network and of its retrain from the "
    "same seed, both under the scrub's noise. Its mean over all seeds is an upper limit on the KL "
    "between the two distributions; this estimates that mean. It is infinite without noise.",
)


def scrub_findings(description: str, report: Mapping[str, Any]) -> dict[str, Any]:
    methods, audit = report["methods"], report["audits"].get("membership", {})
    attacks = audit.get("methods", {})
    overall = [
        [
            name,
            row["predictive_kl"],
            row["error_test"],
            1000 * row["seconds"],
            attacks.get(name, {}).get("erased", {}).get("auc"),
            attacks.get(name, {}).get("verdict", "-"),
            row["reads"],
        ]
        for name, row in methods.items()
    ]
    headers = ["method", "predictive KL", "test error", "ms", "attack AUC", "attack", "reads"]
    tables = [Table("Means over all requests.", headers, overall)]
    for kind in methods["retrain"]["by_kind"]:
        rows = [
            [name, *(row["by_kind"][kind][key] for key in _COLUMNS)]
            for name, row in methods.items()
        ]
        tables.append(Table(f"Requests of the kind {kind}.", ["method", *_COLUMNS.values()], rows))
    if risks := [row for row in report["certificates"] if row["name"] in _PUBLISHED]:
        rows = [
            [row["method"], row["name"], row["value"], row["measured"], _PUBLISHED[row["name"]]]
            for row in risks
        ]
        caption = (
            "Bounds on the error rate of an unlearned network under weight noise. "
            "The published ones "
            "(Perez-Ortiz et al. 2021) are for MNIST, and for networks trained on the bound itself."
        )
        tables.append(
            Table(caption, ["method", "certificate", "bound", "test error", "published"], rows)
        )
    plots = [
        Plot(
            f"The sweep over lambda, on the first request of the kind {kind}.",
            "information (nats)",
            "loss on the retained rows",
            [
                Line(name, sweep["information"], sweep["loss_retained"])
                for name, sweep in sweeps.items()
            ],
            log_x=True,
            log_y=True,
        )
        for kind, sweeps in report["lambda_sweep"].items()
    ]
    return Findings(description, [*_standing(methods), *_MEANINGS], tables, plots).plain()


def _standing(methods: Mapping[str, Any]) -> list[str]:
    kls = {name: number(row["predictive_kl"]) for name, row in methods.items()}
    rivals = [name for name in methods if name not in (_SUBJECT, "retrain")]
    best = min(rivals, key=lambda name: methods[name]["predictive_kl"])
    own = f"{_SUBJECT} has {kls[_SUBJECT]}, " if _SUBJECT in methods else ""
    return [
        f"In predictive KL, {own}doing nothing has {kls['none']} and the noise floor is "
        f"{kls['retrain']}. The best baseline is {best} ({kls[best]}), "
        f"which reads {methods[best]['reads']}."
    ]

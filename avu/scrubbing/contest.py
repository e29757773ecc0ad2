"""Scrubs against retrained ensembles: tuning them, attacking them, and what that shows."""

import dataclasses
import time
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, TypeAlias

import jax
import numpy as np

from avu.certificates.certificate import Certificate
from avu.core.arrays import Array, Positions, Vector
from avu.core.rows import Rows
from avu.reports.report import Findings, Line, Plot, ReportTable, spread
from avu.reports.text import number
from avu.scrubbing import readouts
from avu.scrubbing.amortized import AmortizedRepair, AmortizedScrub, lagrangian_bound
from avu.scrubbing.classifier import Classifier
from avu.scrubbing.scrubs import Scrub, Scrubbed, knowledge_of
from avu.scrubbing.trials import Bench, new_seeds

Setting: TypeAlias = dict[str, float]
Scores: TypeAlias = dict[str, float]
# Chosen by hand, to keep a read-out quick: pairs of draws from each member, and members relearnt.
_PAIRS, _RELEARNERS = 2, 3
AUDITS = {"mislabelled": "membership", "uniform": "membership_uniform", "class": "membership_class"}
_COLUMNS = {
    "predictive_kl": "predictive KL",
    "error_erased": "error: erased",
    "error_retained": "retained",
    "error_test": "test",
    "relearning_epochs": "epochs to relearn",
    "information": "information",
    "cost": "cost",
}
_ATTACKED = ("erased", "informed", "most_exposed", "retained")
_MEANINGS = (
    "Predictive KL is the mean over erased, retained and test rows of KL(unlearned || retrained) "
    "between two ensembles' mean predictions. It can refute a claim of forgetting, and cannot "
    "certify one. The line for retrain is a second, independent retrain: the noise floor.",
    "Information is the KL between the weights of a scrubbed network and of its retrain from the "
    "same seed, both under the scrub's noise. Its mean over all seeds is an upper limit on the KL "
    "between the two distributions; this estimates that mean. It is infinite without noise.",
    "Cost counts the gradients of single rows, as a share of a retrain's. It leaves out the linear "
    "algebra on T(D), which the milliseconds include.",
)


class Contest:
    """One request. The reference ensemble is retrained from seeds of its own.

    So the ensemble retrained from the learned one's seeds is an independent retrain, and its
    distance from the reference is the noise floor. Each ensemble has `size` members.
    """

    def __init__(
        self, bench: Bench, rows: Rows, test: Rows, kind: str, size: int, rng: np.random.Generator
    ):
        self.bench, self.model, self.test = bench, bench.learner.model, test
        self.trial = trial = bench.trial(*bench.request(rng, rows, kind), new_seeds(rng, size))
        start = time.perf_counter()
        reference = bench.ensemble(trial.retained, new_seeds(rng, size))
        self._retraining_seconds = (time.perf_counter() - start) / size
        self._seed, n = int(rng.integers(2**31)), len(rows.y)
        self._rows = jax.device_put(
            jax.tree.map(lambda *parts: np.concatenate(parts), trial.rows, test)
        )
        kept, unseen = np.delete(np.arange(n), trial.request), n + np.arange(len(test.y))
        self._groups = {"erased": trial.request, "retained": kept, "test": unseen}
        self._reference = readouts.behaviour(self.model, reference, self._rows)[0]

    def scrubbed(self, method: Scrub | None, setting: Setting) -> Scrubbed:
        """With no method, the retrained ensemble."""
        if method is None:
            return jax.vmap(Scrubbed.exactly, (0, None))(self.trial.retrained, 1.0)
        return self.trial.scrubbed(self.bench.learner, method, setting)

    def scores(self, scrubbed: Scrubbed) -> Scores:
        pooled, wrong, losses = self._behaviour(scrubbed)
        kls = readouts.predictive_kl(pooled, self._reference)
        information = float(readouts.mean_information(self.model, scrubbed, self.trial.retrained))
        return {
            "predictive_kl": float(kls.mean()),
            "cost": float(np.mean(scrubbed.cost)),
            "information": information if information >= 0 else np.inf,
            **{f"predictive_kl_{name}": float(kls[at].mean()) for name, at in self._groups.items()},
            **{f"error_{name}": float(wrong[:, at].mean()) for name, at in self._groups.items()},
            **{f"loss_{name}": float(losses[:, at].mean()) for name, at in self._groups.items()},
        }

    def read_out(self, method: Scrub | None, setting: Setting) -> Scores:
        scrubbed, trial = jax.block_until_ready(self.scrubbed(method, setting)), self.trial
        seconds = self._retraining_seconds if method is None else self._seconds(method, setting)
        draws = readouts.draws_of(self.model, _PAIRS, scrubbed, self._seed)
        some = slice(min(_RELEARNERS, len(trial.retrained)))
        parts = draws[some], trial.known.weights[some], trial.known.origin[some]
        epochs = readouts.relearning_epochs(self.bench.learner, *parts, trial.rows, trial.erased)
        relearning = float(np.median(np.asarray(epochs)))
        return {**self.scores(scrubbed), "relearning_epochs": relearning, "seconds": seconds}

    def bound(self, method: Scrub, setting: Setting, confidence: float) -> Certificate:
        scrubbed = self.scrubbed(method, setting)
        scores, noised = self.scores(scrubbed), scrubbed._replace(mean=self.trial.retrained)
        losses = self._behaviour(noised, 16)[2]
        gaps = losses[:, self._groups["test"]].mean(1) - losses[:, self._groups["retained"]].mean(1)
        terms = scores["loss_retained"], scores["information"], 1 / setting["lambda"], gaps
        certificate = lagrangian_bound(method.name, *terms, self.model.n_outputs, confidence)
        return dataclasses.replace(certificate, measured=scores["loss_test"])

    def _seconds(self, method: Scrub, setting: Setting) -> float:
        """For one network, with the downdate of T(D) if the method reads it."""
        known, start = self.trial.known, time.perf_counter()
        if "T(D)" in method.reads:
            stored = known.weights, known.origin, known.stored
            jax.block_until_ready(knowledge_of(self.model, *stored, self.trial.erased))
        jax.block_until_ready(self.scrubbed(method, setting))
        seconds, start = (time.perf_counter() - start) / len(known.weights), time.perf_counter()
        if method.source == "stand_ins":  # the members share them, but one alone would pay in full
            jax.block_until_ready(self.trial.new_stand_ins())
        return seconds + time.perf_counter() - start

    def _behaviour(self, scrubbed: Scrubbed, pairs: int = _PAIRS) -> tuple[np.ndarray, ...]:
        draws = readouts.draws_of(self.model, pairs, scrubbed, self._seed)
        return jax.device_get(readouts.behaviour(self.model, draws, self._rows))


def summarise_method(results: Mapping[str, list[Scores]]) -> dict[str, Any]:
    """`results` has each request's read-out, by kind. Figures are means over requests."""

    def mean(rows: list[Scores]) -> Scores:
        return {key: float(np.mean([row[key] for row in rows])) for key in rows[0]}

    pooled = [row for rows in results.values() for row in rows]
    kls = spread([row["information"] for row in pooled])
    return {
        **mean(pooled),
        **{f"kl_{name}": value for name, value in kls.items()},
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
    methods: Mapping[str, tuple[Scrub, Setting]]
    rng: np.random.Generator

    @property
    def model(self) -> Classifier:
        return self.bench.learner.model

    @property
    def n_rows(self) -> int:
        return len(self.rows.y)

    def centre(self, rows: Rows) -> Vector:
        return self.bench.ensemble(rows, new_seeds(self.rng, 1))[0]

    def releases(self, rows: Rows, erased: Positions, rng: np.random.Generator) -> dict[str, Array]:
        trial = self.bench.trial(rows, erased, new_seeds(rng, 1))
        released, seed = {}, rng.integers(2**31)
        for name, method in self.methods.items():
            scrubbed = trial.scrubbed(self.bench.learner, *method)
            released[name] = np.asarray(readouts.draws_of(self.model, 1, scrubbed, seed))[0]
        return {**released, "retrain": trial.retrained[0]}


def scrub_findings(description: str, report: Mapping[str, Any]) -> Findings:
    methods = report["methods"]
    overall = [
        [
            name,
            row["predictive_kl"],
            row["error_test"],
            row["cost"],
            1000 * row["seconds"],
            row["reads"],
        ]
        for name, row in methods.items()
    ]
    headers = ["method", "predictive KL", "test error", "cost", "ms", "reads"]
    tables = [ReportTable("Means over all requests.", headers, overall)]
    for kind in methods["retrain"]["by_kind"]:
        rows = [[name, *map(row["by_kind"][kind].get, _COLUMNS)] for name, row in methods.items()]
        tables.append(
            ReportTable(f"Requests of the kind {kind}.", ["method", *_COLUMNS.values()], rows)
        )
    for kind, key in AUDITS.items():
        if audit := report["audits"].get(key):
            tables += _attack_tables(kind, audit)
    if risks := [row for row in report["certificates"] if row.name.startswith("risk")]:
        rows = [[row.method, row.name, row.value, row.measured] for row in risks]
        caption = (
            "Bounds on the error rate of an unlearned network. Those with a prior are for the "
            "network under weight noise, and use no test rows."
        )
        tables.append(ReportTable(caption, ["method", "certificate", "bound", "test error"], rows))
    plots, axes = [], ("information (nats)", "loss on the retained rows")
    for kind, sweeps in report["lambda_sweep"].items():
        caption = f"The sweep over lambda, on the first request of the kind {kind}."
        lines = [Line(name, of["information"], of["loss_retained"]) for name, of in sweeps.items()]
        plots.append(Plot(caption, *axes, lines, log_x=True, log_y=True))
    return Findings(description, [_standing(methods), *_MEANINGS], tables, plots)


def _attack_tables(kind: str, audit: Mapping[str, Any]) -> list[ReportTable]:
    attacks, about = audit["methods"], f"The membership attack on requests of the kind {kind}"
    if not attacks:
        return [ReportTable(f"{about} has no power: {audit['reason']}.", ["method"], [])]

    def cells(attack: Mapping[str, Any], figure: str, interval: str) -> list[str]:
        return [
            "{:.2f} [{:.2f}, {:.2f}]".format(of[figure], *of[interval]) if of else "-"
            for of in map(attack.get, _ATTACKED)
        ]

    aucs, hits = [], []
    for name, attack in attacks.items():
        aucs.append([name, attack["verdict"], *cells(attack, "auc", "auc_interval")])
        by_row = attack.get("stayed"), attack.get("overshot")
        hits.append([name, *cells(attack, "tpr_at_1_percent_fpr", "tpr_interval"), *by_row])
    caption = (
        "Its true-positive rate at 1% false positives, and how many of the "
        f"{audit['canaries']} erased rows clearly stayed or were pushed too far."
    )
    return [
        ReportTable(
            f"{about}: AUC, with 99% intervals.", ["method", "on erased", *_ATTACKED], aucs
        ),
        ReportTable(caption, ["method", *_ATTACKED, "stayed", "overshot"], hits),
    ]


def _standing(methods: Mapping[str, Any]) -> str:
    kls = {name: row["predictive_kl"] for name, row in methods.items()}
    nothing, floor = number(kls["none"]), number(kls.pop("retrain"))
    said = f"In predictive KL, doing nothing has {nothing}, and the noise floor is {floor}."
    for own, reads in ((AmortizedScrub.name, False), (AmortizedRepair.name, True)):
        if own not in kls:
            continue
        said += f" {own} reads {'some' if reads else 'no'} retained rows"
        said += f", and has {number(kls[own])}."
        rivals = [n for n in kls if n != own and ("retained" in methods[n]["reads"]) == reads]
        if rivals:
            best = min(rivals, key=kls.__getitem__)
            said += f" Its best rival is {best} ({number(kls[best])})."
    return said

"""The tables, plots and verdict of a scrubbing experiment."""

from collections.abc import Mapping
from typing import Any

from avu.reports.findings import Findings, Line, Plot, Table
from avu.reports.terminal import number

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

"""The tables, the plots and the verdict in the report on a neural network."""

from collections.abc import Mapping
from typing import Any

from avu.reports.report import Findings, Line, Plot, ReportTable
from avu.reports.text import number
from avu.unlearners.scrubs.descent import AmortizedRepair, AmortizedScrub

# The report's key for the membership audit of each kind of request.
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


def scrub_findings(description: str, report: Mapping[str, Any]) -> Findings:
    """Lays out a report of the scrubbing recipe, under this description of its setting."""
    methods = report["methods"]
    overall = [
        [name, of["predictive_kl"], of["error_test"], of["cost"], 1000 * of["seconds"], of["reads"]]
        for name, of in methods.items()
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
        said += f" {own} reads {'some' if reads else 'no'} retained rows"
        said += f", and has {number(kls[own])}."
        rivals = [n for n in kls if n != own and ("retained" in methods[n]["reads"]) == reads]
        if rivals:
            best = min(rivals, key=kls.__getitem__)
            said += f" Its best rival is {best} ({number(kls[best])})."
    return said

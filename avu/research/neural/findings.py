"""The tables, the plots and the verdict in the report on a neural network."""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from avu.reports.report import Findings, Line, Plot, ReportTable
from avu.reports.text import number
from avu.unlearners.scrubs.descent import AmortizedRepair, AmortizedScrub

# The report's key for the membership audit of each kind of request.
AUDITS = {"mislabelled": "membership", "uniform": "membership_uniform", "class": "membership_class"}
COLUMNS = {
    "klom_erased": "KLoM: erased",
    "klom_retained": "retained",
    "klom_test": "test",
    "u_lira": "U-LiRA",
    "predictive_kl": "predictive KL",
    "error_erased": "error: erased",
    "error_retained": "retained",
    "error_test": "test",
    "relearning_epochs": "epochs to relearn",
    "information": "information",
}
_ATTACKED = ("erased", "informed", "most_exposed", "retained")
_MEANINGS = (
    "KLoM compares an example's margin under the unlearned networks and under retrained ones, and "
    "is the 95th percentile of that KL over a group of examples. U-LiRA is the balanced accuracy "
    "of an attack on the erased examples, where one half is ideal. Predictive KL is between the "
    "two ensembles' mean predictions. Each can refute a claim of forgetting, and none can certify "
    "one. The line for retrain is a second, independent retrain of as many networks: the floor.",
    "Information is the KL between the weights of a scrubbed network and of its retrain from the "
    "same seed, both under the scrub's noise. Its mean over all seeds is an upper limit on the KL "
    "between the two distributions; this estimates that mean. It is infinite without noise.",
)


def scrub_findings(description: str, report: Mapping[str, Any], own: Sequence[str]) -> Findings:
    """Lays out a report of the scrubbing recipe.

    Args:
        description: Says what was run.
        report: Its figures.
        own: The names of the user's own metrics.
    """
    methods, kinds = report["methods"], list(report["methods"]["retrain"]["by_kind"])
    floor = methods["retrain"]
    figures = [
        key
        for key in floor["by_kind"][kinds[0]]
        if f"{key}_".startswith(tuple(f"{name}_" for name in own))
    ]
    shown = {"klom": "KLoM", "u_lira": "U-LiRA", "predictive_kl": "predictive KL"}
    shown |= {"error_test": "test error"} | {key: key for key in figures}

    def overall(name: str, row: Mapping[str, Any]) -> list[Any]:
        clock = 1000 * row["seconds"], row["seconds"] / floor["seconds"], row["cost"]
        return [name, *map(row.get, shown), *clock, row.get("steps"), row["failed"], row["reads"]]

    headers = "ms", "of a retrain: time", "gradients", "steps", "failed", "reads"
    rows = [overall(*each) for each in methods.items()]
    tables = [ReportTable("Means over all requests.", ["method", *shown.values(), *headers], rows)]
    for kind in kinds:
        columns = COLUMNS | {key: key for key in figures}
        rows = [[name, *map(row["by_kind"][kind].get, columns)] for name, row in methods.items()]
        caption = f"Requests of the kind {kind}."
        tables.append(ReportTable(caption, ["method", *columns.values()], rows))
    if on_edge := [
        [name, kind, "; ".join(said)]
        for name, row in methods.items()
        for kind, said in row.get("on_edge", {}).items()
        if said
    ]:
        caption = "Tuning chose these settings on the edge of a grid, so a wider one may do better."
        tables.append(ReportTable(caption, ["method", "request", "edge"], on_edge))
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
    plots = [_against_time(methods, kind, kind in report["klom_withheld"]) for kind in kinds]
    axes = "information (nats)", "loss on the retained rows"
    for kind, sweeps in report["lambda_sweep"].items():
        caption = f"The sweep over lambda, on the first request of the kind {kind}."
        lines = [Line(name, of["information"], of["loss_retained"]) for name, of in sweeps.items()]
        plots.append(Plot(caption, *axes, lines, log_x=True, log_y=True))
    return Findings(description, [*_verdict(report, kinds), *_MEANINGS], tables, plots)


def _against_time(methods: Mapping[str, Any], kind: str, withheld: bool) -> Plot:
    key, label = ("predictive_kl", "predictive KL") if withheld else ("klom", "KLoM")
    lines = [
        Line(name, [1000 * of["seconds"]], [of[key]], "s" if row["reads_retained"] else "o")
        for name, row in methods.items()
        if not (of := row["by_kind"][kind])["failed"]
    ]
    caption = f"{label} against time for {kind} requests. Squares read the retained rows."
    return Plot(caption, "milliseconds", f"{label} (nats)", lines, log_x=True, log_y=True)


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


def _verdict(report: Mapping[str, Any], kinds: Sequence[str]) -> Iterator[str]:
    methods = report["methods"]
    for kind in kinds:
        key, said = "klom", f"For {kind} requests, in KLoM,"
        if reason := report["klom_withheld"].get(kind):
            key = "predictive_kl"
            said = f"For {kind} requests KLoM is withheld, since {reason}. In predictive KL,"
        kls = {name: row["by_kind"][kind][key] for name, row in methods.items()}
        floor = kls.pop("retrain")
        said += f" doing nothing has {number(kls['none'])} and the floor is {number(floor)}."
        for own in AmortizedScrub, AmortizedRepair:
            alike = [
                n for n in kls if n == "none" or methods[n]["reads_retained"] == own.reads_retained
            ]
            said += f" {own.name} " + (
                f"has {number(kls[own.name])}" if math.isfinite(kls[own.name]) else "failed"
            )
            if rivals := [name for name in alike if name != own.name]:
                best = min(rivals, key=kls.__getitem__)
                standing = "and loses to" if kls[best] < kls[own.name] else "and its best rival is"
                rival = "doing nothing" if best == "none" else best
                said += f", {standing} {rival} ({number(kls[best])})"
            said += "."
        yield said
    yield from (f"{name} failed: {row['error']}." for name, row in methods.items() if row["error"])

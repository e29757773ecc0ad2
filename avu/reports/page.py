"""Renders report.html, one page with a verdict in words, which needs no other file or network."""

import base64
import math
from collections import defaultdict
from collections.abc import Iterator, Mapping

import jinja2

from avu.certificates.certificate import Certificate
from avu.core.digits import rounded_up
from avu.reports.glossary import FOR_EXACT_POSTERIOR, METHODS, title
from avu.reports.plots import report_plots
from avu.reports.report import Findings, MethodRow, Report
from avu.reports.text import (
    EXACT_CAPTION,
    cell_texts,
    certificate_value,
    describe_setting,
    exact_rows,
    failure_notes,
    is_rate,
    method_rows,
    nats,
    number,
)


def report_page(report: Report) -> str:
    """Renders a report as one HTML page, with its plots inside it and all its text escaped."""
    loader = jinja2.PackageLoader("avu.reports", ".")
    environment = jinja2.Environment(loader=loader, autoescape=True, trim_blocks=True)
    environment.filters |= {"number": number, "nats": nats, "texts": cell_texts, "in_words": title}
    environment.filters["unit"] = lambda row: "" if is_rate(row.name) else "nats"
    environment.filters["certificate_value"] = certificate_value
    subject, by_method = report.get("subject", "avu"), defaultdict(list)
    for row in sorted(report["certificates"], key=lambda row: row.method != subject):
        by_method[row.method].append(row)
    findings, more = report.get("findings"), dict[str, object]()
    if findings is None:
        description = report.get("description") or describe_setting(report["setting"])
        findings = Findings(description, list(_verdict(report, by_method.get(subject, []))), [], [])
        more = {"method_rows": method_rows(report), "audits": report.get("audits")}
        more |= {"exact_rows": exact_rows(report), "exact_caption": EXACT_CAPTION}
    cells = {cell for table in findings.tables for row in table.rows for cell in row[:3]}
    named = {*report.get("methods", ()), *cells}
    meanings = {method: meaning for method, meaning in METHODS.items() if method in named}
    plots = [
        (caption, f"data:image/svg+xml;base64,{base64.b64encode(file).decode()}")
        for caption, file in report_plots(report, "svg").items()
    ]
    more |= {"plots": plots, "certificates": by_method, "meanings": meanings}
    more["verdict"] = [*findings.verdict, *failure_notes(report)]
    return environment.get_template("page.html").render(vars(findings) | more)


def _verdict(report: Report, own: list[Certificate]) -> Iterator[str]:
    """Yields the sentences that sum up a report, given the certificates of its subject."""
    if "methods" in report:
        yield from _ranking(report["methods"])
        yield _against_exact(report["methods"])
    figures = {row.name: (row.value, row.kind) for row in own if row.value is not None}
    if at_mode := "error_of_point" in figures:
        yield (
            f"The error of the point is {nats(figures['error_of_point'][0])} nats. That is half "
            "its squared distance to the refit, in the refit's Hessian, and it limits no attacker."
        )
    if {"kl_to_refit", "attacker_advantage"} <= set(figures):
        (kl, kind), (advantage, _) = figures["kl_to_refit"], figures["attacker_advantage"]
        opening = "On the first request the model" if "methods" in report else "The model"
        opening = "One noisy release" if at_mode else opening
        seen = "that release" if at_mode else "one draw of its parameters"
        hedge, can = ("", "can") if kind == "exact" else ("an estimated ", "could then")
        yield (
            f"{opening} is {hedge}{nats(kl)} nats from retraining. A test that sees {seen} "
            f"{can} beat guessing by at most {rounded_up(100 * advantage):g} "
            "percentage points (true-positive rate less false-positive rate)."
        )
    if "kl_bound" in figures and math.isfinite(proved := figures["kl_bound"][0]):
        yield (
            f"Without the retained rows, it is proved that one noisy release is within "
            f"{nats(rounded_up(proved))} nats of a retrain's."
        )
    futures = [(r.value, r) for r in own if r.name == "kl_future_request" and r.value is not None]
    if futures:
        kl, worst = max(futures, key=lambda pair: pair[0])
        yield (
            f"With {worst.confidence:.0%} confidence, {worst.scope}, stay within "
            f"{nats(rounded_up(kl))} nats. That is the weakest such bound among the kinds of "
            "request tried."
        )
    if vacuous := sorted({title(row) for row in own if row.vacuous}):
        yield f"These figures are vacuous here, and say nothing: {'; '.join(vacuous)}."
    if audits := report.get("audits"):
        tried = {"membership attack": audits["membership"], "planted-poison test": audits["poison"]}
        if "reconstruction" in audits:
            tried["reconstruction attack"] = audits["reconstruction"]
        for test, audit in tried.items():
            if audit["has_power"] and "avu" not in audit["methods"]:
                yield f"The {test} was not run on avu, whose distribution is its own."
            elif audit["has_power"]:
                said = audit["methods"]["avu"]["verdict"]
                control = "doing nothing" if "none" in audit["methods"] else "an unmasked update"
                yield f"In the {test}, which catches {control}, the result for avu is: {said}."
            else:
                yield f"The {test} has no power here: {audit['reason']}."


def _ranking(methods: Mapping[str, MethodRow]) -> Iterator[str]:
    """Yields the sentences that compare the network with the best baseline."""
    own, kl = methods["avu"], methods["avu"]["kl_median"]
    yield (
        f"Over {own['requests']} requests, the network's median KL to retraining is {nats(kl)} "
        f"nats and its worst is {nats(own['kl_max'])}. It failed on {own['failed']}."
    )
    others = methods.keys() - {"avu", "retrain", *FOR_EXACT_POSTERIOR}
    rivals = {m: row["kl_median"] for m, row in methods.items() if m in others}
    if rivals and math.isfinite(kl):
        best = min(rivals, key=lambda name: rivals[name])
        ratio = max(rivals[best], 1e-12) / max(kl, 1e-12)
        standing = f"is {ratio:.3g} times closer than" if ratio > 1 else "does not beat"
        yield f"The network {standing} the best baseline, {best} ({nats(rivals[best])} nats)."


def _against_exact(methods: Mapping[str, MethodRow]) -> str:
    """Compares the network's distance from the exact posterior with the best Gaussian's."""
    names = {"retrain": "the best Gaussian, refitted", "untrained_flow": "the untrained flow"}
    others = [f"{nats(methods[m]['kl_to_exact'])} for {names[m]}" for m in names if m in methods]
    return (
        f"Its distribution is an estimated {nats(methods['avu']['kl_to_exact'])} nats from the "
        f"exact posterior, against {', and '.join(others)}."
    )

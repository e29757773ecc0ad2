"""report.html: one page that needs no other file and no network, with its verdict."""

import decimal
import math
from collections.abc import Mapping
from typing import Any

import jinja2

from avu.reports.plots import report_plots
from avu.reports.text import (
    METHOD_HEADERS,
    cell_text,
    certificate_value,
    describe_setting,
    method_rows,
    number,
)


def render_page(report: Mapping[str, Any]) -> str:
    """`report` is an evaluation, or the certificates of one stored model."""
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("avu.reports", "."), autoescape=True, trim_blocks=True
    )
    environment.filters.update(
        number=number, certificate_value=certificate_value, cell_text=cell_text
    )
    subject = report.get("subject", "avu")
    methods = sorted(
        dict.fromkeys(row["method"] for row in report["certificates"]),
        key=lambda name: name != subject,
    )
    findings = report.get("findings") or {
        "description": report.get("description") or describe_setting(report["setting"]),
        "verdict": verdict(report),
        "method_rows": method_rows(report) if "methods" in report else [],
    }
    return environment.get_template("page.html").render(
        findings,
        method_headers=METHOD_HEADERS,
        plots=report_plots(report),
        certificates={
            name: [row for row in report["certificates"] if row["method"] == name]
            for name in methods
        },
        audits={} if "findings" in report else report.get("audits", {}),
    )


def verdict(report: Mapping[str, Any]) -> list[str]:
    subject = report.get("subject", "avu")
    own = [row for row in report["certificates"] if row["method"] == subject]
    sentences = _ranking(report["methods"]) if "methods" in report else []
    figures = {row["name"]: row for row in own if row["value"] is not None}
    if (kl := figures.get("kl_to_refit")) and (attack := figures.get("attacker_advantage")):
        opening = "On the first request the model" if "methods" in report else "The model"
        certain = kl["kind"] == "exact"
        sentences.append(
            f"{opening} is {'' if certain else 'an estimated '}{number(kl['value'])} nats from "
            "retraining. "
            f"A test that sees one draw of its parameters {'can' if certain else 'could then'} "
            "beat guessing by at most "
            f"{_rounded_up(100 * attack['value']):g} percentage points (true-positive rate less "
            "false-positive rate)."
        )
    futures = [
        row for row in own if row["name"] == "kl_future_request" and row["value"] is not None
    ]
    if futures:
        worst = max(futures, key=lambda row: row["value"])
        sentences.append(
            f"With {worst['confidence']:.0%} confidence, {worst['scope']}, "
            f"stay within {_rounded_up(worst['value']):g} nats. "
            "That is the weakest such bound among the kinds of request tried."
        )
    if vacuous := sorted({row["name"] for row in own if row["vacuous"]}):
        sentences.append(f"These figures are vacuous here, and say nothing: {', '.join(vacuous)}.")
    for name, title in (("membership", "membership attack"), ("poison", "planted-poison test")):
        if audit := report.get("audits", {}).get(name):
            if audit["has_power"]:
                sentences.append(
                    f"In the {title}, which catches doing nothing, the result for avu is: "
                    f"{audit['methods']['avu']['verdict']}."
                )
            else:
                sentences.append(f"The {title} has no power here: {audit['reason']}.")
    return sentences


def _rounded_up(value: float) -> float:
    """To two digits, so that a bound stays a bound."""
    return float(decimal.Context(prec=2, rounding=decimal.ROUND_CEILING).create_decimal(value))


def _ranking(methods: Mapping[str, Any]) -> list[str]:
    network = methods["avu"]
    sentences = [
        f"Over {network['requests']} requests, "
        f"the network's median KL to retraining is {number(network['kl_median'])} nats "
        f"and its worst is {number(network['kl_max'])}. It failed on {network['failed']}."
    ]
    rivals = {
        name: row["kl_median"] for name, row in methods.items() if name not in ("avu", "retrain")
    }
    if rivals and math.isfinite(network["kl_median"]):
        best = min(rivals, key=lambda name: rivals[name])
        ratio = max(rivals[best], 1e-12) / max(network["kl_median"], 1e-12)
        standing = (
            f"The network is {ratio:.3g} times closer than"
            if ratio > 1
            else "The network does not beat"
        )
        sentences.append(f"{standing} the best baseline, {best} ({number(rivals[best])} nats).")
    return sentences

"""report.html: one page that needs no other file and no network."""

from collections.abc import Mapping
from typing import Any

import jinja2

from avu.reports.plots import report_plots
from avu.reports.terminal import (
    METHOD_HEADERS,
    cell_text,
    certificate_value,
    describe_setting,
    method_rows,
    number,
)
from avu.reports.verdict import verdict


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

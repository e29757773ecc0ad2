"""Upgrades a `report.json` of format 1."""

from typing import Any

# Format 1 called four different quantities `kl`. In format 2 that is only the KL to the refit.
VERSION = 2
_SUMMARIES = ("median", "mean", "p95", "max")


def upgraded(report: dict[str, Any]) -> dict[str, Any]:
    """Returns the report in today's format, with the same figures under today's keys."""
    if report["format_version"] > 1:
        return report
    methods = {}
    for method, row in report["methods"].items():
        names = {f"kl_{summary}": f"{_quantity(row)}_{summary}" for summary in _SUMMARIES}
        methods[method] = {names.get(key, key): value for key, value in row.items()}
    return {**report, "format_version": VERSION, "methods": methods}


def _quantity(row: dict[str, Any]) -> str:
    """A report did not name its recipe, but each recipe wrote figures that no other did."""
    if "information" in row:
        return "information"
    if "kl_lower_median" in row:
        return "kl_upper"
    return "point_error" if {"error_test", "reads"} <= row.keys() else "kl"

"""Upgrades the header of a weights file of formats 1 to 3. Its arrays have never changed."""

from typing import Any

# Format 1 held the structured network. Format 2 added any other network, with a `blueprint`, and
# 3 the keys "universal" and "adds_rows", each written only if true. Format 4 names its network.
VERSION = 4


def upgraded(header: dict[str, Any]) -> dict[str, Any]:
    """Returns the header in today's format.

    Args:
        header: That of a weights file, or the part of a model file's header that describes its
            weights. That part has no version of its own, so the keys tell the formats apart.
    """
    if "network" in header:
        return header
    kept = {key: header[key] for key in ("rung", "marginal", "blueprint") if key in header}
    network = "universal" if "universal" in header else "structured"
    return kept | {
        "network": "custom" if "blueprint" in header else network,
        "provenance": {**header["provenance"], "adds_rows": "adds_rows" in header},
    }

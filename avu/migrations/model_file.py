"""Upgrades a model file of formats 1 to 5, as a JSON header and named arrays.

A receipt's hash covers the file as it was stored, so the caller verifies that first, and then logs
the upgrade.
"""

from typing import Any, TypeAlias

import numpy as np

from avu.migrations import weights

Header: TypeAlias = dict[str, Any]
Arrays: TypeAlias = dict[str, Any]
# Format 2 added draws and NumPyro models, and 3 sketches and users' likelihoods. Format 4 added
# more families, trials and the heading of a stream, and 5 modes, groups, formulas, weights and
# gaps. Format 6 has today's priors and estimate, and holds nothing that gives an erased row back.
VERSION = 6
_N_PROJECTIONS = 8


def upgraded(header: Header, arrays: Arrays) -> tuple[Header, Arrays]:
    """The same model in today's format.

    Args:
        header, arrays: As they were stored.

    Returns:
        New ones. The posterior, the rows' hashes and the receipts are as they were.
    """
    header, arrays = dict(header), dict(arrays)
    header["accumulated"] = _accumulated(header.pop("drift"), header.pop("heading", None))
    header["weights"] = header["weights"] and weights.upgraded(header["weights"])
    if "stretch" in arrays:
        # It was the stored Hessian times an earlier point, which gave the last step away. The third
        # of the sizes was never needed.
        del arrays["stretch"]
        arrays["sizes"] = np.delete(arrays["sizes"], 2, 0)
    return header, arrays


def _accumulated(sums: list[float], heading: list[Any] | None) -> Header:
    """Keeps the estimate that the file gave. Its steps count as aligned with those to come.

    The old heading started from noise that anyone with the rows could work out, so it is dropped.
    """
    apart, aligned = float(sums[0]), float(sums[1]) ** 2
    error = 0.6 * apart + 0.4 * aligned
    if heading is not None:
        net = max(float(np.square(heading[1]).sum()), _N_PROJECTIONS)
        error = min(error, apart + 0.2 * aligned * net / (heading[0] ** 2 + 1e-30))
    return {
        "steps": error,
        "shift": error**0.5,
        **dict.fromkeys(("gradient", "noise", "noise_slope", "distance"), 0.0),
        "levels": [0.0, 0.0],
        "heading": [0.0] * _N_PROJECTIONS,
    }

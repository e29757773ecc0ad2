"""The two-parameter marginals that a report plots."""

from typing import Any

import numpy as np

from avu.values.gaussian import Gaussian


def contour_data(
    names: list[str], before: Gaussian | None, after: Gaussian | None, retrained: Gaussian
) -> dict[str, Any]:
    """The pair of parameters that moved most, in standard deviations."""
    if after is None or len(names) < 2:
        return {}
    moved = np.abs((before or after).mean - retrained.mean) / np.sqrt(
        np.diagonal(retrained.covariance)
    )
    pair = np.sort(np.argsort(moved)[-2:])
    posteriors = {"before": before, "after": after, "retrained": retrained}
    return {
        "parameters": [names[i] for i in pair],
        "posteriors": {
            label: {
                "mean": np.asarray(q.mean)[pair],
                "covariance": np.asarray(q.covariance)[np.ix_(pair, pair)],
            }
            for label, q in posteriors.items()
            if q is not None
        },
    }

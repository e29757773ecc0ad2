"""KLoM and U-LiRA, which judge unlearning by each example's margin under many networks."""

from typing import NamedTuple, TypeAlias

import numpy as np
from jaxtyping import Float
from scipy.stats import norm

from avu.core.arrays import PerRow, Positions
from avu.research.neural.trials import Joined

PerNetwork: TypeAlias = Float[np.ndarray, "network example"]
GROUPS = "erased", "retained", "test"
# Georgiev and others' limit on a margin, their bins, their smoothing and their percentile.
_LARGEST, _BINS, _SMOOTHING, _PERCENTILE = 100.0, 20, 1e-5, 95
# Each half of the networks then has two with an example, and two without it.
MIN_FOR_U_LIRA = 8


class Margins(NamedTuple):
    """Each example's margin under each network, for one method and one request.

    A margin is the logit of an example's label less the log-sum-exp of the other logits.

    Attributes:
        unlearned: A line for each network that the method unlearnt, and a column for each example.
        retrained: The same for as many networks that were trained without the erased examples, from
            other seeds.
        erased, retained, test: The columns of each group of examples.
    """

    unlearned: PerNetwork
    retrained: PerNetwork
    erased: Positions
    retained: Positions
    test: Positions

    def percentiles(self, values: PerRow) -> dict[str, float]:
        """Gives the 95th percentile of some figure in each group. A NaN makes it infinite."""
        parts = {group: values[getattr(self, group)] for group in GROUPS}
        return {
            group: float(np.percentile(own, _PERCENTILE)) if np.isfinite(own).all() else np.inf
            for group, own in parts.items()
        }


def klom(unlearned: PerNetwork, retrained: PerNetwork) -> PerRow:
    """Gives the KL of margins, KL(unlearned || retrained), for each example.

    Both samples are clipped to 100 either way, and put into 20 equal bins over their common range.
    Each bin's share gets 1e-5 more, and the shares are scaled to sum to 1.

    Args:
        unlearned, retrained: The margins.

    Returns:
        The KL in nats. It is NaN where a margin is.

    References:
        Georgiev and others (2024), Attribute-to-Delete, arXiv 2410.23232.
    """
    both = np.concatenate([unlearned, retrained]).astype(float).clip(-_LARGEST, _LARGEST)
    broken, both = np.isnan(both).any(0), np.nan_to_num(both)
    scaled = (both - both.min(0)) / np.maximum(np.ptp(both, axis=0), 1e-300)
    bins = np.minimum((_BINS * scaled).astype(int), _BINS - 1)
    parts = np.split(bins[:, :, None] == np.arange(_BINS), [len(unlearned)])
    p, q = ((part.mean(0) + _SMOOTHING) / (1 + _BINS * _SMOOTHING) for part in parts)
    return np.where(broken, np.nan, (p * np.log(p / q)).sum(1))


def normal_klom(unlearned: PerNetwork, retrained: PerNetwork) -> PerRow:
    """Gives the same KL between normals with the samples' means and variances.

    Unlike `klom` it has no ceiling, and needs few networks. So it can rank settings.
    """
    gap, own, other = unlearned.mean(0) - retrained.mean(0), unlearned.var(0), retrained.var(0)
    # A few networks give each example's variance poorly, so it is averaged with the typical one.
    own, other = ((variance + np.median(variance)) / 2 + 1e-6 for variance in (own, other))
    return ((own + gap**2) / other - 1 - np.log(own / other)) / 2


def halves(size: int, n_rows: int, rng: np.random.Generator) -> Joined:
    """Gives each row to a random half of the first half of the networks, and of the second."""
    parts = np.array_split(np.arange(size) % 2 == 0, 2)
    joined = np.concatenate([rng.permuted(np.tile(own[:, None], n_rows), axis=0) for own in parts])
    joined[~joined.any(1), 0] = True  # every network needs something to erase
    return joined


def u_lira(margins: PerNetwork, joined: Joined) -> float:
    """Guesses which networks had learnt each example before they all ran the method.

    For each example, one normal is fitted to its margins under the shadow networks that learnt and
    unlearnt it, and another under those that never had it. The other networks are classified by
    the likelihood ratio. Each half of the networks is the shadows once.

    Args:
        margins: Those of the examples, after the method.
        joined: From `halves`.

    Returns:
        The balanced accuracy, which is one half if nothing is left. It is NaN where a margin is.

    References:
        Hayes and others (2024), Inexact Unlearning Needs More Careful Evaluations, arXiv
        2403.01218.
    """
    if not np.isfinite(margins).all():
        return np.nan
    first, second = np.array_split(np.arange(len(margins)), 2)
    guesses = np.zeros_like(joined)
    for shadows, targets in (first, second), (second, first):
        masked = (
            np.ma.masked_where(other, margins[shadows])
            for other in (~joined[shadows], joined[shadows])
        )
        inside, outside = (
            norm.logpdf(margins[targets], own.mean(0).data, own.std(0).data + 1e-9)
            for own in masked
        )
        guesses[targets] = inside > outside
    return float(guesses[joined].mean() + (~guesses[~joined]).mean()) / 2

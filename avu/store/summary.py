"""A stored model's posterior as a distribution, and as a table of intervals."""

from typing import TYPE_CHECKING, Any

import numpy as np
from scipy.special import ndtri

from avu import functional as F
from avu.core.compilation import to_host
from avu.core.errors import InputError
from avu.core.gaussian import matched_noise
from avu.store.snapshot import Snapshot
from avu.unlearners.flow.axes import has_skew

if TYPE_CHECKING:
    import pandas as pd
    from numpyro.distributions import Distribution

# Chosen by hand. A draw costs d^3, and with the most an end's error is about 0.01 deviations.
_WORK, _FEWEST_PIECES, _MOST_PIECES, _PIECE = 2**33, 4, 16, 2048


def distribution(snapshot: Snapshot, family: Any) -> "Distribution":
    """Gives what `functional.distribution` does, in the raw columns' units and as NumPy arrays."""
    from avu.unlearners.flow.distribution import mapped  # NumPyro is slow to import

    prep = snapshot.preprocessor
    q = to_host(F.distribution(None, snapshot.state, family))
    return to_host(mapped(q, prep.unscaling)) if prep.settings.standardize else q


def summary(snapshot: Snapshot, level: float) -> "pd.DataFrame":
    """Gives each parameter's mean, standard deviation and central interval.

    They come from the stored draws if there are any, and otherwise from `distribution`.
    """
    import pandas as pd  # slow to import

    if not (isinstance(level, float) and 0 < level < 1):
        raise InputError(f"level must be between 0 and 1, not {level!r}")
    prep, state, posterior = snapshot.preprocessor, snapshot.state, snapshot.posterior
    tails = np.array([1 - level, 1 + level]) / 2
    mean, sd = posterior.mean, np.sqrt(posterior.covariance.diagonal())
    ends = mean + ndtri(tails)[:, None] * sd
    if state.draws is not None:
        ends = np.quantile(prep.to_raw(np.concatenate(state.draws)), tails, axis=0)
    elif has_skew(state):
        flow = distribution(snapshot, "flow").flow
        pieces = int(np.clip(_WORK / mean.size**3 / _PIECE, _FEWEST_PIECES, _MOST_PIECES))
        noise = matched_noise(np.random.default_rng(0), pieces * _PIECE, mean.size)
        bent = np.concatenate([flow.draws(piece) for piece in np.split(noise, pieces)])
        # The Gaussian's ends are known, so the same noise unbent shows most of the sampling error.
        plain = flow.mean + noise @ flow.root.T
        ends += np.quantile(bent, tails, axis=0) - np.quantile(plain, tails, axis=0)
        mean, sd = bent.mean(0), bent.std(0)
    columns = {"mean": mean, "sd": sd, "lower": ends[0], "upper": ends[1]}
    return pd.DataFrame(columns, index=pd.Index(posterior.names, name="parameter"))

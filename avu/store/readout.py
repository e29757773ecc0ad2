"""The draws that a stored model hands out: one, many, or a noisy release of its point."""

import hmac

import numpy as np
from jaxtyping import Float

from avu.core.errors import InputError
from avu.core.noise import Secret, gaussian_mechanism, without_last_bits
from avu.learners.nuts import CHAINS
from avu.statistics.state import Draws, State
from avu.store.snapshot import Snapshot


def one_draw(snapshot: Snapshot, seed: int | None) -> Float[np.ndarray, " d"]:
    """Gives a draw in the raw columns' units. Without a seed it is secret and fresh."""
    secret, state = Secret.of_seed(seed), snapshot.marginal
    if state.draws is None:
        draw = state.mean + state.curvature.sample(secret.normals(state.mean.size))
    else:
        draws = np.concatenate(state.draws)
        draw = draws[int(secret.uniforms(1)[0] * len(draws))]
    return without_last_bits(snapshot.preprocessor.to_raw(draw))


def release(snapshot: Snapshot, key: bytes, seed: int | None) -> Float[np.ndarray, " d"]:
    """Gives the mode plus noise. Without a seed, the mode and the model's `key` fix the noise."""
    if not (scale := snapshot.preprocessor.settings.noise):
        raise InputError("release needs a fit with learner='mode' and a noise; see also sample")
    mean = np.asarray(snapshot.state.mean)
    own = Secret(hmac.digest(key, mean.tobytes(), "sha256"))
    return gaussian_mechanism(mean, scale, own if seed is None else Secret.of_seed(seed))


def all_draws(state: State, seed: int | None) -> Draws:
    """Gives the stored draws, or fresh ones from the Gaussian, in the fit's coordinates."""
    if state.draws is not None:
        return state.draws
    normals = Secret.of_seed(seed).normals(CHAINS, 1000, state.mean.size)
    return np.asarray(state.mean + state.curvature.sample(normals))

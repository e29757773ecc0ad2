"""What a Gaussian posterior predicts for new rows."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float
from scipy.special import ndtri, rel_entr, softmax

from avu.core.arrays import Array, PerRow
from avu.core.gaussian import Gaussian, matched_noise
from avu.core.rows import CHUNK, Rows
from avu.models.glm import predictor_moments
from avu.models.model import Model, Responds
from avu.models.softmax import Softmax
from avu.runtime.compilation import compiled

# Chosen by hand, for softmax's intervals: their draws, and the rows held at a time.
_DRAWS, _PIECE = 1000, 256


class Prediction(NamedTuple):
    """The posterior mean of E[y | x, W], and a central credible interval for it.

    For a binary target that is the positive class's probability. For softmax, each field has
    a column for each class.
    """

    mean: Float[Array, "n ..."]
    lower: Float[Array, "n ..."]
    upper: Float[Array, "n ..."]


def predict(model: Model, q: Gaussian, rows: Rows, level: float) -> Prediction:
    mean = _means(model, q, rows)
    if isinstance(model, Softmax):
        draws = np.asarray(q.draws(matched_noise(np.random.default_rng(0), _DRAWS, q.mean.size)))
        blocks = draws.reshape(len(draws), model.n_classes, -1)
        tails = [(1 - level) / 2, (1 + level) / 2]
        probabilities = (softmax(blocks @ x.T, axis=1) for x in _pieces(rows.x, _PIECE))
        parts = [np.quantile(piece, tails, axis=0) for piece in probabilities]
        lower, upper = np.concatenate(parts, axis=2)
        return Prediction(mean, lower.T, upper.T)
    centre, variance = _predictor(q, rows)
    reach = ndtri((1 + level) / 2) * np.sqrt(variance)
    ends = np.stack([centre - reach, centre + reach])
    ends = np.asarray(model.response(ends)) if isinstance(model, Responds) else ends
    return Prediction(mean, ends.min(0), ends.max(0))


def predictive_kl(model: Model, q: Gaussian, p: Gaussian, rows: Rows) -> PerRow:
    """For each row, the KL between q's and p's class probabilities, or else linear predictors.

    By the data-processing inequality each is at most KL(q || p). So it can refute a claim
    about the parameters, and cannot certify one.
    """
    if model.target in ("binary", "classes"):
        first, second = (_means(model, posterior, rows) for posterior in (q, p))
        if model.target == "binary":
            first, second = (np.column_stack([1 - one, one]).clip(1e-15) for one in (first, second))
        return rel_entr(first, second).sum(1).clip(0)
    (mean, variance), (other_mean, other_variance) = _predictor(q, rows), _predictor(p, rows)
    excess = variance / other_variance - 1
    return 0.5 * (excess - np.log1p(excess) + (mean - other_mean) ** 2 / other_variance)


def _pieces(x: Array, size: int) -> list[np.ndarray]:
    return np.split(x, range(size, len(x), size))


def _predictor(q: Gaussian, rows: Rows) -> tuple[PerRow, PerRow]:
    d = rows.x.shape[1]
    return jax.device_get(predictor_moments(q.mean[:d], np.asarray(q.covariance)[:d, :d], rows))


def _means(model: Model, q: Gaussian, rows: Rows) -> Float[Array, "n ..."]:
    pieces = [rows.take(index) for index in _pieces(np.arange(len(rows.y)), CHUNK)]
    return np.concatenate(
        [np.asarray(_chunk_means(model, q, piece.padded()))[: len(piece.y)] for piece in pieces]
    )


@compiled(0)
def _chunk_means(model: Model, q: Gaussian, rows: Rows) -> Float[Array, "n ..."]:
    if isinstance(model, Softmax):
        log_p, weights = model.log_probabilities(q.mean, q.covariance, rows.x)
        return jnp.exp(log_p) @ weights
    d = rows.x.shape[1]
    mean, variance = predictor_moments(q.mean[:d], q.covariance[:d, :d], rows)
    return model.mean_response(mean, variance) if isinstance(model, Responds) else mean

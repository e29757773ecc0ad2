"""What a Gaussian posterior predicts for new rows."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import scipy
from jaxtyping import Float

from avu.core.arrays import Array, PerRow, Vectors
from avu.core.averages import gauss_hermite
from avu.core.compilation import compiled
from avu.core.gaussian import Gaussian, matched_noise
from avu.core.rows import CHUNK, Rows
from avu.models.families import Dispersed
from avu.models.family import Classifies, Family, Responds, class_losses
from avu.models.glm import predictor_moments

# Chosen by hand, for the intervals of classes: their draws, and the rows held at a time.
_DRAWS, _PIECE = 1000, 64
# Chosen by hand, for the interval of an outcome: nodes for its predictor, and halvings of a range.
_NODES, _BISECTIONS = 7, 32


class Prediction(NamedTuple):
    """The posterior mean of E[y | x, W], and a central credible interval for it.

    For a binary target that is the positive class's probability. For more classes, each field
    has a column for each.
    """

    mean: Float[Array, "n ..."]
    lower: Float[Array, "n ..."]
    upper: Float[Array, "n ..."]


def predict(model: Family, q: Gaussian, rows: Rows, level: float) -> Prediction:
    """Predicts E[y | x] for each row, with a central credible interval.

    With one linear predictor, the interval is that predictor's own, passed through the inverse
    link. For softmax and ordinal models it comes from 1,000 fixed draws of the parameters.

    Args:
        model: A regression or a classifier.
        q: The posterior.
        rows: Rows in the coordinates of `q`. Their targets are not read.
        level: The probability inside the interval.

    Returns:
        The posterior mean and the two ends, for each row.
    """
    mean = _means(model, q, rows)
    if isinstance(model, Classifies):
        draws = q.draws(matched_noise(np.random.default_rng(0), _DRAWS, q.mean.size))
        tails, parts = [(1 - level) / 2, (1 + level) / 2], []
        for piece in rows.pieces(_PIECE):
            chances = np.asarray(_probabilities(model, piece.padded(_PIECE), draws))
            parts.append(np.quantile(chances[:, : len(piece.y)], tails, axis=0))
        return Prediction(mean, *np.concatenate(parts, axis=1))
    centre, variance = _predictor(q, rows)
    reach = scipy.special.ndtri((1 + level) / 2) * np.sqrt(variance)
    ends = np.stack([centre - reach, centre + reach])
    ends = np.asarray(model.response(ends)) if isinstance(model, Responds) else ends
    return Prediction(mean, ends.min(0), ends.max(0))


def outcome_interval(
    model: Dispersed, q: Gaussian, rows: Rows, level: float
) -> Float[Array, "2 n"]:
    """Gives a central interval for a new observation of each row's y.

    The predictive distribution is a mixture, over quadrature nodes for the predictor and the shape.
    Each of its quantiles lies between the least and the greatest of the components' quantiles, and
    is found by bisection. The arguments are those of `predict`.

    Returns:
        The lower ends and the upper ends, which are whole numbers for counts.
    """
    nodes, weights = gauss_hermite(1, _NODES)
    tails, parts = np.array([1 - level, 1 + level])[:, None, None, None] / 2, []
    for piece in rows.pieces(CHUNK):
        given, shapes, by_shape = jax.device_get(model.conditioned(q.mean, q.covariance, piece.x))
        spread = np.sqrt(given.covariance.clip(0)) * nodes
        outcome = model.outcome(given.means + piece.offset[:, None, None] + spread, shapes)
        quantiles = outcome.ppf(tails)
        low, high = quantiles.min((2, 3), keepdims=True), quantiles.max((2, 3), keepdims=True)
        for _ in range(_BISECTIONS):
            middle = (low + high) / 2
            short = (weights @ outcome.cdf(middle) @ by_shape)[..., None, None] < tails
            low, high = np.where(short, middle, low), np.where(short, high, middle)
        parts.append(high[..., 0, 0])
    ends = np.hstack(parts)
    return np.floor(ends) if model.target == "count" else ends


def predictive_kl(model: Family, q: Gaussian, p: Gaussian, rows: Rows) -> PerRow:
    """Gives, for each row, the KL from what q predicts to what p predicts.

    For a classifier that is between the averaged class probabilities, and otherwise between the
    Gaussians of the linear predictor. By the data-processing inequality each is at most KL(q || p).
    So it can refute a claim about the parameters, and cannot certify one.
    """
    if model.target in ("binary", "classes"):
        first, second = (_means(model, posterior, rows) for posterior in (q, p))
        if model.target == "binary":
            first, second = (np.column_stack([1 - one, one]).clip(1e-15) for one in (first, second))
        return scipy.special.rel_entr(first, second).sum(1).clip(0)
    (mean, variance), (other_mean, other_variance) = _predictor(q, rows), _predictor(p, rows)
    excess = variance / other_variance - 1
    return 0.5 * (excess - np.log1p(excess) + (mean - other_mean) ** 2 / other_variance)


def _predictor(q: Gaussian, rows: Rows) -> tuple[PerRow, PerRow]:
    d = rows.x.shape[1]
    return jax.device_get(predictor_moments(q.mean[:d], np.asarray(q.covariance)[:d, :d], rows))


def _means(model: Family, q: Gaussian, rows: Rows) -> Float[Array, "n ..."]:
    pieces = rows.pieces(CHUNK)
    return np.concatenate(
        [np.asarray(_chunk_means(model, q, piece.padded()))[: len(piece.y)] for piece in pieces]
    )


@compiled(0)
def _chunk_means(model: Family, q: Gaussian, rows: Rows) -> Float[Array, "n ..."]:
    if isinstance(model, Classifies):
        return model.mean_probabilities(q.mean, q.covariance, rows)
    d = rows.x.shape[1]
    mean, variance = predictor_moments(q.mean[:d], q.covariance[:d, :d], rows)
    return model.mean_response(mean, variance) if isinstance(model, Responds) else mean


@compiled(0)
def _probabilities(model: Family, rows: Rows, draws: Vectors) -> Float[Array, "draw n k"]:
    return jnp.exp(-jax.vmap(lambda draw: class_losses(model, rows, draw))(draws))

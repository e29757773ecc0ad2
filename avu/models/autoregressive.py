"""An autoregression: rows that depend on one another."""

from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass
from typing import TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Bool, Float

from avu.core.arrays import Array, Matrix, PerRow, Scalar, Vector
from avu.core.rows import ABSENT, Affine, Rows, Scaling
from avu.models.automatic import expected_whole
from avu.models.expectations import DenseThirdOrder, Moments, sum_over_chunks
from avu.models.family import Family
from avu.models.linear import HALF_LOG_TWO_PI
from avu.models.model import total_loss

# Limits chosen by hand: on the steps back that a row can look across gaps, and on the lags.
MEMORY, MAX_ORDER = 64, 16
_Belief: TypeAlias = tuple[Vector, Matrix]


@dataclass(frozen=True)
class Autoregressive(Family):
    """y_t - m = sum_k a_k (y_{t-k} - m) + Normal(0, exp(s)), with y = m before the series starts.

    A row's loss is -log p(y_t | the earlier rows that are present, W), with gaps integrated out.
    Erasing y_t changes the terms after it, and the change in the total is p(D_e | W, D_r)
    (*Optimal information deletion and Bayes' theorem*, section 7.4).

    A raw row's x is (1, t). An arranged row's x is its history, with `ABSENT` for a gap and
    -`ABSENT` before the start.
    """

    order: int = 1

    name = "autoregressive"
    scales_target = True

    def n_parameters(self, n_columns: int) -> int:
        return self.order + 2

    def n_third_sums(self, n_columns: int) -> int:
        return 0  # every derivative is a function of the same lagged products

    def parameter_names(self, columns: list[str], classes: list[str]) -> list[str]:
        return ["mean", *(f"lag{k + 1}" for k in range(self.order)), "log_sigma"]

    def losses(self, parameters: Vector, rows: Rows) -> PerRow:
        level, lags, log_noise = parameters[0], parameters[1:-1], parameters[-1]
        history = jnp.where(jnp.abs(rows.x) == ABSENT, 0.0, rows.x - level)
        mean, variance = jax.vmap(_forecast, (None, 0, 0))(lags, history, rows.x == ABSENT)
        squares = ((rows.y - level - mean) * jnp.exp(-log_noise)) ** 2 / variance
        return 0.5 * (squares + jnp.log(variance)) + log_noise + HALF_LOG_TWO_PI

    def expected_loss(self, mean: Vector, covariance: Matrix, rows: Rows) -> Scalar:
        return self.moments(mean, covariance, rows).value

    def chunk_moments(self, mean: Vector, covariance: Matrix, rows: Rows) -> Moments:
        return expected_whole(lambda at: total_loss(self, rows, at), mean, covariance).moments

    def higher(self, mean: Vector, covariance: Matrix, rows: Rows) -> DenseThirdOrder:
        def of(chunk: Rows) -> DenseThirdOrder:
            return expected_whole(lambda at: total_loss(self, chunk, at), mean, covariance).higher

        return sum_over_chunks(of, rows)

    def initial_mean(self, rows: Rows) -> Float[jax.Array, " d"]:
        return jnp.zeros(self.order + 2).at[0].set(rows.weight @ rows.y / rows.weight.sum())

    def reparametrisation(self, scaling: Scaling) -> Affine:
        centre, scale = scaling.centre[-1], scaling.scale[-1]
        shift = np.r_[-centre / scale, np.zeros(self.order), -np.log(scale)]
        return Affine(np.diag(np.r_[1 / scale, np.ones(self.order + 1)]), shift)

    def arranged(self, scaled: Rows, raw: Rows) -> Rows:
        """A table's rows as `losses` reads them, each with its history."""
        series = self.series(scaled, raw)
        return self.terms([(time, series) for time in series])

    def series(self, scaled: Rows, raw: Rows) -> dict[int, float]:
        return dict(zip(raw.x[:, 1].astype(int).tolist(), scaled.y, strict=True))

    def history(self, time: int, present: Callable[[int], bool]) -> list[int]:
        """The times that a row's term reads, latest first: back to `order` present in a row."""
        found: list[int] = []
        for earlier in range(time - 1, time - 1 - MEMORY, -1):
            if present(earlier):
                found.append(earlier)
                if len(found) >= self.order and found[-self.order] - earlier < self.order:
                    break
        return found

    def affected(self, leaving: Collection[int], present: Callable[[int], bool]) -> list[int]:
        """The rows that stay, and whose terms read a row that is leaving."""
        later = {time + step for time in leaving for step in range(1, MEMORY + 1)}
        return [
            time
            for time in sorted(later.difference(leaving))
            if present(time) and any(read in leaving for read in self.history(time, present))
        ]

    def terms(self, wanted: Iterable[tuple[int, Mapping[int, float]]]) -> Rows:
        """An arranged row for each time, given the series in which it stands."""
        windows, targets = [], []
        for time, series in wanted:
            first = min(self.history(time, series.__contains__), default=time)
            windows.append([series.get(earlier, ABSENT) for earlier in range(first, time)])
            targets.append(series[time])
        # A width of exactly `order` says that there is no gap, and needs no filter.
        width = self.order
        if any(ABSENT in window for window in windows):
            width = 8 * (max(self.order, *map(len, windows)) // 8 + 1)
        x = [[-ABSENT] * (width - len(window)) + window for window in windows]
        return Rows.of(np.reshape(x, (-1, width)), np.array(targets))


def _forecast(
    lags: Vector, history: Vector, gaps: Bool[Array, " c"]
) -> tuple[Scalar, Scalar | float]:
    """The next value's mean and variance at unit noise, by Kalman's filter."""
    order = len(lags)
    if len(history) == order:
        return lags @ history[::-1], 1.0
    shift, first = jnp.concatenate([lags[None], jnp.eye(order - 1, order)]), np.eye(order)[0]

    def advance(state: _Belief, seen: tuple[Scalar, Array]) -> tuple[_Belief, None]:
        mean, spread = shift @ state[0], shift @ state[1] @ shift.T + np.outer(first, first)
        gain = jnp.where(seen[1], 0.0, spread[0] / spread[0, 0])
        return (mean + gain * (seen[0] - mean[0]), spread - jnp.outer(gain, spread[0])), None

    start: _Belief = jnp.zeros(order), jnp.zeros((order, order))
    (mean, spread), _ = jax.lax.scan(advance, start, (history, gaps))
    return lags @ mean, lags @ spread @ lags + 1

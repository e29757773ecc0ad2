"""The autoregressive model, whose rows depend on one another."""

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
    """An autoregression about a constant mean, in which time steps may be missing.

    With the parameters m, a_1 to a_order and s, and with y = m before the series starts,

        y_t - m = sum_k a_k (y_{t-k} - m) + exp(s) e_t,    e_t ~ N(0, 1).

    A row's loss is -log p(y_t | the earlier rows that are present, W), with missing steps
    integrated out. A row looks back at most `MEMORY` steps. Erasing y_t changes the terms after it
    too, and the total loss falls by -log p(D_e | W, D_r).

    An encoded row's x is (1, t). `arranged` replaces that by the row's history, which `losses`
    reads, with `ABSENT` for a missing step and -`ABSENT` before the history starts.

    References:
        *Optimal information deletion and Bayes' theorem*, section 7.4.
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
        """Gives a table's rows as `losses` reads them, each with its history as its x.

        Args:
            scaled: The rows in the fit's coordinates, which supply the values.
            raw: The same rows before scaling, which supply the time steps.
        """
        series = self.series(scaled, raw)
        return self.terms([(time, series) for time in series])

    def series(self, scaled: Rows, raw: Rows) -> dict[int, float]:
        """Maps each row's time step to its scaled value, with arguments as for `arranged`."""
        return dict(zip(raw.x[:, 1].astype(int).tolist(), scaled.y, strict=True))

    def history(self, time: int, present: Callable[[int], bool]) -> list[int]:
        """Lists the earlier time steps on which a row's term depends, latest first.

        They go back to the first run of `order` consecutive steps that are `present`, since nothing
        earlier matters given those, or else for `MEMORY` steps.
        """
        found: list[int] = []
        for earlier in range(time - 1, time - 1 - MEMORY, -1):
            if present(earlier):
                found.append(earlier)
                if len(found) >= self.order and found[-self.order] - earlier < self.order:
                    break
        return found

    def affected(self, leaving: Collection[int], present: Callable[[int], bool]) -> list[int]:
        """Lists the time steps that stay, and whose terms depend on one that is leaving."""
        later = {time + step for time in leaving for step in range(1, MEMORY + 1)}
        return [
            time
            for time in sorted(later.difference(leaving))
            if present(time) and any(read in leaving for read in self.history(time, present))
        ]

    def terms(self, wanted: Iterable[tuple[int, Mapping[int, float]]]) -> Rows:
        """Builds an arranged row for each pair of a time step and the series it stands in."""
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
    """Gives the next value's mean and variance at unit noise, by the Kalman filter."""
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

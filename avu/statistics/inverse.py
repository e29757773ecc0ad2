"""A head's curvature as a stored inverse S, which a request changes by a low rank."""

from dataclasses import replace
from typing import Any, NamedTuple, Self

import numpy as np
from flax import struct
from jaxtyping import Float
from scipy.linalg import eigh

from avu.core.arrays import Matrix, Positions, Vector, Vectors
from avu.core.rows import Rows
from avu.models.head_hessian import Symmetric, hessian
from avu.models.heads import Head, Penalty, PerPair, with_firm_intercept
from avu.statistics.curvature import Curvature

# Chosen by timing: the rank of one update, and how many times as many rows as columns make it
# quicker to decompose the whole of a larger matrix.
_RANK, _WORTH_WHOLE = 512, 6
# A leverage below this is rounding.
_TINY = 1e-14


class Downdate(NamedTuple):
    """What a downdate from P to P' did.

    P <= `inflation` P', the largest eigenvalue of S rose by at most `rise`, and P' is within
    `excess` P of P less the rows. `losses` are the eigenvalues of P over P' that are not 1.
    """

    inflation: float
    rise: float
    excess: float
    losses: np.ndarray


class StoredInverse(Curvature):
    """With S at hand, erasing m rows of a head with d parameters costs O(m d^2).

    The kernels are NumPy's, since the work is a few large products, and nothing then waits to be
    compiled. They work on the head's own coefficients W, which leave out a shift of all the logits
    of a softmax. No row sees that shift. It has its prior, or without one it stays at zero.

    Attributes:
        head: The loss.
        penalty: The prior's precision for each column.
        inverse: S for W.
    """

    head: Head = struct.field(pytree_node=False)
    penalty: Penalty
    inverse: Symmetric

    on_host = True

    @property
    def size(self) -> int:
        return len(self.head.outputs) * len(self.penalty)

    @property
    def covariance(self) -> Matrix:
        """It is singular if a softmax's intercepts are held to a sum of zero."""
        outputs, (r, c) = self.head.outputs, self.inverse.shape
        full = outputs @ np.tensordot(outputs, self.inverse.dense().reshape(r, c, r, c), 1)
        full[:, range(c), :, range(c)] += np.multiply.outer(self._shift_variances, self._shift)
        return full.reshape(self.size, -1)

    def solve(self, gradients: Vectors) -> Vectors:
        moves = self.inverse.times(self.head.coefficients(gradients))
        return self.head.parameters(moves) + self._shifts(gradients, self._shift_variances)

    def sample(self, noise: Vectors) -> Vectors:
        whitened, root = self.head.coefficients(noise), np.linalg.cholesky(self.inverse.dense())
        moves = (whitened.reshape(-1, len(root)) @ root.T).reshape(whitened.shape)
        return self.head.parameters(moves) + self._shifts(noise, self._shift_variances**0.5)

    def without(self, model: Any, point: Vector, rows: Rows) -> Self:
        t = self.head.predictors(self.head.coefficients(point), rows)
        return self.downdated(rows, self.head.curvatures(t))[0]

    def downdated(self, rows: Rows, curvatures: PerPair) -> tuple[Self, Downdate]:
        """Gives `without` for rows whose h is known, and what that did to the matrix."""
        inverse, change = downdated(self.inverse, self.head, rows, curvatures, self.penalty)
        return replace(self, inverse=inverse), change

    def select(self, sources: Positions, penalty: Penalty) -> Self:
        """Gives it for these columns. No row reads those that go, or a new one, of source -1."""
        return replace(self, penalty=penalty, inverse=self.inverse.select(sources, penalty))

    @property
    def _shift(self) -> Float[np.ndarray, "k k"]:
        return np.eye(len(self.head.outputs)) - self.head.outputs @ self.head.outputs.T

    @property
    def _shift_variances(self) -> Float[np.ndarray, " c"]:
        return 1 / np.where(self.penalty > 0, self.penalty, np.inf)

    def _shifts(self, vectors: Vectors, factors: Penalty) -> Vectors:
        blocks = np.reshape(vectors, (*vectors.shape[:-1], -1, len(factors)))
        return (self._shift @ blocks * factors).reshape(vectors.shape)


def downdated(
    inverse: Symmetric, head: Head, rows: Rows, curvatures: PerPair, penalty: Penalty
) -> tuple[Symmetric, Downdate]:
    """Takes rows out of an inverse Hessian, by the Woodbury identity.

    The rows' Hessian is U U', with r columns of U for each row. Then

        (P - U U')^-1 = S + S U (I - U' S U)^-1 U' S = S + sum_k z_k z_k' / (1 - m_k),

    where m_k are the eigenvalues of U' S U, and z_k is S U times their eigenvectors.

    Args:
        inverse: S.
        head, penalty: The loss and the prior.
        rows: All of them leave, or all have a negative weight and join.
        curvatures: Their h, without their weights.

    Returns:
        The new inverse, and what the proof and the estimate need to know of the change.

    References:
        Woodbury (1950), Inverting modified matrices.
    """
    x, (r, c), sign = np.asarray(rows.x), inverse.shape, -1 if (rows.weight < 0).any() else 1
    h = np.abs(rows.weight[:, None] * curvatures)
    if len(x) > c * (1 if r * c <= _RANK else _WORTH_WHOLE):
        lost = hessian(head, [rows], lambda _: h).dense()
        leverages, z = eigh(lost, inverse.dense(), type=3, overwrite_a=True, overwrite_b=True)
        return _widened(inverse, (z * np.sqrt(leverages.clip(0))).T, leverages, sign, penalty)
    total, size = Downdate(1.0, 0.0, 0.0, np.ones(0)), _RANK // r
    for part in (slice(start, start + size) for start in range(0, len(x), size)):
        values, vectors = np.linalg.eigh(head.pairs.T @ (h[part, :, None] * head.pairs))
        roots, m = (vectors * np.sqrt(values.clip(0))[:, None]).mT, len(values)
        products = (roots @ inverse.times_rows(x[part]).reshape(m, r, -1)).reshape(m * r, -1)
        inner = roots @ (x[part] @ products.reshape(-1, c).T).reshape(m, -1, r).mT
        leverages, axes = np.linalg.eigh(inner.reshape(m * r, -1))
        inverse, (times, rise, excess, losses) = _widened(
            inverse, axes.T @ products, leverages, sign, penalty
        )
        total = Downdate(
            total.inflation * times,
            total.rise + rise,
            total.excess + excess,
            np.append(total.losses, losses),
        )
    return inverse, total


def _widened(
    inverse: Symmetric,
    z: Float[np.ndarray, "k d"],
    leverages: np.ndarray,
    sign: int,
    penalty: Penalty,
) -> tuple[Symmetric, Downdate]:
    """The rows' curvatures are taken at today's point, and P's at an earlier one, so they may be
    more than P holds. Along each z_k, no more is taken than leaves the prior's precision.

    That may be none at all along an intercept. So where the rows would overdraw P, as much again is
    left to the intercepts, up to their stand-in penalty. `excess` tells the proof of both.
    """
    r, c = inverse.shape
    squares = (z**2).reshape(-1, r, c).sum(1) / leverages.clip(_TINY)[:, None]
    from_prior, from_stand_in = (
        squares @ penalty,
        squares @ (with_firm_intercept(penalty) - penalty),
    )
    kept = from_prior + (leverages + from_prior - 1).clip(0, from_stand_in)
    taken = -leverages if sign < 0 else np.minimum(leverages, (1 - kept).clip(_TINY, 1 - _TINY))
    share = np.where(leverages > _TINY, np.abs(taken) / leverages.clip(_TINY), 1.0)
    z = z * np.sqrt(share / (1 - taken))[:, None]
    result, left = Symmetric(np.empty_like(inverse.blocks)), sign * z.T
    for (a, b, new), old in zip(result, inverse.blocks, strict=True):
        np.matmul(left[a * c : (a + 1) * c], z[:, b * c : (b + 1) * c], out=new)
        new += old
    # No eigenvalue is above the largest sum of a row's magnitudes (Gershgorin 1931).
    rise, excess = np.abs(z @ z.T).sum(1).max(), (sign * leverages - taken).max()
    return result, Downdate(
        1 / (1 - max(taken.max(), 0.0)), float(rise), float(excess), 1 / (1 - taken)
    )

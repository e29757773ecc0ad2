"""The Hessian P of a head, and its stored inverse S, which a request changes by a low rank."""

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np
from jaxtyping import Bool, Float
from scipy.linalg import eigh
from scipy.linalg.lapack import dpotrf, dpotri

from avu.core.arrays import Design, Positions, selected
from avu.core.rows import Rows
from avu.mode.heads import Head, PerPair
from avu.mode.penalty import Penalty, with_firm_intercept

# Chosen by timing: the rank of one update, and how many times as many rows as columns make it
# quicker to decompose the whole of a larger matrix.
_RANK, _WORTH_WHOLE = 512, 6
# A leverage below this is rounding.
_TINY = 1e-14


class Change(NamedTuple):
    """What a downdate from P to P' did.

    P <= `inflation` P', the largest eigenvalue of S rose by at most `rise`, and P' is within
    `excess` P of P less the rows. `losses` are the eigenvalues of P over P' that are not 1.
    """

    inflation: float
    rise: float
    excess: float
    losses: np.ndarray


@dataclass(frozen=True, eq=False)
class Symmetric:
    """A matrix with a c x c block for each two predictors. Only the lower blocks are held."""

    blocks: Float[np.ndarray, "block c c"]

    @classmethod
    def of(cls, matrix: Float[np.ndarray, "d d"], r: int) -> Self:
        """From its lower triangle."""
        c = len(matrix) // r
        result = cls(np.empty((r * (r + 1) // 2, c, c)))
        for a, b, block in result:
            part = matrix[a * c : (a + 1) * c, b * c : (b + 1) * c]
            block[:] = np.where(np.tri(c, dtype=bool), part, part.T) if a == b else part
        return result

    @property
    def shape(self) -> tuple[int, int]:
        """That of the coefficients."""
        return math.isqrt(2 * len(self.blocks)), self.blocks.shape[1]

    def __iter__(self) -> Iterator[tuple[int, int, np.ndarray]]:
        return zip(*np.tril_indices(self.shape[0]), self.blocks, strict=True)

    def dense(self) -> Float[np.ndarray, "d d"]:
        matrix = np.empty(self.shape * 2)
        for a, b, block in self:
            matrix[a, :, b], matrix[b, :, a] = block, block.T
        return matrix.reshape(math.prod(self.shape), -1)

    def diagonal(self) -> Float[np.ndarray, "r c"]:
        return np.array([block.diagonal() for a, b, block in self if a == b])

    def inverse(self) -> "Symmetric":
        """Raises `LinAlgError` unless it is positive definite."""
        factor, failed = dpotrf(self.dense().T, overwrite_a=True, clean=False)
        if failed or not np.isfinite(factor.diagonal()).all():
            raise np.linalg.LinAlgError("the Hessian is not positive definite")
        return Symmetric.of(dpotri(factor, overwrite_c=True)[0].T, self.shape[0])

    def times(self, vectors: Float[np.ndarray, "*stack r c"]) -> Float[np.ndarray, "*stack r c"]:
        result = np.zeros(vectors.shape)
        for a, b, block in self:
            result[..., b, :] += vectors[..., a, :] @ block
            if a != b:
                result[..., a, :] += vectors[..., b, :] @ block.T
        return result

    def times_rows(self, x: Float[np.ndarray, "n c"]) -> Float[np.ndarray, "n r r c"]:
        """The products with e_a (x) x_i, at the cost of one vector for each row, and not r."""
        result = np.empty((len(x), self.shape[0], *self.shape))
        for a, b, block in self:
            np.matmul(x, block, out=result[:, a, b])
            if a != b:
                np.matmul(x, block.T, out=result[:, b, a])
        return result

    def of_rows(self, x: Design) -> Float[np.ndarray, "n r r"]:
        """As a covariance of W, that of each row's predictors."""
        result, x = np.empty((len(x), self.shape[0], self.shape[0])), np.asarray(x)
        for a, b, block in self:
            result[:, a, b] = result[:, b, a] = np.vecdot(x @ block, x)
        return result

    def select(self, sources: Positions, penalty: Penalty) -> "Symmetric":
        """An inverse Hessian for these columns. A new one, whose source is -1, has its prior."""
        result, new = Symmetric(selected(self.blocks, sources, 2)), np.flatnonzero(sources < 0)
        for a, b, block in result:
            block[new, new] = (a == b) / penalty[new]
        return result


def hessian(
    head: Head,
    parts: Iterable[Rows],
    curvatures: Callable[[Rows], PerPair],
    penalty: Penalty | float = 0.0,
) -> Symmetric:
    """I (x) diag(penalty) + sum_ij h_ij D_j D_j' (x) x_i x_i', where `curvatures` gives h >= 0.

    That takes one symmetric product for each pair of classes, over the rows where its h is not 0.
    """
    pairs, grams = head.pairs, None
    for rows in parts:
        x = np.asarray(rows.x)
        grams = np.zeros((len(pairs), x.shape[1], x.shape[1])) if grams is None else grams
        for gram, h in zip(grams, curvatures(rows).T, strict=True):
            scaled = x[h != 0]
            scaled *= np.sqrt(h[h != 0, None])
            gram += scaled.T @ scaled
    assert grams is not None
    first, second = np.tril_indices(pairs.shape[1])
    result = Symmetric(np.tensordot((pairs[:, first] * pairs[:, second]).T, grams, 1))
    for a, b, block in result:
        block.flat[:: len(block) + 1] += penalty * (a == b)
    return result


def pair_variances(
    head: Head, inverse: Symmetric
) -> Callable[[Rows, Bool[np.ndarray, "n j"]], PerPair]:
    """Gives the variance of D_j.t_i under S where it is wanted, and 0 elsewhere."""
    first, second = np.tril_indices(inverse.shape[0])
    mixing = head.pairs[:, first] * head.pairs[:, second] * np.where(first == second, 1, 2)
    forms = np.tensordot(mixing, inverse.blocks, 1) if len(first) > 1 else inverse.blocks

    def of(rows: Rows, wanted: Bool[np.ndarray, "n j"]) -> PerPair:
        result = np.zeros(wanted.shape)
        for j, (form, some) in enumerate(zip(forms, wanted.T, strict=True)):
            x = np.asarray(rows.x if some.all() else rows.x[some])
            result[some, j] = np.vecdot(x @ form, x)
        return result.clip(0)

    return of


def downdated(
    inverse: Symmetric, head: Head, rows: Rows, curvatures: PerPair, penalty: Penalty
) -> tuple[Symmetric, Change]:
    """(P - U U')^-1 = S + S U (I - U' S U)^-1 U' S (Woodbury 1950), with r columns of U for a row.

    That is S + sum_k z_k z_k' / (1 - m_k), where m_k are the eigenvalues of U' S U, and z_k is S U
    times their eigenvectors. Rows of negative weight are added.
    """
    x, (r, c), sign = np.asarray(rows.x), inverse.shape, -1 if (rows.weight < 0).any() else 1
    h = np.abs(rows.weight[:, None] * curvatures)
    if len(x) > c * (1 if r * c <= _RANK else _WORTH_WHOLE):
        lost = hessian(head, [rows], lambda _: h).dense()
        leverages, z = eigh(lost, inverse.dense(), type=3, overwrite_a=True, overwrite_b=True)
        return _widened(inverse, (z * np.sqrt(leverages.clip(0))).T, leverages, sign, penalty)
    total, size = Change(1.0, 0.0, 0.0, np.ones(0)), _RANK // r
    for part in (slice(start, start + size) for start in range(0, len(x), size)):
        values, vectors = np.linalg.eigh(head.pairs.T @ (h[part, :, None] * head.pairs))
        roots, m = (vectors * np.sqrt(values.clip(0))[:, None]).mT, len(values)
        products = (roots @ inverse.times_rows(x[part]).reshape(m, r, -1)).reshape(m * r, -1)
        inner = roots @ (x[part] @ products.reshape(-1, c).T).reshape(m, -1, r).mT
        leverages, axes = np.linalg.eigh(inner.reshape(m * r, -1))
        inverse, (times, rise, excess, losses) = _widened(
            inverse, axes.T @ products, leverages, sign, penalty
        )
        total = Change(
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
) -> tuple[Symmetric, Change]:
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
    return result, Change(
        1 / (1 - max(taken.max(), 0.0)), float(rise), float(excess), 1 / (1 - taken)
    )

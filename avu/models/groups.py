"""Sparse derivatives of a hierarchical model, whose cost grows only with its rows and groups.

A row depends on the g shared parameters and on the b that are its own group's, and no term joins
two groups. A Hessian is then a block arrowhead matrix, or arrow: a shared block, and b rows for
each of the k groups. In the shapes, p = g + b counts one group's local parameters: the shared ones,
and then its own.

Every group's terms are averaged on the same nodes e of a standard normal in p dimensions. So one
gradient of the whole density at each node gives the whole expected Hessian, by Stein's identity, E
f_ab = E[f_a e_b].

Below, R is the square root of a covariance S = R R' that `Arrow.root` gives, group by group. The
functions work on NumPy's arrays on the host, and on JAX's under a trace.
"""

import functools
import itertools
from collections.abc import Callable
from typing import Any, NamedTuple, Self

import jax
import numpy as np
from jaxtyping import Bool, Float, Integer

from avu.core.arrays import Array, Matrices, Matrix, PerDraw, Scalar, Vector, Vectors, symmetric
from avu.core.averages import Rule, gauss_hermite
from avu.core.compilation import array_namespace, tracing
from avu.core.gaussian import Gaussian
from avu.core.rows import Rows

Local = Float[Array, "*stack k p p"]
# From points to the values and gradients of a loss there.
Slopes = Callable[[Vectors], tuple[PerDraw, Vectors]]
# The nodes along each axis. The rule has about 2 p^2 more, so p has a limit.
_PER_AXIS, MAX_LOCAL = 9, 32
# The step of a difference, in standard deviations.
_SHIFT = 1e-4


class Arrow(NamedTuple):
    """A symmetric block arrowhead matrix, in which no entry joins two groups.

    With one more axis on each part, of g and of p, it is a third derivative.

    Attributes:
        shared: The block of the shared parameters.
        own: Each group's rows, in the columns of the shared parameters and then of its own.
    """

    shared: Float[Array, "*stack g g"]
    own: Float[Array, "*stack k b p"]

    def plus(self, other: "Arrow", factor: Any = 1.0) -> "Arrow":
        return Arrow(self.shared + factor * other.shared, self.own + factor * other.own)

    def without(self, emptied: Bool[Array, " k"]) -> "Arrow":
        """Sets the rows of the `emptied` groups to zero."""
        return self._replace(own=(self.own.T * ~emptied).T)

    def root(self) -> Local:
        """Gives, from a precision, the lower Cholesky factor of each group's local covariance.

        With A the shared block, and B_k and D_k the shared and own columns of group k, the shared
        parameters have the covariance

            (A - sum_k B_k' D_k^-1 B_k)^-1.

        Given them, group k has the covariance D_k^-1, and its mean has the slope -D_k^-1 B_k.

        Raises:
            LinAlgError: On the host, if the matrix is not positive definite.
        """
        xp, g = array_namespace(), len(self.shared)
        spread = xp.linalg.inv(self.own[..., g:])
        slope = -spread @ self.own[..., :g]
        schur = self.shared + _over_groups(self.own[..., :g], slope)
        top, k = xp.linalg.cholesky(xp.linalg.inv(schur)), len(slope)
        above = xp.concatenate([top, xp.zeros((g, slope.shape[1]))], 1)
        below = xp.concatenate([slope @ top, xp.linalg.cholesky(spread)], 2)
        return xp.concatenate([xp.broadcast_to(above, (k, *above.shape)), below], 1)


class Derivatives(NamedTuple):
    """A loss and its derivatives, averaged over a Gaussian. `third` may be left out."""

    value: Scalar
    gradient: Vector
    hessian: Arrow
    third: Arrow | None

    def plus(self, other: "Derivatives", factor: float = 1.0) -> "Derivatives":
        return jax.tree.map(lambda own, part: own + factor * part, self, other)


class Groups(NamedTuple):
    """The positions of the shared parameters, and of each group's own, in the flat vector.

    `order` is the permutation that takes the shared ones, followed by the groups', back to the flat
    vector's order.
    """

    shared: Integer[Array, " g"]
    own: Integer[Array, "k b"]
    order: Integer[Array, " d"]

    @classmethod
    def of(cls, own: Any, size: int) -> Self:
        """Makes them from each group's positions. The rest of `size` parameters are shared."""
        shared = np.setdiff1d(np.arange(size), own)
        return cls(shared, np.array(own), np.argsort(np.r_[shared, np.ravel(own)]))

    @property
    def local(self) -> Integer[Array, "k p"]:
        """The positions of each group's local parameters: the shared ones, and then its own."""
        xp = array_namespace()
        return xp.concatenate([xp.tile(self.shared, (len(self.own), 1)), self.own], 1)

    def joined(self, shared: Array, own: Array) -> Vectors:
        """Assembles flat vectors from their shared parts and their groups' parts."""
        flat = own.reshape(*own.shape[:-2], -1)
        return array_namespace().concatenate([shared, flat], -1)[..., self.order]

    def blocks(self, matrices: Matrices) -> Local:
        """Extracts each group's local p x p block from dense matrices."""
        return matrices[..., self.local[:, :, None], self.local[:, None]]

    def arrow(self, matrix: Matrix) -> Arrow:
        """Extracts the arrow of a dense matrix, and ignores entries that join two groups."""
        blocks, g = self.blocks(matrix), len(self.shared)
        return Arrow(blocks[0, :g, :g], blocks[:, g:])

    def dense(self, arrow: Arrow) -> Matrices:
        """Writes an arrow, or a stack of them, as a dense matrix."""
        xp, (k, b), g = array_namespace(), self.own.shape, len(self.shared)
        stack = arrow.shared.shape[:-2]
        cross = arrow.own[..., :g].reshape(*stack, k * b, g)
        apart = (arrow.own[..., None, g:] * xp.eye(k)[:, None, :, None]).reshape(*stack, k * b, -1)
        rows = xp.concatenate([arrow.shared, cross.mT], -1), xp.concatenate([cross, apart], -1)
        return xp.concatenate(rows, -2)[..., self.order, :][..., self.order]

    def times(self, arrow: Arrow, vector: Vector) -> Vector:
        """Multiplies an arrow by a flat vector."""
        xp, g = array_namespace(), len(self.shared)
        shared = arrow.shared @ vector[self.shared]
        shared += xp.tensordot(vector[self.own], arrow.own[..., :g], 2)
        return self.joined(shared, xp.matvec(arrow.own, vector[self.local]))

    def along(self, third: Arrow, vectors: Vectors) -> Arrow:
        """Contracts a third derivative with vectors, as T[v]_ab = sum_c T_abc v_c."""
        xp, g = array_namespace(), len(self.shared)
        shared = xp.tensordot(vectors[..., self.shared], third.shared, 1)
        shared += xp.tensordot(vectors[..., self.own], third.own[..., :g, :g], 2)
        return Arrow(shared, xp.matvec(third.own, vectors[..., self.local][..., None, :]))

    def against(self, third: Arrow, blocks: Local) -> Vectors:
        """Gives T[B]_a = sum_bc T_abc B_bc, from the local blocks of a symmetric B."""
        xp, g = array_namespace(), len(self.shared)
        twice = blocks[..., g:, :] * np.where(np.arange(blocks.shape[-1]) < g, 2.0, 1.0)
        shared = xp.tensordot(blocks[..., 0, :g, :g], third.shared, 2)
        shared += xp.tensordot(twice, third.own[..., :g], 3)
        return self.joined(shared, (third.own * blocks[..., None, :, :]).sum((-1, -2)))

    def unwhitened(self, root: Local, shared: Array, own: Array) -> Vectors:
        """Gives R e, for noise e with a part for the shared parameters and one for each group."""
        xp, g = array_namespace(), len(self.shared)
        moved = xp.tensordot(shared, root[:, g:, :g], (-1, -1)) + xp.matvec(root[:, g:, g:], own)
        return self.joined(shared @ root[0, :g, :g].T, moved)

    def whitened(self, root: Local, gradient: Vector) -> tuple[Array, Array]:
        """Gives R' g in those two parts. Passing them to `unwhitened` then gives S g."""
        xp, g, own = array_namespace(), len(self.shared), gradient[self.own]
        shared = gradient[self.shared] @ root[0, :g, :g] + xp.tensordot(own, root[:, g:, :g], 2)
        return shared, xp.vecmat(own, root[:, g:, g:])

    def congruent(self, arrow: Arrow, root: Local) -> Arrow:
        """Gives R' M R for an arrow M. With the local factors' inverses, it undoes that."""
        g = len(self.shared)
        half, top = arrow.own @ root, root[0, :g, :g]
        left = _over_groups(root[:, g:, :g], half[..., :g])
        cross = top.T @ _over_groups(arrow.own[..., :g], root[:, g:, :g])
        return Arrow(top.T @ arrow.shared @ top + cross + left, root[:, g:, g:].mT @ half)

    def log_determinant(self, root: Local) -> float:
        """Gives log det R on the host, with the shared parameters counted once."""
        g, logs = len(self.shared), np.log(np.diagonal(root, axis1=1, axis2=2))
        return logs[0, :g].sum() + logs[:, g:].sum()

    def expected(self, slopes: Slopes, mean: Vector, root: Local, third: bool) -> Derivatives:
        """Averages a loss and its derivatives over a Gaussian.

        The Hessian comes from Stein's identity on a sparse grid. The third derivative comes from
        finite differences of that Hessian, in which one shift serves all the groups at once.

        Args:
            slopes: Gives the loss and its gradient at each of some points.
            mean: The Gaussian's mean.
            root: The lower Cholesky factor of each group's local covariance.
            third: Whether to compute the third derivative, which takes p more Hessians.

        Returns:
            The expected value, gradient and Hessian, and the third derivative or None.
        """
        xp, g, (nodes, weights) = array_namespace(), len(self.shared), _rule(root.shape[-1])
        nodes, weights, inverse = nodes.copy(), weights.copy(), xp.linalg.inv(root)
        offsets = self.unwhitened(root, nodes[:, :g], nodes[:, None, g:])
        top = inverse[0, :g, :g]
        tilt = root[:, g:, :g] @ top

        def at(centre: Vector) -> Derivatives:
            values, gradients = slopes(centre + offsets)
            gradient = weights @ gradients
            moments = (gradients - gradient).T @ (weights[:, None] * nodes)
            rows = moments[self.own] @ inverse
            # A shared node moves the groups too, and the groups' own rows say what that added.
            block = moments[self.shared, :g] @ top - _over_groups(rows[..., :g], tilt)
            rows = xp.concatenate([rows[..., :g], symmetric(rows[..., g:])], 2)
            return Derivatives(weights @ values, gradient, Arrow(symmetric(block), rows), None)

        if not third:
            return at(mean)
        sizes = _SHIFT * xp.diagonal(root, axis1=1, axis2=2)
        axes = xp.eye(sizes.shape[1] + 1, sizes.shape[1])[:, None] * sizes
        centres = mean + self.joined(axes[:, 0, :g], axes[..., g:])
        if tracing():
            each = jax.vmap(at)(centres)
        else:
            each = jax.tree.map(lambda *parts: np.stack(parts), *map(at, centres))
        found = jax.tree.map(lambda part: part[-1], each)
        shared, own = (xp.moveaxis(part[:-1] - part[-1], 0, -1) for part in each.hessian)
        cube, slabs = shared[..., :g] / sizes[0, :g], own / sizes[:, None, None]
        cube = (cube + cube.transpose(2, 0, 1) + cube.transpose(1, 2, 0)) / 3
        return found._replace(third=Arrow(cube, symmetric(slabs)))

    def higher(self, slopes: Slopes, mean: Vector, root: Local) -> "GroupedThird":
        """Gives a loss's expected third derivative, and its fourth contracted with S.

        By Price's theorem, halving S lowers the expected Hessian H by about Q[S] / 4. So Q[S] is
        taken as 4 (H(S) - H(S / 2)). The arguments are those of `expected`.
        """
        wide = self.expected(slopes, mean, root, third=True)
        lower = wide.hessian.plus(self.expected(slopes, mean, root / 2**0.5, False).hessian, -1)
        assert wide.third is not None
        return GroupedThird(self, wide.third, Arrow(4 * lower.shared, 4 * lower.own))


class GroupedThird(NamedTuple):
    """The `ThirdDerivative` of a hierarchy, with Q[S]. Its protocol explains the methods."""

    groups: Groups
    third: Arrow
    fourth: Arrow

    @property
    def coverage(self) -> float:
        return 1.0

    @property
    def fourth_trace(self) -> Matrix:
        return self.groups.dense(self.fourth)

    def opened(self, precision: Matrix, prior: Gaussian) -> "GroupedThird":
        return self

    def of_rows(self, model: Any, mean: Vector, covariance: Matrix, rows: Rows) -> "GroupedThird":
        return model.higher(mean, covariance, rows)

    def plus(self, other: "GroupedThird", sign: float = 1.0) -> "GroupedThird":
        parts = self.third.plus(other.third, sign), self.fourth.plus(other.fourth, sign)
        return GroupedThird(self.groups, *parts)

    def along(self, vectors: Vectors) -> Matrices:
        return self.groups.dense(self.groups.along(self.third, vectors))

    def against(self, matrices: Matrices) -> Vectors:
        return self.groups.against(self.third, symmetric(self.groups.blocks(matrices)))

    def settled(self, posterior: Gaussian) -> "GroupedThird":
        return self

    def transformed(self, transform: Callable[[Array], Array]) -> "GroupedThird":
        raise NotImplementedError("a hierarchy's columns are never rescaled")

    def select(self, sources: Array) -> "GroupedThird":
        raise NotImplementedError("a hierarchy's parameters are fixed")


def _over_groups(left: Array, right: Array) -> Array:
    """Sums L' R over the groups, which are along the first axis of both."""
    return array_namespace().tensordot(left, right, ((0, 1), (0, 1)))


@functools.cache
def _rule(size: int) -> Rule:
    """Builds a sparse grid for a standard normal, from rules along its axes and in its planes.

    Each axis has a fine Gauss-Hermite rule, and each plane has 3 x 3 nodes. The result is exact for
    polynomials up to degree 5. Some of its weights are negative.

    References:
        Smolyak (1963), Quadrature and interpolation formulas for tensor products of certain classes
        of functions.
    """
    found, eye = dict[tuple[float, ...], float](), np.eye(size)

    def add(rule: Rule, axes: tuple[int, ...], factor: float) -> None:
        for node, weight in zip(rule.nodes.round(14) @ eye[list(axes)], rule.weights, strict=True):
            found[tuple(node)] = found.get(tuple(node), 0.0) + factor * weight

    found[(0.0,) * size] = (size - 1) * (size - 2) / 2
    for axis in range(size):
        add(gauss_hermite(1, _PER_AXIS), (axis,), 1.0)
        add(gauss_hermite(1, 3), (axis,), 1.0 - size)
    for plane in itertools.combinations(range(size), 2):
        add(gauss_hermite(2, 3), plane, 1.0)
    return Rule(np.array(list(found)), np.array(list(found.values())))

"""Array types, norms that are safe at zero, and the statuses that stand for errors under `jit`.

In the shapes, d counts parameters, n rows, and c columns of the design matrix.
"""

import enum
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Bool, Float, Integer

from avu.core.compilation import array_namespace
from avu.core.errors import ConvergenceError

# Of any shape. It is NumPy's on the host, and JAX's in compiled code.
Array: TypeAlias = jax.Array | np.ndarray

Scalar: TypeAlias = Float[Array, ""]
Flag: TypeAlias = Bool[Array, ""] | bool
Code: TypeAlias = Integer[Array, ""] | int
Vector: TypeAlias = Float[Array, "d"]
Matrix: TypeAlias = Float[Array, "d d"]
Tensor: TypeAlias = Float[Array, "d d d"]
Vectors: TypeAlias = Float[Array, "*stack d"]
Matrices: TypeAlias = Float[Array, "*stack d d"]
Design: TypeAlias = Float[Array, "n c"]
PerRow: TypeAlias = Float[Array, "n"]
PerDraw: TypeAlias = Float[Array, "draws"]
Features: TypeAlias = Float[Array, "features"]
Positions: TypeAlias = Integer[np.ndarray, "m"]


class Status(enum.IntEnum):
    """How a fit or an update ended. Only `OK`, which is 0, comes with a usable result."""

    OK = 0
    NOT_CONVERGED = 1
    NOT_FINITE = 2
    SADDLE = 3


_REMEDIES = {
    Status.NOT_CONVERGED: (
        "did not converge; look for a gross outlier, rescale large columns, or use a smaller "
        "prior scale"
    ),
    Status.NOT_FINITE: (
        "gave no finite, positive-definite posterior; look for extreme or impossible values, "
        "rescale large columns, or refit on the retained rows"
    ),
    Status.SADDLE: (
        "stops at a saddle point between the posterior's peaks, as a factorisation can at zero; "
        "break the model's symmetry, such as by making one factor positive, or drop the "
        "parameters that the rows say too little about"
    ),
}


def status_of(converged: Flag, finite: Flag) -> Code:
    """Returns the `Status` code for two flags, which may be traced. `NOT_FINITE` comes first."""
    # Plain arithmetic, so that on the host nothing is compiled.
    failed, stalled = int(Status.NOT_FINITE), int(Status.NOT_CONVERGED)
    return (1 - finite) * failed + finite * (1 - converged) * stalled


def require_ok(status: Code, subject: str) -> None:
    """Raises `ConvergenceError` unless the status is `OK`.

    Args:
        status: A `Status` code, which must not be traced.
        subject: What failed, such as "the fit". The message starts with it, and names a remedy.
    """
    if int(status) != Status.OK:
        raise ConvergenceError(f"{subject} {_REMEDIES[Status(int(status))]}")


def widest_float() -> np.dtype[Any]:
    """Returns the type that compiled code computes in: float64 if enabled, or else float32."""
    return jax.dtypes.canonicalize_dtype(float)


def tiny() -> float:
    """Returns a small number for the present precision, which keeps a norm away from zero.

    The inverse of its cube, which occurs in a norm's derivatives, is still finite.
    """
    return 1e-30 if widest_float() == np.float64 else 1e-9


def cast(tree: Any, dtype: Any) -> Any:
    """Converts every float32 and float64 array of a pytree to `dtype`, and leaves the rest."""

    def of(leaf: Any) -> Any:
        found = getattr(leaf, "dtype", dtype)
        return leaf.astype(dtype) if found != dtype and found in (np.float32, np.float64) else leaf

    return jax.tree.map(of, tree)


def norm(array: Array) -> Scalar:
    """Returns the Frobenius norm, kept above zero so that ratios and gradients stay finite."""
    if isinstance(array, np.ndarray | np.generic):
        return (np.vdot(array, array) + tiny() ** 2) ** 0.5  # type: ignore[return-value]
    return jnp.sqrt(jnp.square(array).sum() + tiny() ** 2)


def unit(array: Array) -> Array:
    """Scales an array to a `norm` of 1. An array of zeros stays as it is."""
    return array * (1 / norm(array))


def norms(stack: Array) -> Array:
    """Returns the `norm` of each member of a stack, along its first axis."""
    return array_namespace().sqrt((stack.reshape(len(stack), -1) ** 2).sum(1) + tiny() ** 2)


def inverse_root(array: Any) -> Array:
    """Returns 1 / sqrt(array), which is one quick operation in compiled code."""
    return jax.lax.rsqrt(array) if isinstance(array, jax.Array) else array**-0.5


def capped(array: Array, limit: Scalar | float) -> Array:
    """Limits an array's norm smoothly, as array / sqrt(1 + (|array| / limit)^2).

    A small array is nearly unchanged, and the norm of a large one approaches `limit`.
    """
    return array * inverse_root(1 + (norm(array) / limit) ** 2)


def each_capped(stack: Array, limit: Scalar | float) -> Array:
    """Applies `capped` to each member of a stack, along its first axis."""
    return (stack.T * inverse_root(1 + (norms(stack) / limit) ** 2)).T


def outer(first: Vector, second: Vector) -> Matrix:
    """Returns the outer product of two vectors."""
    return first[:, None] * second


def combined(shares: Array, stack: Array) -> Array:
    """Returns the sum of a stack's members weighted by `shares`, or one for each row of those."""
    flat = shares @ stack.reshape(len(stack), -1)
    return flat.reshape(*shares.shape[:-1], *stack.shape[1:])


def symmetric(matrix: Matrix) -> Matrices:
    """Returns the symmetric part (M + M') / 2 of a matrix, or of each in a stack."""
    return (matrix + matrix.mT) / 2


def in_each_axis(tensor: Array, matrix: Any) -> Array:
    """Contracts every axis of a tensor with the first axis of a square matrix M.

    So a vector v becomes M' v, and a matrix H becomes M' H M. M may be sparse.
    """
    shape = tensor.shape
    for size in shape:
        tensor = tensor.reshape(size, -1).T @ matrix
    return tensor.reshape(shape)


def small_root(precisions: Matrices) -> Matrices:
    """Factorises the inverses of many tiny matrices, for which LAPACK is slow.

    Args:
        precisions: A stack of symmetric matrices P.

    Returns:
        For each, an upper triangular R with R R' = P^-1. A negative pivot counts by its absolute
        value, so that a Newton step built on R always goes downhill.
    """
    size = precisions.shape[-1]
    columns = [jnp.broadcast_to(axis, precisions.shape[:-1]) for axis in jnp.eye(size)]
    for a in range(size):  # Gram-Schmidt, in the matrix's own inner product
        pushed = (precisions * columns[a][..., None, :]).sum(-1)
        square = (pushed * columns[a]).sum(-1, keepdims=True) + tiny()
        for later in range(a + 1, size):
            columns[later] -= columns[a] * (pushed * columns[later]).sum(-1, keepdims=True) / square
        columns[a] = columns[a] * jax.lax.rsqrt(jnp.abs(square))
    return jnp.stack(columns, -1)


def selected(array: Array, sources: Positions, n_axes: int | None = None) -> np.ndarray:
    """Picks the same entries along several axes of an array, in NumPy.

    Args:
        array: Such as a derivative, with one axis for each order.
        sources: The old position of each entry of the result, or -1 for an entry of zeros.
        n_axes: How many of the last axes to index, or None for all of them.
    """
    n_axes = n_axes or array.ndim
    padded = np.pad(array, [(0, 0)] * (array.ndim - n_axes) + [(0, 1)] * n_axes)
    index: Any = (..., *np.ix_(*[sources] * n_axes))
    return np.ascontiguousarray(padded[index])

"""What a user's own rule or network is given, and a rule as an unlearner."""

import abc
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from flax import struct
from jaxtyping import Float

from avu.core.arrays import Array, Design, Matrices, Matrix, PerRow, Scalar, Vector, Vectors
from avu.core.errors import InputError
from avu.core.gaussian import Gaussian
from avu.core.user_code import Static
from avu.models.family import Family
from avu.models.model import total_loss
from avu.statistics.state import State
from avu.unlearners.expansion import Expansion, expand
from avu.unlearners.gaussian import GaussianUnlearner, Update
from avu.unlearners.unlearner import Request


@dataclass(frozen=True)
class Erasure:
    """W_l, T(D) and the erased rows, as JAX arrays in the fit's own coordinates.

    Attributes:
        mean, precision: The posterior. Where T(D) lacks them, W_l and a guess stand in.
        gradient, hessian: Of what the request takes away: the erased rows' loss, averaged over the
            posterior, and any change of prior.
        n_rows, n_erased: Counts, before the request.
        loss: The function w -> -log p(erased rows | w).
    """

    mean: Vector
    precision: Matrix
    gradient: Vector
    hessian: Matrix
    n_rows: Scalar
    n_erased: Scalar
    loss: Callable[[Vector], Scalar]
    _expansion: Any = field(default=None, repr=False)

    @classmethod
    def _of(cls, expansion: Expansion) -> "Erasure":
        return cls(
            expansion.origin,
            expansion.old_precision,
            gradient=expansion.negative_gradient,
            hessian=expansion.old_precision - expansion.precision,
            n_rows=expansion.state.n_rows,
            n_erased=expansion.request.rows.n_rows,
            loss=lambda at: total_loss(expansion.model, expansion.request.rows, at),
            _expansion=expansion,
        )

    @property
    def draw(self) -> Vector:
        """The learned model W_l."""
        return self._expansion.state.learned

    @property
    def x(self) -> Design:
        """The erased rows' design matrix, padding included."""
        return self._expansion.request.rows.x

    @property
    def y(self) -> PerRow:
        """Their targets."""
        return self._expansion.request.rows.y

    @property
    def weights(self) -> PerRow:
        """How many copies of each row are erased. Padding has 0."""
        return self._expansion.request.rows.weight

    @property
    def row_gradients(self) -> Float[Array, "n d"]:
        """The gradient of each row's loss at `mean`, without its weight."""
        return jax.jacfwd(self._expansion.model.losses)(self.mean, self._expansion.request.rows)

    @property
    def summary(self) -> Float[Array, "..."]:
        """A statistic of your own, summed over the rows that stay. Empty if there is none."""
        summary = self._expansion.state.summary_without(self._expansion.request.rows)
        return jnp.zeros(0) if summary is None else summary

    def whiten(self, gradients: Vectors) -> Vectors:
        """Gradients in the coordinates where the Newton step's covariance is the identity."""
        return gradients @ self._expansion.whitener.T

    def third(self, vectors: Vectors) -> Matrices:
        """The remaining loss's third derivative along each whitened vector: a whitened matrix."""
        if self._expansion.higher is None:
            raise InputError("erasure.third needs statistic=cubic")
        return self._expansion.third_along(vectors)

    def newton(self, shift: Vector | float = 0.0, log_precision: Matrix | None = None) -> Gaussian:
        """The Newton step's mean and precision, with a correction in whitened coordinates.

        Args:
            shift: Added to the mean, in standard deviations.
            log_precision: A symmetric matrix M. The whitened precision is exp(M).
        """
        return self._expansion.gaussian(self._expansion.newton_step + shift, log_precision)


def answer(
    function: Callable[[Erasure], Any], name: str, model: Family, state: State, request: Request
) -> Update:
    """Put a request to a rule or a network, and check what it returns."""
    expansion = expand(model, state, request)
    result, size = function(Erasure._of(expansion)), expansion.origin.size
    if isinstance(result, Update):
        return result
    parts = result if isinstance(result, tuple | list) else ()
    if [getattr(part, "shape", None) for part in parts] != [(size,), (size, size)]:
        raise InputError(
            f"the update of {name} must return a mean and a precision, "
            f"with the shapes ({size},) and ({size}, {size})"
        )
    mean, precision = (part.astype(expansion.precision.dtype) for part in parts)
    return Update(Gaussian(mean, (precision + precision.T) / 2), expansion.higher)


class UpdateRule(abc.ABC):
    """Subclass this for an unlearner of your own, and give it a `name`.

    Compiled code is shared between objects whose attributes are equal. As with `jax.jit`, a later
    change to a global variable is not seen.
    """

    name: ClassVar[str]

    @abc.abstractmethod
    def update(self, erasure: Erasure) -> tuple[Vector, Matrix]:
        """The unlearned mean and precision. It runs under `jax.jit`."""


class CustomUnlearner(GaussianUnlearner):
    rule: Static[UpdateRule] = struct.field(pytree_node=False)

    @classmethod
    def of(cls, rule: UpdateRule) -> "CustomUnlearner":
        name = getattr(rule, "name", None)
        if not (isinstance(name, str) and name.isidentifier()):
            raise InputError(
                f"{type(rule).__name__} needs a name of letters, digits and underscores"
            )
        return cls(Static.of(rule))

    @property
    def name(self) -> str:  # type: ignore[override]
        return f"custom:{self.rule.value.name}"

    @property
    def needs(self) -> str:
        return "gaussian"

    def update(self, model: Family, state: State, request: Request) -> Update:
        return answer(self.rule.value.update, self.name, model, state, request)

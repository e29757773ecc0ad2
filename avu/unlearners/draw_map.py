"""A map from draws of the exact posterior to draws of the unlearned one, skew included."""

from collections.abc import Callable
from pathlib import Path

import jax
import jax.numpy as jnp
from flax import struct

from avu.core.archive import read_archive, write_archive
from avu.core.arrays import Matrix, Scalar, Tensor, Vector, Vectors, in_each_axis, norm
from avu.core.compilation import compiled
from avu.core.gaussian import symmetric_stretch
from avu.models.expectations import DenseThirdOrder
from avu.models.family import Family
from avu.statistics.rowwise import whole_tensor
from avu.statistics.state import State
from avu.unlearners.expansion import Expansion, expand
from avu.unlearners.invariants import (
    Coefficients,
    Network,
    Parameters,
    as_arrays,
    as_function,
    from_arrays,
    geometry,
    initial_parameters,
    log_size,
    reference_terms,
)
from avu.unlearners.unlearner import Request

_KIND, _VERSION = "draw map", 1
# The invariants and the terms in `bend`.
N_INPUTS, N_OUTPUTS = 45, 14
# Where the erased rows' gradient is read, on the way from a draw back to the mean.
_STATIONS = (0.5, 0.85)


class DrawMap(struct.PyTreeNode):
    """A deterministic map from a draw of the old posterior to a draw of the unlearned one.

    It reads T(D) from before and after an unlearner's update, and the erased rows. Its affine part
    takes the old Gaussian to the new one. A quadratic part then takes the old skew to the new.

    Attributes:
        parameters: The weights of a network that corrects the quadratic part, or None to use its
            closed form.
        skews: Whether to apply the quadratic part. That also needs a dense third derivative.
    """

    parameters: Parameters | None = None
    skews: bool = struct.field(pytree_node=False, default=True)

    @classmethod
    def untrained(cls, width: int, depth: int, seed: int) -> "DrawMap":
        """Builds a map with a new network, which starts at the closed form."""
        return cls(initial_parameters(N_INPUTS, N_OUTPUTS, width, depth, seed))

    @classmethod
    def load(cls, path: Path) -> "DrawMap":
        """Reads a trained map from a file that `save` wrote."""
        return cls(from_arrays(read_archive(path, _KIND, _VERSION)[1]))

    def save(self, path: Path) -> None:
        """Writes the network's parameters, and replaces any old file atomically."""
        write_archive(path, _KIND, _VERSION, {}, as_arrays(self.parameters or {}))

    def network(self) -> Network | None:
        """Returns the function from invariants to coefficients, or None if it has no network."""
        return None if self.parameters is None else as_function(self.parameters)

    def function(
        self, model: Family, old: State, new: State, request: Request
    ) -> Callable[[Vector], Vector]:
        """Builds the map for one request.

        Args:
            model: The one that the states were learnt with.
            old, new: The states before and after the Gaussian's update.
            request: The erased rows.

        Returns:
            A differentiable function of one draw. It is not proved to be invertible.
        """
        factor, root, stretch = symmetric_stretch(old.posterior, new.posterior)
        displacement: Callable[[Vector], Vector] = jnp.zeros_like
        if self.skews and isinstance(new.higher, DenseThirdOrder):
            expansion = expand(model, old, request)
            displacement = bend(expansion, new, root, stretch, self.network())

        def move(draw: Vector) -> Vector:
            z = (draw - old.mean) @ factor
            return new.mean + (root @ stretch) @ (z + displacement(z))

        return move

    @compiled(1)
    def move(
        self, model: Family, old: State, new: State, request: Request, draws: Vectors
    ) -> Vector:
        """Applies `function` to each row of `draws`, as one compiled call."""
        return jax.lax.map(self.function(model, old, new, request), draws, batch_size=100)


def with_log_determinant(move: Callable[[Vector], Vector], draw: Vector) -> tuple[Vector, Scalar]:
    """Applies a map f to a draw W, and finds the log determinant of its Jacobian there.

    Returns:
        f(W) and log det f'(W). The second is NaN unless the determinant is positive, since a map
        that folds space over itself has no such density.
    """
    jacobian, moved = jax.jacfwd(lambda at: (move(at),) * 2, has_aux=True)(draw)
    sign, log_det = jnp.linalg.slogdet(jacobian)
    return moved, jnp.where(sign > 0, log_det, jnp.nan)


def bend(
    expansion: Expansion, new: State, root: Matrix, stretch: Matrix, network: Network | None
) -> Callable[[Vector], Vector]:
    """Builds the part of a map of draws that is not affine.

    In its own whitened coordinates z, a posterior is close to exp(-|z|^2 / 2 - T[He_3(z)] / 6),
    where He_3 is the third Hermite polynomial. To first order, the map

        z -> z - (T_new - T_old)[z z' - I] / 6

    takes the old skew to the new one. T changes for three reasons: the erased rows leave it, the
    coordinates stretch, and the unlearner corrects it. The network reweights those three parts, and
    adds terms for what a cubic leaves out.

    Args:
        expansion: The request's Taylor series, which must hold a dense T.
        new: The state after the update.
        root, stretch: From `symmetric_stretch`. The old draw is mean + root z, and root stretch is
            a square root of the new covariance.
        network: Maps invariants to coefficients, or None for the closed form.

    Returns:
        The function from z to what is added to it.
    """
    old, identity = expansion.state, expansion.identity
    assert isinstance(old.higher, DenseThirdOrder)
    before, erased = (_whitened(part, root) for part in (old.higher, expansion.erased_higher))
    stretched, after = (_whitened(part, root @ stretch) for part in (expansion.higher, new.higher))
    causes = jnp.stack([erased, before - erased - stretched, stretched - after]) / 6
    if network is None:
        return lambda z: _quadratic(causes.sum(0), z)

    step, widening = jnp.linalg.solve(root, new.mean - old.mean), stretch - identity
    tilt, fourth = before @ step, root.T @ old.higher.fourth_trace @ root
    vectors = [fourth @ step, *jnp.tensordot(jnp.stack([tilt, widening]), before, 2)]
    matrices = [widening, tilt, fourth @ tilt, fourth @ widening, tilt @ tilt]
    strength = jnp.tanh(norm(before))
    invariants = [
        reference_terms(expansion).summary,
        log_size([norm(before), norm(step), norm(fourth)]),
        geometry(jnp.concatenate([causes, before[None] / 60]), norm(causes)),
        geometry(vectors, norm(causes)),
        geometry(matrices, norm(causes)),
    ]
    outputs = Coefficients(network(jax.lax.stop_gradient(jnp.concatenate(invariants))))
    tensor = jnp.tensordot(1 + outputs.take(3), causes, 1)
    shift, linear = 0.1 * outputs.mix(vectors), 0.1 * strength * outputs.mix(matrices)
    weights, damping = outputs.take(len(_STATIONS)), jnp.exp(outputs.last())

    def displacement(z: Vector) -> Vector:
        beyond = jnp.stack([_beyond_cubic(expansion, root, erased, z, at) for at in _STATIONS])
        return _quadratic(tensor, z, damping) + shift + linear @ z + weights @ beyond

    return displacement


def _quadratic(tensor: Tensor, z: Vector, damping: Scalar | float = 1.0) -> Vector:
    """Returns A[z z' - I], levelled off far out, where a parabola would fold space over itself."""
    along = tensor @ z
    levelling = jax.lax.rsqrt(1 + 8 * damping * jnp.vdot(along, along))
    return (along @ z - jnp.trace(tensor, axis1=1, axis2=2)) * levelling


def _beyond_cubic(
    expansion: Expansion, root: Matrix, erased: Tensor, z: Vector, at: float
) -> Vector:
    """Returns the erased rows' mean gradient over N(s z, 1 - s^2), less its first three terms.

    Here s is `at`. For a Gaussian posterior, that gradient integrated over s from 0 to 1 is exactly
    the flow that removes the rows (Mehler's formula for the Ornstein-Uhlenbeck equation).
    """
    move = at * root @ z
    mean, covariance = expansion.origin + move, (1 - at**2) * expansion.old_covariance
    gradient = expansion.model.moments(mean, covariance, expansion.request.rows).gradient
    linear = expansion.erased.gradient + expansion.erased.hessian @ move
    return root.T @ (gradient - linear) - 3 * at**2 * _quadratic(erased / 6, z)


def _whitened(higher: object, root: Matrix) -> Tensor:
    return in_each_axis(jnp.asarray(whole_tensor(higher).third), root)

"""Moving draws of the exact posterior, so that they keep its shape."""

from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

import jax
import jax.numpy as jnp

from avu.models.base import Higher, Model
from avu.network.bend import N_INPUTS, N_OUTPUTS, bend
from avu.network.mlp import Parameters, as_arrays, as_function, from_arrays, initial_parameters
from avu.statistics.expansion import Request, expand
from avu.statistics.statistic import Statistic
from avu.values.archive import read_archive, write_archive
from avu.values.compilation import compiled
from avu.values.gaussian import symmetric_stretch
from avu.values.precision import Array

_KIND, _VERSION = "draw map", 1


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class DrawMap:
    """W_l -> W, from T(D) before and after an unlearner's update, and the erased rows.

    The affine part takes the old Gaussian to the new one. If `bends`, the skew changes too:
    in closed form, or as corrected by the network whose weights are `parameters`.
    """

    parameters: Parameters | None = None
    bends: bool = field(default=True, metadata={"static": True})

    @classmethod
    def untrained(cls, width: int, depth: int, seed: int) -> "DrawMap":
        return cls(initial_parameters(N_INPUTS, N_OUTPUTS, width, depth, seed))

    @classmethod
    def load(cls, path: Path) -> "DrawMap":
        return cls(from_arrays(read_archive(path, _KIND, _VERSION)[1]))

    def save(self, path: Path) -> None:
        write_archive(path, _KIND, _VERSION, {}, as_arrays(self.parameters or {}))

    def network(self) -> Callable[[Array], Array] | None:
        return None if self.parameters is None else as_function(self.parameters)

    def function(
        self, model: Model, old: Statistic, new: Statistic, request: Request
    ) -> Callable[[Array], Array]:
        factor, root, stretch = symmetric_stretch(old.posterior, new.posterior)
        displacement: Callable[[Array], Array] = jnp.zeros_like
        if self.bends and isinstance(new.higher, Higher):
            expansion = expand(model, old.mean, old, request)
            displacement = bend(expansion, new, root, stretch, self.network())

        def move(draw: Array) -> Array:
            z = (draw - old.mean) @ factor
            return new.mean + (root @ stretch) @ (z + displacement(z))

        return move

    @compiled(1)
    def move(
        self, model: Model, old: Statistic, new: Statistic, request: Request, draws: Array
    ) -> Array:
        return jax.lax.map(self.function(model, old, new, request), draws, batch_size=100)


def with_log_determinant(move: Callable[[Array], Array], draw: Array) -> tuple[Array, Array]:
    """f(W) and log det f'(W). The second is NaN where the map folds, and has no density."""
    jacobian, moved = jax.jacfwd(lambda at: (move(at),) * 2, has_aux=True)(draw)
    sign, log_det = jnp.linalg.slogdet(jacobian)
    return moved, jnp.where(sign > 0, log_det, jnp.nan)

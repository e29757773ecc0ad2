"""The Laplace approximation."""

from dataclasses import dataclass

import jax

from avu.learners.variational import Variational


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Laplace(Variational):
    """N(mode, Hessian^-1): the variational fixed point with derivatives taken at the mean."""

    name = "laplace"
    smoothing = 0.0

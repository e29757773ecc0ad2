"""A dense third derivative less some rows', without forming the tensor of those rows.

That tensor costs m d^3 for m rows, and one contraction with the rows themselves only m d^2. A
request that renews T(D) still forms it. Otherwise the compiler drops it as unused.
"""

from typing import Any, NamedTuple

import jax.numpy as jnp

from avu.core.arrays import Design, Matrices, Matrix, PerRow, Vector, Vectors
from avu.core.gaussian import Gaussian
from avu.core.rows import CHUNK, Rows
from avu.models.expectations import DenseThirdOrder
from avu.models.family import Family
from avu.models.glm import GeneralisedLinear, summed_cubes
from avu.statistics.state import OpenDerivative

# The network contracts T about half as many times as this.
_WIDE = 32


class Rowwise(NamedTuple):
    """`rest` + sum_i t_i x_i (x) x_i (x) x_i. It is an `OpenDerivative`."""

    rest: DenseThirdOrder | None
    x: Design
    t: PerRow
    fourth_trace: Matrix

    def along(self, vectors: Vectors) -> Matrices:
        own = (self.x.T * (self.t * (vectors @ self.x.T))[..., None, :]) @ self.x
        return own + self.rest.along(vectors) if self.rest else own

    def against(self, matrices: Matrices) -> Vectors:
        own = (self.t * ((self.x @ matrices) * self.x).sum(-1)) @ self.x
        return own + self.rest.against(matrices) if self.rest else own

    def settled(self, posterior: Gaussian | None = None) -> DenseThirdOrder:
        own = summed_cubes(self.t[:, None] * self.x, self.x)
        return DenseThirdOrder(own + self.rest.third if self.rest else own, self.fourth_trace)


def downdated(
    whole: Any, model: Family, mean: Vector, covariance: Matrix, rows: Rows
) -> tuple[OpenDerivative, OpenDerivative]:
    """The higher derivatives of `rows`, and what is left of `whole` without them."""
    m, d = len(rows.y), mean.size
    pays = m == 1 or d >= _WIDE and m <= CHUNK  # single rows come in batches, which share `whole`
    if not (pays and isinstance(whole, DenseThirdOrder) and isinstance(model, GeneralisedLinear)):
        erased = whole.of_rows(model, mean, covariance, rows)
        return erased, whole.plus(erased, -1.0)
    x, t = jnp.asarray(rows.x), model.weighted(mean, covariance, rows)[3]
    fourth = model.chunk_fourth_trace(mean, covariance, rows)
    return Rowwise(None, x, t, fourth), Rowwise(whole, x, -t, whole.fourth_trace - fourth)


def whole_tensor(higher: object) -> DenseThirdOrder:
    assert isinstance(higher, DenseThirdOrder | Rowwise)
    return higher.settled() if isinstance(higher, Rowwise) else higher

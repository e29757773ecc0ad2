"""A statistic of your own: how heavy the tails of the rows are, stored beside the posterior.

python train.py experiment=smoke statistic._target_=examples/statistic.py:RowSizes
"""

import jax.numpy as jnp


class RowSizes:
    """T(D) holds its sum over the rows, so erasing a row subtracts that row exactly."""

    def __init__(self, powers=(1, 2)):
        self.powers = powers

    def __call__(self, x, y):
        size = jnp.log1p(x @ x)
        return jnp.stack([y, *(size**power for power in self.powers)])

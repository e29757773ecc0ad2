"""A network of your own: attention over the erased rows, which corrects the Newton step.

python train.py experiment=smoke network._target_=examples/network.py:RowAttention +network.heads=4
"""

import jax
import jax.numpy as jnp
from flax import nnx


class RowAttention(nnx.Module):
    """It sees only inner products, so the same weights serve tables of any width."""

    def __init__(self, rngs, heads=2, hidden=32):
        self.encoder = nnx.Linear(6, hidden, rngs=rngs)
        self.scores = nnx.Linear(hidden, heads, rngs=rngs)
        # Zeros, so that the untrained network is the Newton step.
        self.out = nnx.Linear(
            hidden * (heads + 1), 2, kernel_init=nnx.initializers.zeros, rngs=rngs
        )

    def __call__(self, erasure):
        rows, step = erasure.whiten(erasure.row_gradients), erasure.whiten(erasure.gradient)
        features = [
            rows @ step,
            (rows**2).sum(1),
            erasure.row_gradients @ erasure.mean,
            jnp.full(len(rows), step @ step),
            jnp.full(len(rows), erasure.n_erased / erasure.n_rows),
            jnp.full(len(rows), jnp.log(erasure.n_rows)),
        ]
        encoded = nnx.silu(self.encoder(jnp.arcsinh(jnp.stack(features, 1))))
        attention = jax.nn.softmax(
            self.scores(encoded), axis=0, where=erasure.weights[:, None] != 0
        )
        context = jnp.tile((attention.T @ encoded).ravel(), (len(rows), 1))
        # Padding has weight zero, so it adds nothing.
        gains = 0.1 * erasure.weights * self.out(jnp.hstack([encoded, context])).T
        return erasure.newton(shift=gains[0] @ rows, log_precision=(gains[1] * rows.T) @ rows)

"""A family of your own: a Student's t around the cubic step, whose tails and centre are learnt.

python train.py network._target_=examples/student_t.py:StudentT
"""

import jax.numpy as jnp
from flax import nnx
from numpyro.distributions import MultivariateStudentT


class StudentT(nnx.Module):
    """It reads only sizes, so the same weights serve tables of any width."""

    def __init__(self, rngs, hidden=16):
        self.first = nnx.Linear(3, hidden, rngs=rngs)
        # Zeros, so that the untrained network is nearly the cubic step's Gaussian.
        self.last = nnx.Linear(hidden, 3, kernel_init=nnx.initializers.zeros, rngs=rngs)

    def __call__(self, erasure):
        step = erasure.whiten(erasure.gradient)
        skew = jnp.square(erasure.third(jnp.eye(len(step)))).sum()
        sizes = jnp.log(jnp.stack([skew, step @ step, erasure.n_rows]) + 1e-6) / 5
        stretch, widening, tails = self.last(nnx.silu(self.first(sizes)))
        mean, precision = erasure.cubic(shift=0.01 * stretch * step)
        # The more skewed the posterior is, the less Gaussian its tails are too.
        freedom = 4 + 100 * len(step) * jnp.exp(tails) / (skew + 1e-3)
        root = jnp.linalg.cholesky(jnp.linalg.inv(precision))
        return MultivariateStudentT(freedom, mean, root * jnp.exp(widening / freedom))

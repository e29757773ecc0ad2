"""A flow or a Gaussian as a NumPyro distribution, which is how users and the evaluator hold it."""

from typing import Any

import jax
import numpy as np
from jaxtyping import Float
from numpyro.distributions import Distribution, MultivariateNormal, constraints
from scipy.linalg import solve_triangular

from avu.core.arrays import Array, Matrix, Vector, Vectors
from avu.core.compilation import array_namespace
from avu.core.rows import Affine
from avu.statistics.curvature import Dense
from avu.statistics.state import State
from avu.unlearners.flow.autoregression import Flow

# A softmax at its mode has no variance in the sum of its intercepts, and a density needs some.
_JITTER = 1e-7


class FlowDistribution(Distribution):
    """A posterior that is a Gaussian bent by an invertible map.

    It is sampled by reparameterisation, and `log_prob` is exact at any point. Its mean and variance
    have no closed form, so take them from draws.

    Attributes:
        flow: The map, whose `draws` and `inverted` go between normal noise and parameters.
    """

    support = constraints.real_vector
    pytree_data_fields = ("flow",)

    def __init__(self, flow: Flow, *, validate_args: bool | None = None):
        self.flow = flow
        super().__init__((), flow.mean.shape, validate_args=validate_args)

    def sample(self, key: Any, sample_shape: tuple[int, ...] = ()) -> Vectors:
        """Returns draws of the shape `sample_shape`, followed by the number of parameters."""
        dtype = jax.dtypes.canonicalize_dtype(self.flow.mean.dtype)
        return self.flow.draws(jax.random.normal(key, (*sample_shape, *self.event_shape), dtype))

    @property
    def mean(self) -> Vector:
        raise NotImplementedError("a flow's mean has no closed form; average its draws")

    @property
    def variance(self) -> Vector:
        raise NotImplementedError("a flow's variance has no closed form; take it from its draws")

    def log_prob(self, value: Any, intermediates: Any = None) -> Float[Array, "*stack"]:
        """Returns the log density at a point, or at each of a stack of points."""
        return self.flow.log_density(array_namespace().asarray(value))


def gaussian_of(state: State) -> MultivariateNormal:
    """Returns a state's Gaussian, for any kind of curvature."""
    xp = array_namespace()
    if isinstance(state.curvature, Dense):
        return _normal(state.mean, state.curvature.sample(xp.eye(state.mean.size)).T)
    covariance = state.covariance
    root = xp.linalg.cholesky(covariance + _JITTER * xp.diag(covariance.diagonal()))
    return MultivariateNormal(state.mean, scale_tril=root)


def mapped(q: Distribution, change: Affine) -> Distribution:
    """Returns the distribution of `change`(W), for a flow or a Gaussian on the host."""
    if isinstance(q, FlowDistribution):
        return FlowDistribution(q.flow.mapped(*change))
    assert isinstance(q, MultivariateNormal)
    return _normal(change.matrix @ q.loc + change.shift, change.matrix @ q.scale_tril)


def rounding_of(q: Distribution, dtype: Any) -> float:
    """Gives about how many standard deviations a draw moves when it is rounded to this type."""
    if isinstance(q, FlowDistribution):
        mean, root, whitener = q.flow[:3]
    else:
        mean, root = q.loc, q.scale_tril
        whitener = solve_triangular(root, np.eye(len(root)), lower=True)
    sizes = np.abs(mean) + np.linalg.norm(root, axis=1)
    return float(np.finfo(dtype).eps / 2 * np.linalg.norm(whitener * sizes, axis=1).max())


def _normal(mean: Vector, root: Matrix) -> MultivariateNormal:
    """Returns N(mean, root root'). It never forms that product, which can lose half the digits."""
    xp = array_namespace()
    lower = xp.linalg.qr(root.T)[1].T
    return MultivariateNormal(mean, scale_tril=lower * xp.sign(xp.diagonal(lower)))

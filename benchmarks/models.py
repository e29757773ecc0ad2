"""Published NumPyro models, and two likelihoods: examples of `--model file.py:name`."""

import jax
import jax.numpy as jnp
import numpyro
import numpyro.distributions as dist

import avu


def radon(
    county: jax.Array, n_county: int, floor: jax.Array, log_uranium: jax.Array, log_radon: jax.Array
) -> None:
    """Varying intercepts, non-centred (Gelman and Hill 2007)."""
    mean = numpyro.sample("mean", dist.Normal(0, 10))
    slopes = numpyro.sample("slopes", dist.Normal(0, 10).expand([2]))
    tau = numpyro.sample("tau", dist.HalfNormal(1))
    sigma = numpyro.sample("sigma", dist.HalfNormal(1))
    with numpyro.plate("counties", n_county):
        z = numpyro.sample("z", dist.Normal(0, 1))
    level = mean + tau * z[county] + slopes[0] * floor + slopes[1] * log_uranium
    numpyro.sample("log_radon", dist.Normal(level, sigma), obs=log_radon)


def eight_schools(school: jax.Array, n_school: int, sigma: jax.Array, y: jax.Array) -> None:
    mu, tau = numpyro.sample("mu", dist.Normal(0, 5)), numpyro.sample("tau", dist.HalfCauchy(5))
    with numpyro.plate("schools", n_school):
        theta = numpyro.deterministic("theta", mu + tau * numpyro.sample("z", dist.Normal(0, 1)))
    numpyro.sample("y", dist.Normal(theta[school], sigma), obs=y)


def kidiq(mom_iq: jax.Array, kid_score: jax.Array) -> None:
    beta = numpyro.sample("beta", dist.ImproperUniform(dist.constraints.real, (), (2,)))
    sigma = numpyro.sample("sigma", dist.HalfCauchy(2.5))
    numpyro.sample("kid_score", dist.Normal(beta[0] + beta[1] * mom_iq, sigma), obs=kid_score)


def lake_huron(features: jax.Array, level: jax.Array) -> None:
    """AR(4) on the residuals. `features` holds the lags, which are NaN before the start."""
    mean = numpyro.sample("mean", dist.StudentT(3, 579, 2.5))
    lags = numpyro.sample("lags", dist.Normal(0, 0.5).expand([4]))
    sigma = numpyro.sample("sigma", dist.FoldedDistribution(dist.StudentT(3, 0, 2.5)))
    residuals = jnp.where(jnp.isnan(features), 0.0, jnp.nan_to_num(features) - mean)
    numpyro.sample("level", dist.Normal(mean + residuals @ lags, sigma), obs=level)


class ComplementaryLogLog(avu.Likelihood):
    name, target = "cloglog", "binary"

    def loss(self, y: jax.Array, predictor: jax.Array) -> jax.Array:
        rate = jnp.exp(predictor)
        return (1 - y) * rate - y * jnp.log(-jnp.expm1(-rate))

    def mean(self, predictor: jax.Array) -> jax.Array:
        return -jnp.expm1(-jnp.exp(predictor))


class LogisticNoise(avu.Likelihood):
    """A robust regression, whose errors are logistic with a scale of one half."""

    name = "logistic_noise"

    def loss(self, y: jax.Array, predictor: jax.Array) -> jax.Array:
        residual = 2 * (y - predictor)
        return residual + 2 * jax.nn.softplus(-residual) - jnp.log(2)

    def mean(self, predictor: jax.Array) -> jax.Array:
        return predictor

"""NumPyro models and their tables. Tests share them, and so share compiled code."""

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
from scipy.stats import multivariate_normal

from avu.store.posterior import Posterior

CLINICS = ["north", "east", "south", "west", "lone"]


def logistic(features, y=None):
    intercept = numpyro.sample("intercept", dist.Normal(0, 1))
    slopes = numpyro.sample("slopes", dist.Normal(0, 1).expand([features.shape[1]]))
    with numpyro.plate("rows", len(features)):
        numpyro.sample("y", dist.Bernoulli(logits=intercept + features @ slopes), obs=y)


def schools(school, sigma, y):
    mu, tau = numpyro.sample("mu", dist.Normal(0, 5)), numpyro.sample("tau", dist.HalfCauchy(5))
    z = numpyro.sample("z", dist.Normal(0, 1).expand([8]).to_event(1))
    theta = numpyro.deterministic("theta", mu + tau * z)
    numpyro.deterministic("fitted", theta[school])
    numpyro.sample("y", dist.Normal(theta[school], sigma), obs=y)


def schools_table():
    """Rubin (1981)."""
    y, sigma = [28, 8, -3, 7, -1, 1, 18, 12], [15, 10, 16, 11, 9, 11, 10, 18]
    return pd.DataFrame({"school": list("ABCDEFGH"), "y": y, "sigma": sigma})


def clinics(clinic, n_clinic, dose, weight, y, second):
    """Random intercepts with known variances, two observed sites, a mask and weights."""
    mean, slope = (
        numpyro.sample("mean", dist.Normal(0, 3)),
        numpyro.sample("slope", dist.Normal(0, 2)),
    )
    with numpyro.plate("clinics", n_clinic):
        effect = numpyro.sample("effect", dist.Normal(mean, 1.5))
    numpyro.sample("y", dist.Normal(effect[clinic] + slope * dose, 0.7), obs=y)
    with numpyro.handlers.mask(mask=~jnp.isnan(second)), numpyro.handlers.scale(scale=weight):
        numpyro.sample("second", dist.Normal(slope, 1.0), obs=second)


def clinics_table():
    rng = np.random.default_rng(0)
    clinic = np.append(rng.choice(CLINICS[:4], 39), "lone")
    dose = rng.normal(size=40)
    y = 2.0 * pd.factorize(clinic)[0] + dose + 0.7 * rng.normal(size=40)
    second = np.where(rng.random(40) < 0.5, np.nan, 1 + rng.normal(size=40))
    weight = rng.uniform(0.5, 2, 40)
    return pd.DataFrame(
        {
            "id": range(40),
            "clinic": clinic,
            "dose": dose,
            "weight": weight,
            "y": y,
            "second": second,
        }
    )


def clinics_exact(table, temperature=1.0):
    """The posterior's mean and covariance, and the log evidence, by linear algebra."""
    root = np.zeros((7, 7))
    root[[0, 2, 3, 4, 5, 6], 0], root[1, 1], root[2:, 2:] = 3, 2, 1.5 * np.eye(5)
    seen = table.dropna()
    first = np.column_stack(
        [0 * table.dose, table.dose, table.clinic.to_numpy(str)[:, None] == sorted(CLINICS)]
    )
    design = np.concatenate([first, np.tile(np.eye(7)[1], (len(seen), 1))])
    noise = np.diag(np.r_[np.full(len(table), 0.49), 1 / seen.weight]) / temperature
    prior, values = root @ root.T, np.r_[table.y, seen.second]
    total = design @ prior @ design.T + noise
    gain = prior @ design.T @ np.linalg.inv(total)
    # N(v; m, 1)^w is N(v; m, 1 / w) times this.
    constant = (((1 - seen.weight) * np.log(2 * np.pi) - np.log(seen.weight)) / 2).sum()
    evidence = multivariate_normal(cov=total).logpdf(values) + constant
    return gain @ values, prior - gain @ design @ prior, evidence


def marginal(posterior, names):
    at = list(map(posterior.names.index, names))
    return Posterior(names, posterior.mean[at], posterior.covariance[np.ix_(at, at)])


class Shifted(dist.Distribution):
    arg_constraints, support = {"loc": dist.constraints.real}, dist.constraints.real

    def __init__(self, loc, shift):
        self.loc, self.shift = loc, shift
        super().__init__(jnp.shape(loc))

    def log_prob(self, value):
        return dist.Normal(self.loc + self.shift).log_prob(value)


def undeclared(x, y):
    """Each site has the mean w[0] x + w[k], and keeps w[k] where NumPyro does not look."""
    w = numpyro.sample("w", dist.Normal().expand([4]))

    class Closed(dist.Normal):
        def log_prob(self, value):
            return super().log_prob(value - w[2])

    numpyro.sample("y", Shifted(w[0] * x, w[1]), obs=y)
    numpyro.sample("closed", Closed(w[0] * x), obs=y)
    return w

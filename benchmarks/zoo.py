"""Ordinary NumPyro programs, of the kinds in its examples and in posteriordb, on simulated tables.

python -m benchmarks.zoo [NAME...]

They are written as their kind usually is, with no thought for avu. Each is fitted, loses five rows,
is compared with its refit, and predicts.
"""

import functools
import sys
import time
import warnings
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
from numpyro import deterministic, plate, sample
from numpyro.contrib.control_flow import scan
from numpyro.infer.reparam import LocScaleReparam, TransformReparam

import avu

N, GROUPS = 180, 18
rng = np.random.default_rng(0)
X, G = rng.normal(size=(N, 3)), np.arange(N) // 10
SIGNAL = X @ [0.8, -0.5, 0.0] + 0.6 * rng.normal(size=GROUPS)[G]
COLUMNS = {"x1": X[:, 0], "x2": X[:, 1], "x3": X[:, 2]}
REAL, BINARY = SIGNAL + 0.7 * rng.normal(size=N), 1 * (SIGNAL + rng.logistic(size=N) > 0)
COUNT, RANKS = rng.poisson(np.exp(1 + SIGNAL / 2)), np.digitize(REAL, [-1, 0, 1])
DAYS, TRIALS = np.arange(N) % 10, rng.integers(5, 40, N)
SLEEP = 250 + 25 * rng.normal(size=GROUPS)[G] + (10 + 6 * rng.normal(size=GROUPS)[G]) * DAYS
PROGRAMS: dict[str, tuple[Callable[..., None], str, pd.DataFrame]] = {}


def program(target: str, **columns: Any) -> Callable[[Any], Any]:
    def add(function: Any) -> Any:
        table = pd.DataFrame(columns).reset_index(names="id")
        PROGRAMS[getattr(function, "func", function).__name__] = function, target, table
        return function

    return add


@program("y", y=REAL, **COLUMNS)
def linear(X, y=None):
    beta = sample("beta", dist.Normal(jnp.zeros(X.shape[1]), 5))
    mu = deterministic("mu", sample("alpha", dist.Normal(0, 5)) + jnp.dot(X, beta))
    sample("obs", dist.Normal(mu, sample("sigma", dist.Exponential(1))), obs=y)


@program("kid_score", mom_iq=100 + 15 * X[:, 0], mom_hs=BINARY, kid_score=87 + 15 * REAL)
def kidiq_interaction(mom_iq, mom_hs, kid_score=None):
    b = sample("beta", dist.ImproperUniform(dist.constraints.real, (), (4,)))
    mean = b[0] + b[1] * mom_hs + b[2] * mom_iq + b[3] * mom_hs * mom_iq
    sample("kid_score", dist.Normal(mean, sample("sigma", dist.HalfCauchy(2.5))), obs=kid_score)


@program("earn", height=67 + 4 * X[:, 0], earn=np.exp(10 + REAL))
def log_earnings(height, earn):
    a, b = sample("a", dist.Normal(0, 20)), sample("b", dist.Normal(0, 10))
    sample(
        "earn", dist.LogNormal(a + b * np.log(height), sample("s", dist.HalfNormal(2))), obs=earn
    )


@program("labels", labels=BINARY, **COLUMNS)
def subsampled_logistic(data, labels):
    coefs = sample("coefs", dist.Normal(jnp.zeros(data.shape[-1]), 1).to_event(1))
    with plate("N", data.shape[0], subsample_size=50):
        batch, outcomes = (
            numpyro.subsample(data, event_dim=1),
            numpyro.subsample(labels, event_dim=0),
        )
        sample("obs", dist.Bernoulli(logits=batch @ coefs), obs=outcomes)


@program("y", x=X[:, 0], y=REAL + rng.standard_t(2, N))
def robust(x, y=None):
    a, b, nu = (
        sample("a", dist.Normal(0, 5)),
        sample("b", dist.Normal(0, 5)),
        sample("nu", dist.Gamma(2, 0.1)),
    )
    sigma = sample("sigma", dist.HalfCauchy(1))
    with plate("data", N):
        sample("y", dist.StudentT(nu, a + b * x, sigma), obs=y)


@program("y", y=REAL, **COLUMNS)
def horseshoe(X, y=None):
    tau = sample("tau", dist.HalfCauchy(1))
    with plate("features", X.shape[1]):
        beta = deterministic(
            "beta", tau * sample("lam", dist.HalfCauchy(1)) * sample("z", dist.Normal())
        )
    sample("y", dist.Normal(X @ beta, sample("sigma", dist.HalfNormal(1))), obs=y)


@program("y", x=X[:, 0], exposure=TRIALS, y=COUNT)
def negative_binomial(x, exposure, y=None):
    rate = exposure * jnp.exp(sample("a", dist.Normal(0, 5)) + sample("b", dist.Normal()) * x)
    sample("y", dist.NegativeBinomial2(rate, sample("phi", dist.Exponential(0.2))), obs=y)


@program("y", y=COUNT * (rng.random(N) < 0.7), **COLUMNS)
def zero_inflated(X, y=None):
    b = sample("b", dist.Normal().expand([X.shape[1]]).to_event(1))
    rate, gate = jnp.exp(sample("a", dist.Normal(0, 2)) + X @ b), sample("gate", dist.Beta(2, 2))
    sample("y", dist.ZeroInflatedPoisson(gate, rate), obs=y)


@program("Y", x=X[:, 0], Y=RANKS)
def ordinal(x, Y):
    spaced = dist.Normal(0, 1).expand([len(np.unique(Y)) - 1])
    cuts = sample("cuts", dist.TransformedDistribution(spaced, dist.transforms.OrderedTransform()))
    eta = sample("b", dist.Normal(0, 5)) * x
    with plate("obs", x.shape[0]):
        sample("Y", dist.OrderedLogistic(eta, cuts), obs=Y)


@program("y", y=RANKS, **COLUMNS)
def multinomial(X, y):
    w = sample("w", dist.Normal().expand([X.shape[1], int(y.max()) + 1]).to_event(2))
    sample("y", dist.Categorical(logits=X @ w), obs=y)


@program("y", x=X[:, 0], y=1 / (1 + np.exp(-REAL)))
def beta_regression(x, y=None):
    mean = 1 / (1 + jnp.exp(-sample("a", dist.Normal()) - sample("b", dist.Normal()) * x))
    sample("y", dist.BetaProportion(mean, sample("phi", dist.Gamma(2, 0.2))), obs=y)


@program("length", age=1 + 3.0 * DAYS, length=2.6 - 0.87 ** (1 + 3.0 * DAYS) + 0.1 * X[:, 2])
def growth_curve(age, length=None):
    top, gap = sample("alpha", dist.Normal(0, 10)), sample("beta", dist.Normal(0, 10))
    mean = top - gap * sample("lam", dist.Uniform(0.5, 1)) ** age
    sample("length", dist.Normal(mean, sample("tau", dist.Gamma(0.01, 0.01)) ** -0.5), obs=length)


@program("time", x=X[:, 0], censored=1 * (X[:, 2] > 0.7), time=np.exp(REAL))
def survival(x, censored, time):
    scale = jnp.exp(sample("a", dist.Normal(0, 3)) + sample("b", dist.Normal()) * x)
    law = dist.Weibull(scale, sample("k", dist.LogNormal(0, 1)))
    numpyro.factor("time", jnp.where(censored, jnp.log1p(-law.cdf(time)), law.log_prob(time)))


@program("y", y=np.where(BINARY, 3, -3) + X[:, 2])
def mixture(y):
    spaced = dist.TransformedDistribution(
        dist.Normal(0, 3).expand([2]), dist.transforms.OrderedTransform()
    )
    parts = dist.Normal(sample("mu", spaced), sample("sigma", dist.HalfNormal(2).expand([2])))
    weights = dist.Categorical(sample("w", dist.Dirichlet(jnp.ones(2))))
    sample("y", dist.MixtureSameFamily(weights, parts), obs=y)


@program("y", y=[28, 8, -3, 7, -1, 1, 18, 12] * 2, sigma=[15, 10, 16, 11, 9, 11, 10, 18] * 2)
def schools(sigma, y=None, J=16):
    mu, tau = sample("mu", dist.Normal(0, 5)), sample("tau", dist.HalfCauchy(5))
    with plate("J", J), numpyro.handlers.reparam(config={"theta": TransformReparam()}):
        shifted = dist.TransformedDistribution(
            dist.Normal(), dist.transforms.AffineTransform(mu, tau)
        )
        sample("obs", dist.Normal(sample("theta", shifted), sigma), obs=y)


@program("y", x=X[:, 0], y=COUNT)
def poisson_lognormal(x, y=None):
    a, b, s = (
        sample("a", dist.Normal(0, 3)),
        sample("b", dist.Normal()),
        sample("s", dist.HalfNormal()),
    )
    with plate("rows", len(x)):
        sample("y", dist.Poisson(jnp.exp(a + b * x + s * sample("eps", dist.Normal()))), obs=y)


@program("y", x_seen=X[:, 0] + 0.3 * X[:, 2], y=REAL)
def measurement_error(x_seen, y=None):
    a, b, s = (
        sample("a", dist.Normal(0, 3)),
        sample("b", dist.Normal()),
        sample("s", dist.HalfNormal()),
    )
    sample("y", dist.Normal(a + b * sample("x", dist.Normal(x_seen, 0.3)), s), obs=y)


@program("log_radon", county=G, floor=BINARY, log_radon=REAL)
def centred_intercepts(county, floor, log_radon=None):
    mu, tau = sample("mu", dist.Normal(0, 5)), sample("tau", dist.HalfNormal(5))
    with plate("counties", len(np.unique(county))):
        alpha = sample("alpha", dist.Normal(mu, tau))
    mean, sigma = (
        alpha[county] + sample("b", dist.Normal(0, 5)) * floor,
        sample("sigma", dist.HalfNormal(5)),
    )
    with plate("data", len(county)):
        sample("obs", dist.Normal(mean, sigma), obs=log_radon)


@program("reaction", subject=[f"s{g}" for g in G], days=DAYS, reaction=SLEEP + 25 * X[:, 2])
def correlated_slopes(subject, days, reaction=None):
    b = sample("b", dist.Normal(jnp.array([250.0, 0.0]), jnp.array([100.0, 20.0])))
    tau, sigma = (
        sample("tau", dist.HalfNormal(50).expand([2])),
        sample("sigma", dist.HalfNormal(50)),
    )
    root = tau[:, None] * sample("L", dist.LKJCholesky(2, 2.0))
    z = sample("z", dist.Normal().expand([2, len(set(subject))]))
    u = deterministic("u", (root @ z).T)
    sample(
        "reaction",
        dist.Normal(b[0] + u[subject, 0] + (b[1] + u[subject, 1]) * days, sigma),
        obs=reaction,
    )


@program("reaction", subject=G, days=DAYS, reaction=SLEEP + 25 * X[:, 2])
def centred_slopes(subject, days, reaction=None):
    b, sigma = sample("b", dist.Normal(0, 500).expand([2])), sample("sigma", dist.HalfCauchy(25))
    tau, rho = sample("tau", dist.HalfCauchy(25).expand([2])), sample("rho", dist.LKJ(2, 2.0))
    with plate("subjects", subject.max() + 1):
        u = sample("u", dist.MultivariateNormal(b, jnp.outer(tau, tau) * rho))
    sample("reaction", dist.Normal(u[subject, 0] + u[subject, 1] * days, sigma), obs=reaction)


@program(
    "admit",
    dept=G + 1,
    male=BINARY,
    n=TRIALS,
    admit=rng.binomial(TRIALS, 1 / (1 + np.exp(-SIGNAL))),
)
def binomial_glmm(dept, male, n, admit=None):
    a, tau = sample("a", dist.Normal(0, 2)), sample("tau", dist.Exponential(1))
    with plate("depts", GROUPS), numpyro.handlers.reparam(config={"v": LocScaleReparam(0)}):
        v = sample("v", dist.Normal(a, tau))
    sample(
        "admit", dist.Binomial(n, logits=v[dept - 1] + sample("b", dist.Normal()) * male), obs=admit
    )


@program("hits", at_bats=TRIALS, hits=rng.binomial(TRIALS, rng.beta(8, 20, N)))
def baseball(at_bats, hits=None):
    m, kappa = sample("m", dist.Uniform(0, 1)), sample("kappa", dist.Pareto(1, 1.5))
    with plate("players", at_bats.shape[0]):
        phi = sample("phi", dist.Beta(m * kappa, (1 - m) * kappa))
        sample("obs", dist.Binomial(at_bats, probs=phi), obs=hits)


@program("correct", person=G, item=DAYS, correct=BINARY)
def item_response(person, item, correct=None):
    ability = sample("ability", dist.Normal().expand([len(np.unique(person))]))
    spread = sample("spread", dist.HalfNormal(1))
    difficulty = spread * sample("difficulty", dist.Normal().expand([len(np.unique(item))]))
    sample("correct", dist.Bernoulli(logits=ability[person] - difficulty[item]), obs=correct)


def nested(school, district, y, J, K):
    a, scales = sample("a", dist.Normal(0, 5)), sample("scales", dist.HalfNormal(1).expand([3]))
    u, v = sample("u", dist.Normal().expand([J])), sample("v", dist.Normal().expand([K]))
    sample("y", dist.Normal(a + scales[0] * u[school] + scales[1] * v[district], scales[2]), obs=y)


program("y", school=G, district=G // 3, y=REAL)(functools.partial(nested, J=GROUPS, K=GROUPS // 3))


@program("y", x=X[:, 0], y=REAL)
def standardising(x, y=None):
    mean = sample("a", dist.Normal()) + sample("b", dist.Normal()) * (x - x.mean()) / x.std()
    sample("y", dist.Normal(mean, sample("sigma", dist.Exponential(1))), obs=y)


@program("y", y=REAL)
def autoregression(y):
    rho, sigma = sample("rho", dist.Uniform(-1, 1)), sample("sigma", dist.HalfNormal(1))
    scan(lambda last, now: (sample("y", dist.Normal(rho * last, sigma), obs=now), None), 0.0, y)


def attempt(name: str) -> str:
    function, target, table = PROGRAMS[name]
    model = avu.fit(table, target, "id", function)
    receipt, kl = model.forget(table[:5]), model.certify(table[5:]).kl
    try:
        finite = np.isfinite(model.predict(table[:3]).drop(columns="id")).all(axis=None)
    except avu.InputError as error:
        finite = f"refused ({error})"
    errors = f"KL {kl:.1e}, estimate {receipt.kl_estimate:.1e}"
    return f"runs: {receipt.method}, {errors}, predicts {finite}"


if __name__ == "__main__":
    warnings.simplefilter("ignore", avu.AvuWarning)
    for name in sys.argv[1:] or PROGRAMS:
        start = time.perf_counter()
        try:
            outcome = attempt(name)
        except avu.AvuError as error:
            outcome = f"{type(error).__name__}: {error}"
        print(f"{name} ({time.perf_counter() - start:.0f} s) {outcome}", flush=True)

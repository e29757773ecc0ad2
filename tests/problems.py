"""Small seeded problems. They share their shapes, so that tests share compiled code."""

from dataclasses import replace
from typing import NamedTuple

import jax
import numpy as np
import pandas as pd
from flax import nnx

from avu.certificates.certificate import Retraining
from avu.core.gaussian import Gaussian
from avu.core.rows import Rows
from avu.learners.variational import Variational
from avu.models.glm import Logistic, Poisson
from avu.models.linear import GaussianMean, KnownNoiseLinear, Linear
from avu.models.softmax import Softmax
from avu.research.evaluation.outcomes import serve
from avu.statistics.state import State, Statistic
from avu.unlearners.amortized import Amortized
from avu.unlearners.networks import structured
from avu.unlearners.unlearner import Request

CONJUGATE = [KnownNoiseLinear(0.7), GaussianMean(1.3)]
MODELS = [Logistic(), Softmax(3), Poisson(), Linear(), *CONJUGATE]


def simulate(model, n=200, d=4, seed=0):
    rng = np.random.default_rng(seed)
    x = np.column_stack([np.ones(n), rng.normal(size=(n, d - 1))])
    signal = x @ np.linspace(0.3, -0.8, d)
    offset = rng.normal(0, 0.3, n) * (model.target == "count")
    y = {
        "binary": signal + rng.logistic(size=n) > 0,
        "classes": np.digitize(signal + rng.logistic(size=n), [-0.5, 1]),
        "count": rng.poisson(np.exp(signal + offset)),
        "real": signal + 0.7 * rng.normal(size=n),
    }[model.target]
    return Rows.of(x, y, offset)


class Erasure(NamedTuple):
    full: Retraining
    statistic: State
    request: Request
    retraining: Retraining

    def run(self, method, rung="cubic", request=None, draw=None):
        state = replace(
            self.statistic.lowered(rung), draw=self.statistic.mean if draw is None else draw
        )
        return serve(self.full.model, method, state, request or self.request)[1]

    def kl(self, q):
        return textbook_kl(q, self.retraining.fit.posterior)


def erasure(model, rows=None, index=range(20), learner=None, share=1.0):
    """Erase `share` of each of the rows at `index`."""
    rows = simulate(model) if rows is None else rows
    learner = learner or Variational(1e-22, 300)
    index = list(index)
    prior, padded = Gaussian.isotropic(model.n_parameters(rows.x.shape[1]), 1.0), rows.padded()
    weight = padded.weight.copy()
    weight[index] -= share
    full, retraining = (
        Retraining(model, learner, prior, part, jax.device_get(learner.fit(model, prior, part)))
        for part in (padded, padded._replace(weight=weight))
    )
    assert full.fit.status == retraining.fit.status == 0
    statistic = Statistic("cubic").of(model, learner.smoothing, prior, full.fit.posterior, padded)
    erased = rows.take(index)._replace(weight=np.full(len(index), share))
    return Erasure(full, jax.device_get(statistic), Request(erased.padded(64), prior), retraining)


def small_network(rung, marginal=False, seed=0):
    return Amortized.of(structured(rung, nnx.Rngs(seed), 0, 16, 2), rung, marginal=marginal)


def random_network(rung, marginal=False, seed=0, scale=0.05):
    """A network whose every weight is noise, the last layer included."""
    network, rng = small_network(rung, marginal, seed), np.random.default_rng(seed)
    noisy = jax.tree.map(lambda w: np.float32(scale * rng.normal(size=w.shape)), network.parameters)
    return replace(network, parameters=noisy)


def textbook_kl(q, p):
    """For the library's Gaussians and for public posteriors alike."""
    first, second = (
        np.linalg.inv(g.precision) if hasattr(g, "precision") else g.covariance for g in (q, p)
    )
    factor = np.linalg.cholesky(second)
    ratios = (
        np.linalg.svd(np.linalg.solve(factor, np.linalg.cholesky(first)), compute_uv=False) ** 2
    )
    shift = np.linalg.solve(factor, np.asarray(q.mean) - np.asarray(p.mean))
    return float((ratios - 1 - np.log(ratios)).sum() + shift @ shift) / 2


def customers(n=300, seed=0, model="logistic"):
    """Two numeric columns and three plans, so six columns in the design."""
    rng = np.random.default_rng(seed)
    age, spend = rng.normal(45, 12, n).round(1), rng.lognormal(5, 0.6, n).round(2)
    plan = rng.choice(["basic", "plus", "pro"], n)
    signal = (age - 45) / 15 - (spend - 170) / 250 + 0.6 * (plan == "pro")
    target = {
        "logistic": np.where(signal + rng.logistic(size=n) > 0, "yes", "no"),
        "softmax": np.array(["a", "b", "c"])[
            np.digitize(signal + rng.logistic(size=n), [-0.7, 0.7])
        ],
        "poisson": rng.poisson(np.exp(0.5 * signal + 1)),
        "linear": 100 + 20 * signal + 15 * rng.normal(size=n),
    }[model]
    return pd.DataFrame(
        {
            "customer": [f"c{i:05}" for i in range(n)],
            "age": age,
            "plan": plan,
            "spend": spend,
            "y": target,
        }
    )


def wide_table(n, n_features):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(n, n_features))
    y = 2 * x.sum(1) / np.sqrt(n_features) + rng.logistic(size=n) > 0
    return pd.DataFrame(x).add_prefix("x").assign(y=y.astype(int), id=np.arange(n))

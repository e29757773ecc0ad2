"""Every kind of stored model, each with a simulator of tables for it."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
from scipy.special import expit
from sklearn.base import clone
from sklearn.linear_model import LogisticRegression, PoissonRegressor, Ridge
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import avu
from benchmarks.models import ComplementaryLogLog

Target = Callable[[np.random.Generator, np.ndarray], np.ndarray]
NUMBERS = ["a", "age", "spend"]
# The level of the column `plan` that a request is about.
RARE = "rare"


def _binary(rng: np.random.Generator, score: np.ndarray) -> np.ndarray:
    return (score + rng.logistic(size=len(score)) > 0) * 1


def _classes(rng: np.random.Generator, score: np.ndarray) -> np.ndarray:
    return np.argmax(np.outer(score, [-1, 0, 1]) + rng.gumbel(size=(len(score), 3)), axis=1)


def _many_classes(rng: np.random.Generator, score: np.ndarray) -> np.ndarray:
    slopes = np.linspace(-0.7, 0.7, 33)
    drawn = np.argmax(np.outer(score, slopes) + rng.gumbel(size=(len(score), 33)), axis=1)
    # Some rows take the classes in turn, so that no request takes a class's last row.
    return np.where(np.arange(len(score))[::-1] < 4 * 33, np.arange(len(score)) % 33, drawn)


def _grades(rng: np.random.Generator, score: np.ndarray) -> np.ndarray:
    noisy = score + rng.logistic(size=len(score))
    return np.digitize(noisy, np.quantile(noisy, [0.2, 0.55, 0.85]))


def _successes(rng: np.random.Generator, score: np.ndarray) -> np.ndarray:
    return rng.binomial(8, expit(score))


def _real(rng: np.random.Generator, score: np.ndarray) -> np.ndarray:
    return score + rng.uniform(0.5, 1.5) * rng.standard_t(rng.choice([4, 30]), len(score))


def _counts(rng: np.random.Generator, score: np.ndarray) -> np.ndarray:
    return rng.poisson(np.exp(rng.uniform(-0.5, 2) + score / 2))


def _overdispersed(rng: np.random.Generator, score: np.ndarray) -> np.ndarray:
    return _counts(rng, score + 2 * np.log(rng.gamma(2.0, 0.5, len(score))))


def _amounts(rng: np.random.Generator, score: np.ndarray) -> np.ndarray:
    return rng.gamma(rng.uniform(1, 4), np.exp(rng.uniform(0, 8) + score / 2))


def fitted(table: pd.DataFrame, options: dict[str, Any]) -> avu.FittedModel:
    """Fits a table. The option "adopt" is a scikit-learn estimator, which is fitted and adopted."""
    if "adopt" not in options:
        return avu.fit(table, None if "formula" in options else "y", "id", **options)
    x, y = table.drop(columns=["id", "plan", "y"]), table["y"]
    return avu.adopt(clone(options["adopt"]).fit(x, y), x, y, table["id"])


@dataclass(frozen=True)
class Subject:
    """A kind of stored model.

    Attributes:
        target: Draws the target from a linear score.
        options: The arguments of `avu.fit`.
        n_levels: How many common levels the column `plan` has.
        share: How many tables it gets, compared with the others. Some are slow to refit.
    """

    target: Target
    options: dict[str, Any] = field(default_factory=dict)
    n_levels: int = 3
    share: float = 1.0

    @property
    def classifies(self) -> bool:
        return self.target in (_binary, _classes, _many_classes, _grades, _successes)

    @property
    def keeps_draws(self) -> bool:
        return self.options.get("learner") == "nuts"

    @property
    def takes_new_levels(self) -> bool:
        return not (self.keeps_draws or self.is_program)

    @property
    def is_program(self) -> bool:
        return callable(self.options.get("model"))

    def table(
        self,
        rng: np.random.Generator,
        n_rare: int,
        strength: float = 1.0,
        alike: bool = False,
        n_rows: int = 0,
    ) -> pd.DataFrame:
        """A table whose first `n_rare` rows have the rare plan.

        They are `alike` if they are one user's.
        `strength` multiplies the score, so a large one makes the classes nearly separable.
        """
        n = int(rng.integers(250, 500)) + (1500 if rng.random() < 0.2 * (self.share >= 1) else 0)
        n = n_rows or n
        z = rng.normal(size=(n, 3)) + rng.uniform(0, 0.8) * rng.normal(size=(n, 1))
        if alike:
            z[:n_rare] = rng.normal(size=3) + 0.3 * z[:n_rare]
        level = rng.permutation(np.arange(n) % self.n_levels)
        level[:n_rare] = self.n_levels
        effects = np.append(rng.normal(0, 0.7, self.n_levels), rng.normal(0, 1.5))
        flag = (rng.random(n) < 0.4) * 1
        score = z @ rng.normal(0, 0.6, 3) + effects[level] + 0.5 * flag + rng.normal(0, 0.5)
        names = np.array([*(f"p{k:03}" for k in range(self.n_levels)), RARE])
        table = pd.DataFrame(
            {
                "id": np.arange(n),
                "a": z[:, 0],
                "age": (45 + 12 * z[:, 1]).round(),
                "spend": np.exp(0.6 * z[:, 2]),
                "flag": flag,
                "plan": names[level],
                "y": self.target(rng, strength * (score - np.median(score) * (strength > 1))),
            }
        )
        if "adopt" in self.options:
            table = table.assign(**{name: (table["plan"] == name) * 1 for name in names})
        as_given = self.is_program or self.options.get("learner") == "mode"
        if as_given and not hasattr(self.options.get("adopt"), "steps"):
            table["age"] = (table["age"] - 45) / 12
        if "trials" in self.options:
            table["trials"] = 8
        if "weights" in self.options:
            table["copies"] = rng.choice([0.5, 1, 1, 3], n)
        if "missing" in self.options:
            table["spend"] = table["spend"].mask(np.arange(n) % 60 == 1)
        return table


def _slopes(a: jax.Array, age: jax.Array, spend: jax.Array) -> jax.Array:
    return jnp.stack([a, age, spend], -1) @ numpyro.sample("slopes", dist.Normal().expand([3]))


def _effects(count: int) -> jax.Array:
    """Non-centred."""
    mean = numpyro.sample("mean", dist.Normal(0, 3))
    scale = numpyro.sample("scale", dist.HalfNormal())
    with numpyro.plate("plans", count):
        return mean + scale * numpyro.sample("z", dist.Normal())


def regression(
    a: jax.Array, age: jax.Array, spend: jax.Array, plan: jax.Array, n_plan: int, y: jax.Array
) -> None:
    levels = numpyro.sample("levels", dist.Normal(0, 2).expand([n_plan]).to_event(1))
    sigma = numpyro.sample("sigma", dist.HalfNormal(2))
    numpyro.sample("y", dist.Normal(levels[plan] + _slopes(a, age, spend), sigma), obs=y)


def horseshoe(a: jax.Array, age: jax.Array, spend: jax.Array, y: jax.Array) -> None:
    tau = numpyro.sample("tau", dist.HalfCauchy(1))
    with numpyro.plate("columns", 3):
        slopes = (
            tau * numpyro.sample("local", dist.HalfCauchy(1)) * numpyro.sample("z", dist.Normal())
        )
    sigma = numpyro.sample("sigma", dist.HalfNormal(2))
    numpyro.sample("y", dist.Normal(jnp.stack([a, age, spend], -1) @ slopes, sigma), obs=y)


def varying_intercepts(
    a: jax.Array, age: jax.Array, spend: jax.Array, plan: jax.Array, n_plan: int, y: jax.Array
) -> None:
    sigma = numpyro.sample("sigma", dist.HalfNormal(2))
    numpyro.sample("y", dist.Normal(_effects(n_plan)[plan] + _slopes(a, age, spend), sigma), obs=y)


def varying_odds(
    a: jax.Array, age: jax.Array, spend: jax.Array, plan: jax.Array, n_plan: int, y: jax.Array
) -> None:
    logits = _effects(n_plan)[plan] + _slopes(a, age, spend)
    numpyro.sample("y", dist.Bernoulli(logits=logits), obs=y)


def _adopted(target: Target, *steps: Any) -> Subject:
    estimator = make_pipeline(*steps) if len(steps) > 1 else steps[0]
    return Subject(target, {"learner": "mode", "adopt": estimator})


_CELLS = "y ~ plan * flag + a + age * flag + spend"
SUBJECTS = {
    "logistic": Subject(_binary, share=2),
    "probit": Subject(_binary, {"model": "probit"}),
    "binomial": Subject(_successes, {"trials": "trials"}),
    "softmax": Subject(_classes, {"model": "softmax", "statistic": "cubic"}),
    "ordinal": Subject(_grades, {"model": "ordinal"}),
    "linear": Subject(_real, {"model": "linear"}),
    "student_t": Subject(_real, {"model": "student_t"}),
    "poisson": Subject(_counts, {"model": "poisson"}),
    "negative_binomial": Subject(_overdispersed, {"model": "negative_binomial"}),
    "gamma": Subject(_amounts, {"model": "gamma"}),
    "own likelihood": Subject(_binary, {"model": ComplementaryLogLog()}),
    "formula, logistic": Subject(_binary, {"formula": _CELLS}),
    "formula, poisson": Subject(
        _counts, {"formula": "y ~ plan * a + age + flag", "model": "poisson"}
    ),
    "weights and gaps": Subject(_binary, {"weights": "copies", "missing": "indicator"}),
    "not standardised": Subject(_binary, {"standardize": False}),
    "no third derivative": Subject(_binary, {"statistic": "gaussian"}),
    "sketch": Subject(_binary, {"statistic": "sketch"}, n_levels=50),
    "mode, logistic": Subject(_binary, {"learner": "mode"}),
    "mode, softmax": Subject(_classes, {"learner": "mode", "model": "softmax"}, n_levels=12),
    "mode, ridge": Subject(_real, {"learner": "mode", "model": "ridge"}),
    "mode, poisson": Subject(_counts, {"learner": "mode", "model": "poisson"}),
    "mode, 33 classes": Subject(_many_classes, {"learner": "mode", "model": "softmax"}),
    "adopted, balanced": _adopted(_binary, LogisticRegression(class_weight="balanced")),
    "adopted, balanced softmax": _adopted(_classes, LogisticRegression(class_weight="balanced")),
    "adopted, poisson": _adopted(_overdispersed, PoissonRegressor(alpha=0.01)),
    "adopted, scaler and logistic": _adopted(_binary, StandardScaler(), LogisticRegression()),
    "adopted, scaler and ridge": _adopted(_real, StandardScaler(), Ridge()),
    "draws": Subject(_binary, {"learner": "nuts"}, share=0.2),
    "NumPyro, regression": Subject(_real, {"model": regression}, share=0.3),
    "NumPyro, horseshoe": Subject(_real, {"model": horseshoe}, share=0.3),
    "NumPyro, 30 groups": Subject(_real, {"model": varying_intercepts}, 29, share=0.3),
    "NumPyro, 130 groups": Subject(_binary, {"model": varying_odds}, 129, share=0.3),
}

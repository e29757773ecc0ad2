"""The two experiments of Nguyen, Low and Jaillet (2020), as logistic regressions."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from avu.errors import InputError
from avu.evaluation.datasets import load_dataset
from avu.models.logistic import Logistic
from avu.tables.numbers import read_numbers
from avu.tables.reading import read_table
from avu.values.gaussian import Gaussian
from avu.values.precision import Array
from avu.values.rows import Rows


class Setup(NamedTuple):
    name: str
    rows: Rows
    prior: Gaussian
    erased: Array


def moons() -> Setup:
    """A sparse Gaussian process: the logit is K_xu K_uu^-1 u, with u ~ N(0, K_uu)."""
    from sklearn.datasets import make_moons

    def kernel(first: Array, second: Array) -> Array:
        return 4.7432 * np.exp(-((first[:, None] - second) ** 2) @ [2.4232, 1.8230] / 2)

    x, y = make_moons(100, noise=0.2, random_state=0)
    inducing = make_moons(20, noise=0.2, random_state=0)[0]
    precision = np.linalg.inv(kernel(inducing, inducing))
    rows = Rows.of(kernel(x, inducing) @ precision, y)
    return Setup("moons", rows, Gaussian(np.zeros(20), precision), np.argsort(x[:, 0])[-20:])


def from_table(config: Mapping[str, Any]) -> Setup:
    """Raw columns. The erased rows are those listed in a file, or else random ones."""
    data, listing = config["data"], config["recipe"]["erased"]
    dataset = load_dataset(data, Logistic())
    n = len(dataset.rows.y)
    order = np.random.default_rng(config["requests"]["seed"]).permutation(n)
    erased = order[: max(1, round(config["requests"]["fraction"] * n))]
    if listing is not None:
        table = read_table(listing)
        numbers = read_numbers(table, next(iter(table.columns)))
        erased = np.intersect1d(numbers, order).astype(int)
        if not 0 < len(erased) == len(numbers) < n:
            raise InputError(
                f"{listing} must list distinct row numbers from 0 to {n - 1}, and not all"
            )
    prior = Gaussian.isotropic(dataset.rows.x.shape[1], data["prior_scale"])
    return Setup(dataset.name, dataset.rows, prior, erased)

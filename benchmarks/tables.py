"""The real tables that the benchmarks use. None is part of the repository."""

from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from sklearn.datasets import load_digits

from avu.research.evaluation.datasets import (
    from_statsmodels,
    labelled,
    packaged_table,
    survey_tables,
)
from benchmarks.models import ComplementaryLogLog, LogisticNoise, radon

# Each file of the suite, and its target column.
SUITE = {
    "haberman": "status",
    "banknote": "class",
    "wells": "switch",
    "heart_cleveland": "num",
    "australian": "class",
    "ionosphere": "class",
    "german_credit": "class",
    "spambase": "spam",
}


def suite_tables(folder: Path) -> dict[str, pd.DataFrame]:
    """Whole tables, less their incomplete rows, with a binary target `y`."""
    tables = {}
    for name, target in SUITE.items():
        frame = pd.read_csv(folder / f"{name}.csv", na_values="?").dropna()
        tables[name] = labelled(frame, target, frame[target] > frame[target].min())
    return tables


def unseen_tables() -> dict[str, pd.DataFrame]:
    """Tables of up to 20 features from installed packages, on which no design choice was made."""
    schools, food, insurance = map(from_statsmodels, ("star98", "engel", "randhie"))
    return {
        **survey_tables(),
        "star98": labelled(
            schools.drop(columns="NBELOW"), "NABOVE", schools["NABOVE"] > schools["NBELOW"]
        ),
        "engel": labelled(food, "foodexp", food["foodexp"] > food["foodexp"].median()),
        "randhie": labelled(insurance, "mdvis", insurance["mdvis"] > 0),
    }


class Case(NamedTuple):
    """A table, and the arguments of `avu.fit` for it."""

    frame: pd.DataFrame
    model: Any = "logistic"
    target: str = "y"
    options: dict[str, Any] = {}


def _packaged(name: str, model: Any) -> Case:
    frame, target = packaged_table(name)
    return Case(frame.reset_index(drop=True), model, target)


def _public(folder: Path, name: str, model: Any, target: str | int = -1, **options: Any) -> Case:
    frame = (
        pd.read_csv(folder / f"{name}.csv", sep=None, engine="python", na_values="?")
        .dropna()
        .reset_index(drop=True)
    )
    return Case(frame, model, frame.columns[target] if isinstance(target, int) else target, options)


def trained_families(folder: Path) -> dict[str, Case]:
    schools = from_statsmodels("star98").iloc[:, :10]
    schools["NBELOW"] += schools["NABOVE"]
    return {
        "softmax, wine": _packaged("wine", "softmax"),
        "softmax, iris": _packaged("iris", "softmax"),
        "linear, diabetes": _packaged("diabetes", "linear"),
        "poisson, doctor visits": _packaged("doctor_visits", "poisson"),
        "negative_binomial, doctor visits": _packaged("doctor_visits", "negative_binomial"),
        "student_t, concrete": _public(folder, "concrete", "student_t"),
        "probit, anes96": Case(survey_tables()["anes96"], "probit"),
        "binomial, star98": Case(schools, "logistic", "NABOVE", {"trials": "NBELOW"}),
    }


def unseen_families(folder: Path) -> dict[str, Case]:
    """No network was trained on these likelihoods."""
    concrete = _public(folder, "concrete", "gamma")
    in_tens = concrete.frame.assign(**{concrete.target: concrete.frame[concrete.target] / 10})
    return {
        "gamma, diabetes": _packaged("diabetes", "gamma"),
        "gamma, concrete": concrete,
        "ordinal, anes96": Case(from_statsmodels("anes96"), "ordinal", "PID"),
        "ordinal, red wine": _public(folder, "winequality-red", "ordinal"),
        "own cloglog, heart": Case(suite_tables(folder)["heart_cleveland"], ComplementaryLogLog()),
        "own logistic noise, concrete": Case(in_tens, LogisticNoise(), concrete.target),
    }


def wide_tables(folder: Path) -> dict[str, Case]:
    """From 65 to 128 parameters."""
    digits = load_digits(as_frame=True).frame
    adult = _public(folder, "adult_10k", "logistic")
    return {
        "logistic, digits": Case(labelled(digits, "target", digits["target"] > 4)),
        "logistic, adult": adult._replace(frame=adult.frame[:4000]),
        "softmax, red wine": _public(folder, "winequality-red", "softmax"),
        "poisson, digits": Case(digits, "poisson", "target"),
    }


def hierarchical(folder: Path) -> dict[str, Case]:
    return {"radon": _public(folder, "radon_mn", radon, "log_radon")}


def overdispersed(_: Path) -> dict[str, Case]:
    """Simulated amounts of about 10,000, with log-normal noise, fitted as Poisson counts."""

    def table(seed: int) -> Case:
        x, z, noise = np.random.default_rng(seed).normal(size=(3, 200))
        y = np.exp(9 + x + 2.5 * noise).round()
        return Case(pd.DataFrame({"x": x, "z": z, "y": y}), "poisson")

    return {f"seed {seed}": table(seed) for seed in range(30)}


GROUPS: dict[str, Callable[[Path], dict[str, Case]]] = {
    "suite": lambda folder: {name: Case(frame) for name, frame in suite_tables(folder).items()},
    "statsmodels": lambda _: {name: Case(frame) for name, frame in unseen_tables().items()},
    "families": trained_families,
    "transfer": unseen_families,
    "wide": wide_tables,
    "hierarchical": hierarchical,
    "overdispersed": overdispersed,
}

"""The real tables that the benchmarks use. None is part of the repository."""

from pathlib import Path

import pandas as pd

from avu.reports.datasets import from_statsmodels, labelled, survey_tables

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

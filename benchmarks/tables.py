"""The real tables that the benchmarks use. None is part of the repository."""

from pathlib import Path

import pandas as pd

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


def _labelled(frame: pd.DataFrame, target: str, positive: pd.Series) -> pd.DataFrame:
    return frame.drop(columns=target).assign(y=positive.astype(int)).reset_index(drop=True)


def suite_tables(folder: Path) -> dict[str, pd.DataFrame]:
    """Whole tables, less their incomplete rows, with a binary target `y`."""
    tables = {}
    for name, target in SUITE.items():
        frame = pd.read_csv(folder / f"{name}.csv", na_values="?").dropna()
        tables[name] = _labelled(frame, target, frame[target] > frame[target].min())
    return tables


def unseen_tables() -> dict[str, pd.DataFrame]:
    """Tables of up to 20 features from installed packages, on which no design choice was made."""
    from statsmodels import datasets

    def load(name: str) -> pd.DataFrame:
        return getattr(datasets, name).load_pandas().data

    vote, affairs, travel, schools = map(load, ("anes96", "fair", "modechoice", "star98"))
    food, insurance = load("engel"), load("randhie")
    return {
        "anes96": _labelled(vote, "vote", vote["vote"] > 0),
        "fair": _labelled(affairs, "affairs", affairs["affairs"] > 0),
        "modechoice": _labelled(travel.drop(columns="individual"), "choice", travel["choice"] > 0),
        "star98": _labelled(
            schools.drop(columns="NBELOW"), "NABOVE", schools["NABOVE"] > schools["NBELOW"]
        ),
        "engel": _labelled(food, "foodexp", food["foodexp"] > food["foodexp"].median()),
        "randhie": _labelled(insurance, "mdvis", insurance["mdvis"] > 0),
    }

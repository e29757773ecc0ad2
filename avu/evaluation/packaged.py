"""Real tables that come inside installed packages."""

import importlib.util
import warnings
from typing import TYPE_CHECKING

from avu.errors import AvuWarning, InputError
from avu.values.extras import install_hint, require_extra

if TYPE_CHECKING:
    import pandas as pd

_IN_SCIKIT_LEARN = ("breast_cancer", "diabetes", "wine", "iris")
NAMES = (*_IN_SCIKIT_LEARN, "doctor_visits", "simulated")


def packaged_table(name: str) -> tuple["pd.DataFrame", str]:
    """The table and its usual target."""
    if name in _IN_SCIKIT_LEARN:
        from sklearn import datasets

        return getattr(datasets, f"load_{name}")(as_frame=True).frame, "target"
    if name == "doctor_visits":
        # Every tenth row of the RAND health insurance experiment.
        return from_statsmodels("randhie").iloc[::10], "mdvis"
    raise InputError(
        f"unknown data set {name!r}; choose from {', '.join(NAMES)}, or give data.path"
    )


def from_statsmodels(name: str) -> "pd.DataFrame":
    require_extra("datasets", "statsmodels", f"the {name} table")
    from statsmodels import datasets

    return getattr(datasets, name).load_pandas().data


def labelled(table: "pd.DataFrame", target: str, positive: "pd.Series") -> "pd.DataFrame":
    """With a last column `y` of two classes in place of the target."""
    return table.drop(columns=target).assign(y=positive.astype(int)).reset_index(drop=True)


def two_class_tables() -> dict[str, "pd.DataFrame"]:
    cancer, diabetes, wine = (packaged_table(name)[0] for name in _IN_SCIKIT_LEARN[:3])
    tables = {
        "breast_cancer": labelled(cancer, "target", cancer["target"] == 1),
        "diabetes": labelled(diabetes, "target", diabetes["target"] > diabetes["target"].median()),
        "wine": labelled(wine, "target", wine["target"] == 1),
    }
    if importlib.util.find_spec("statsmodels"):
        return tables | survey_tables()
    message = f"three more tables need the datasets extra; {install_hint('datasets')}"
    warnings.warn(message, AvuWarning, stacklevel=2)
    return tables


def survey_tables() -> dict[str, "pd.DataFrame"]:
    vote, affairs, travel = map(from_statsmodels, ("anes96", "fair", "modechoice"))
    return {
        "anes96": labelled(vote, "vote", vote["vote"] > 0),
        "fair": labelled(affairs, "affairs", affairs["affairs"] > 0),
        "modechoice": labelled(travel.drop(columns="individual"), "choice", travel["choice"] > 0),
    }

"""Arguments and options that several commands share, and their meaning for the library."""

from collections.abc import Collection
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

import avu

ModelFile = Annotated[Path, Argument(metavar="MODEL", help="A model file from `avu fit`.")]
TableFile = Annotated[Path, Argument(metavar="TABLE", help="A CSV, TSV, Parquet or Excel file.")]
Retained = Annotated[Path, Option(help="The table of exactly the rows that are in the model.")]
Json = Annotated[bool, Option("--json", help="Print the result as JSON.")]
Unlearner = Annotated[
    Path | None, Option(metavar="RUN", help="Use the network of this `avu train` run.")
]
Function = Annotated[
    str | None,
    Option("--model", metavar="FILE.py:NAME", help="The code of your own model. Its file is run."),
]

_LIST = "Column names, separated by commas or with the option repeated."
Target = Annotated[str, Option(help="The column to predict.")]
Id = Annotated[str | None, Option(help="The column that says whose row it is.")]
Model = Annotated[
    str, Option(help="logistic, softmax, linear, poisson, ar1, ar2, ..., or file.py:name.")
]
Observed = Annotated[
    list[str] | None, Option(help="A NumPyro model's likelihood sites. By default, the target.")
]
PriorScale = Annotated[float, Option(help="The prior's standard deviation.")]
Standardize = Annotated[bool, Option(help="Set the prior on standardised columns.")]
Features = Annotated[list[str] | None, Option(help=f"Fit only these. {_LIST}")]
Categorical = Annotated[list[str] | None, Option(help=f"Read these as categories. {_LIST}")]
Offset = Annotated[str | None, Option(help="The log exposure, for poisson.")]
Missing = Annotated[
    str, Option(help="refuse, drop (the row), level (for text) or keep (as NaN, for NumPyro).")
]
Draws = Annotated[
    str | None, Option(help="How many NUTS draws to take, or a .nc or .npz file of your own.")
]
Statistic = Annotated[
    str, Option(help="What to keep of the rows: auto, gaussian, sketch or cubic.")
]
Seed = Annotated[int, Option(help="For NUTS, and for any random folds.")]

_READING = "If a table is ambiguous"
Decimal = Annotated[str | None, Option(help="The decimal mark: . or ,", rich_help_panel=_READING)]
Encoding = Annotated[
    str | None, Option(help="For text not in Unicode or Windows-1252.", rich_help_panel=_READING)
]
Sheet = Annotated[
    str | None, Option(help="The sheet of an Excel workbook.", rich_help_panel=_READING)
]


def listed(given: list[str] | None, known: Collection[str] = ()) -> list[str]:
    """A name that holds a comma is kept whole if it is known."""
    return [
        name.strip()
        for text in given or []
        for name in ([text] if text in known else text.split(","))
    ]


def chosen_model(model: str, observed: list[str] | None) -> Any:
    return avu.from_numpyro(model, listed(observed)) if observed else model


def chosen_draws(draws: str | None) -> Any:
    return int(draws) if draws and draws.isdecimal() else draws

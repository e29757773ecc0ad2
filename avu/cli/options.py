"""Arguments and options that several commands share, and their meaning for the library."""

import functools
import inspect
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass, fields
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

import avu

if TYPE_CHECKING:
    from avu.tables.table import Table

ModelFile = Annotated[Path, Argument(metavar="MODEL", help="A model file from `avu fit`.")]
TableFile = Annotated[Path, Argument(metavar="TABLE", help="A CSV, TSV, Parquet or Excel file.")]
Source = Annotated[Path | None, Option(help="For a mixed model, a table with its groups' rows.")]
Reference = Annotated[str | None, Option(help="Your own, such as a ticket's number, for the log.")]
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
_MODELS = (
    "logistic, probit, softmax, ordinal, linear, student_t, poisson, negative_binomial, gamma, "
    "ar1, ar2, ..., or file.py:name."
)
_hint = functools.partial(Option, rich_help_panel="If a table is ambiguous")


@dataclass
class Reading:
    """The options of every command that reads a table."""

    decimal: Annotated[str | None, _hint(help="The decimal mark: . or ,")] = None
    encoding: Annotated[str | None, _hint(help="For text that is not in Unicode.")] = None
    sheet: Annotated[str | None, _hint(help="The sheet of an Excel workbook.")] = None
    vectors: Annotated[
        list[Path] | None,
        Option(help="An .npy matrix with a row for each of the table's. Repeat it for each table."),
    ] = None

    def _next(self) -> dict[str, Any]:
        """Each table that is read takes the next of the matrices."""
        return dict(vars(self), vectors=self.vectors.pop(0) if self.vectors else None)

    def table(self, path: Path) -> "Table":
        return avu.read_table(path, **self._next())

    def sheets(self, paths: Iterable[Path | None]) -> dict[Path, str | None]:
        """The sheet to read in each of these files. Only some of them need have the named one."""
        sheets: dict[Path, str | None] = dict.fromkeys(filter(None, paths), self.sheet)
        if self.sheet is None or len(sheets) == 1:
            return sheets
        from avu.tables.workbooks import has_sheet  # slow to import

        having = {path: self.sheet for path in sheets if has_sheet(path, self.sheet)}
        return {path: having.get(path) for path in sheets} if having else sheets

    def parts(self, path: Path, **chosen: Any) -> "Iterable[Table]":
        from avu.tables.reading import read_parts  # slow to import

        return read_parts(path, **self._next() | chosen)


@dataclass
class Fitting:
    """The options that `fit` and `cv` share."""

    target: Annotated[str | None, Option(help="The column to predict.")] = None
    formula: Annotated[
        str | None, Option(help="In place of --target and --features: y ~ age * plan")
    ] = None
    id: Annotated[str | None, Option(help="The column that says whose row it is.")] = None
    model: Annotated[str, Option(help=_MODELS)] = "logistic"
    observed: Annotated[
        list[str] | None, Option(help="A NumPyro model's likelihood sites. By default, the target.")
    ] = None
    prior_scale: Annotated[float, Option(help="The prior's standard deviation.")] = 1.0
    intercept_scale: Annotated[
        float | None, Option(help="The same for the intercept: 10, or inf for the mode.")
    ] = None
    standardize: Annotated[
        bool | None, Option(help="Set the prior on standardised columns, as is the default.")
    ] = None
    features: Annotated[list[str] | None, Option(help=f"Fit only these. {_LIST}")] = None
    categorical: Annotated[list[str] | None, Option(help=f"Read these as categories. {_LIST}")] = (
        None
    )
    offset: Annotated[str | None, Option(help="Added to the predictor, as a log exposure is.")] = (
        None
    )
    trials: Annotated[str | None, Option(help="Makes logistic and probit binomial.")] = None
    missing: Annotated[
        str,
        Option(help="refuse, drop (the row), indicator, level (for text) or keep (for NumPyro)."),
    ] = "refuse"
    draws: Annotated[
        str | None, Option(help="How many NUTS draws to take, or a .nc or .npz file of your own.")
    ] = None
    seed: Annotated[int | None, Option(help="For NUTS and folds. A stored model's is secret.")] = (
        None
    )
    statistic: Annotated[
        str, Option(help="What to keep of the rows: auto, gaussian, sketch or cubic.")
    ] = "auto"
    unlearner: Unlearner = None

    def arguments(self, table: "Table") -> dict[str, Any]:
        """As `avu.fit` and `avu.cross_validate` take them."""
        given: dict[str, Any] = dict(vars(self), draws=number_or_name(self.draws))
        for name in ("standardize", "seed"):  # their defaults depend on the other options
            if given[name] is None:
                del given[name]
        if observed := given.pop("observed"):
            given["model"] = avu.from_numpyro(self.model, _listed(observed))
        given["features"] = _listed(self.features, table.columns) or None
        given["categorical"] = _listed(self.categorical, table.columns)
        return given


def ungrouped(command: Callable[..., None]) -> Callable[..., None]:
    """For Typer: a parameter of either class above becomes one option for each field."""
    own = inspect.signature(command).parameters
    groups = {name: p.annotation for name, p in own.items() if p.annotation in (Reading, Fitting)}

    @functools.wraps(command)
    def run(**given: Any) -> None:
        for name, group in groups.items():
            given[name] = group(**{field.name: given.pop(field.name) for field in fields(group)})
        command(**given)

    flat = [
        part.replace(kind=part.KEYWORD_ONLY)
        for name, p in own.items()
        for part in (inspect.signature(groups[name]).parameters.values() if name in groups else [p])
    ]
    vars(run)["__signature__"] = inspect.Signature(flat)
    run.__annotations__ = {p.name: p.annotation for p in flat}
    return run


def number_or_name(text: str | None) -> int | str | None:
    return int(text) if text and text.isdecimal() else text


def _listed(given: list[str] | None, known: Collection[str] = ()) -> list[str]:
    """A name that holds a comma is kept whole if it is known."""
    names = ([text] if text in known else text.split(",") for text in given or [])
    return [name.strip() for some in names for name in some]

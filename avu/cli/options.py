"""Arguments and options that several commands share."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

ModelFile = Annotated[Path, Argument(metavar="MODEL", help="A model file from `avu fit`.")]
TableFile = Annotated[Path, Argument(metavar="TABLE", help="A CSV, TSV, Parquet or Excel file.")]
Retained = Annotated[Path, Option(help="The table of exactly the rows that are in the model.")]
Json = Annotated[bool, Option("--json", help="Print the result as JSON.")]
Unlearner = Annotated[
    Path | None, Option(metavar="RUN", help="Use the network of this `avu train` run.")
]

_READING = "If a table is ambiguous"
Decimal = Annotated[str | None, Option(help="The decimal mark: . or ,", rich_help_panel=_READING)]
Encoding = Annotated[
    str | None, Option(help="For text not in Unicode or Windows-1252.", rich_help_panel=_READING)
]
Sheet = Annotated[
    str | None, Option(help="The sheet of an Excel workbook.", rich_help_panel=_READING)
]

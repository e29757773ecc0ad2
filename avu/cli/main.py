"""The `avu` command. Exit status: 0 done, 2 bad input, 3 a tolerance or a verification not met."""

import atexit
import gc
import io
import os
import sys
import warnings
from pathlib import Path
from typing import Annotated, Any

import typer

from avu.cli import changing, inspecting, research
from avu.cli import inspecting as validating
from avu.errors import AvuError, AvuWarning, ToleranceError, VerificationError
from avu.version import __version__

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False)
for _command in (changing.fit, changing.forget, changing.refit):
    app.command(rich_help_panel="Change a model")(_command)
for _reader in (
    inspecting.show,
    inspecting.predict,
    inspecting.certify,
    inspecting.export,
    inspecting.verify,
    inspecting.log,
):
    app.command(rich_help_panel="Read a model")(_reader)
for _validator in (validating.cv, validating.compare):
    app.command(rich_help_panel="Cross-validate")(_validator)
for _job in (research.train, research.evaluate):
    app.command(
        rich_help_panel="Research",
        add_help_option=False,
        context_settings={"allow_extra_args": True, "ignore_unknown_options": True},
    )(_job)
for _summary in (research.gather, research.results):
    app.command(rich_help_panel="Research")(_summary)


def _print_version(wanted: bool) -> None:
    if wanted:
        print(__version__)
        raise typer.Exit


@app.callback()
def _root(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Print the version.")
    ] = False,
) -> None:
    """Remove rows from a fitted Bayesian model, and say how far it is from retraining."""


def main() -> None:
    _cache_compiled_code()
    _collect_rarely()
    if isinstance(sys.stdout, io.TextIOWrapper):  # a name may not fit the terminal's encoding
        sys.stdout.reconfigure(errors="backslashreplace")
    with warnings.catch_warnings():
        warnings.simplefilter("default", AvuWarning)
        warnings.showwarning = _show_warning
        try:
            app(prog_name="avu")
        except (AvuError, OSError) as error:
            print(f"error: {error}", file=sys.stderr)
            raise SystemExit(
                3 if isinstance(error, ToleranceError | VerificationError) else 2
            ) from error


def _show_warning(message: Any, *_: Any, **__: Any) -> None:
    print(f"warning: {message}", file=sys.stderr)


def _collect_rarely() -> None:
    """Importing and tracing make millions of objects, which are slow to search for cycles."""
    gc.set_threshold(200_000)
    atexit.register(gc.freeze)


def _cache_compiled_code() -> None:
    """The cache holds programs for array shapes. Data enter them as arguments, and are not kept."""
    home = os.environ.get("XDG_CACHE_HOME") or Path("~/.cache").expanduser()
    os.environ.setdefault("JAX_COMPILATION_CACHE_DIR", str(Path(home) / "avu"))
    os.environ.setdefault("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0")
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")  # XLA logs every load from the cache

"""Runs of earlier releases trained a network for the mode. They still open, and it is not used."""

from contextlib import suppress
from pathlib import Path

import yaml

from avu.core.archive import read_archive
from avu.core.errors import InputError, warn


def warn_of_unused_network(run: Path) -> None:
    warn(
        f"a model at its mode no longer uses a network, so none is trained in {run} or read from "
        "it; the closed form (cubic) serves instead"
    )


def pass_over_network(run: Path) -> None:
    """Accepts a run that was given as the unlearner of a model at its mode, with one warning.

    Args:
        run: A folder from `experiment=wide`, finished or not, or its weights file.

    Raises:
        InputError: If it is anything else.
    """
    if not _is_wide_run(run):
        try:
            read_archive(run / "weights.npz" if run.is_dir() else run, "correction", 1)
        except InputError as error:
            message = f"a model at its mode uses no network, so leave out the unlearner ({error})"
            raise InputError(message) from error
    warn_of_unused_network(run)


def _is_wide_run(run: Path) -> bool:
    with suppress(OSError, yaml.YAMLError, KeyError, TypeError, ValueError):
        config = yaml.safe_load((run / "config.yaml").read_text(encoding="utf-8"))
        return bool(config["recipe"]["name"] == "wide")
    return False

"""A result as the JSON that `avu cv --json` prints and `avu compare` reads."""

import json
from pathlib import Path
from typing import Any

import pandas as pd

from avu.crossval.result import CrossValidation
from avu.errors import InputError

_VERSION = 1


def to_record(result: CrossValidation) -> dict[str, Any]:
    folds = result.folds
    return {
        "format_version": _VERSION,
        "kind": result.kind,
        "elpd": result.elpd,
        "se": result.se,
        "n_refits": result.n_refits,
        "n_failed": result.n_failed,
        "n_draws": result.n_draws,
        "fingerprint": result.fingerprint,
        "labels": folds.index.tolist(),
        "pointwise": result.pointwise.tolist(),
        **{name: folds[name].tolist() for name in folds.columns if name != "elpd"},
    }


def read_record(path: Path) -> CrossValidation:
    """Enough of a result to compare it."""
    try:
        record = json.loads(path.read_bytes())
        if record["format_version"] > _VERSION:
            raise InputError(f"{path} is from a newer version of avu; upgrade avu")
        folds = pd.DataFrame(
            {"elpd": record["pointwise"], "passed": record["passed"], "method": record["method"]},
            record["labels"],
        ).astype({"elpd": float, "passed": bool})
        return CrossValidation(
            record["kind"], folds, record["n_draws"], record["n_refits"], record["fingerprint"]
        )
    except InputError:
        raise
    except (KeyError, TypeError, ValueError) as error:
        raise InputError(f"{path} is not the output of `avu cv --json`") from error

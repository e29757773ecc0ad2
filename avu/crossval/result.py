"""The result of cross-validation, its form as JSON, and the comparison of several results."""

import json
import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from avu.core.arrays import PerRow
from avu.core.averages import pareto_limit
from avu.core.errors import InputError, warn
from avu.reports.report import Line, Plot

# The version of the record that `avu cv --json` prints, and its keys that describe the whole.
_VERSION = 1
_SUMMARY = (
    "kind", "elpd", "se", "n_refits", "n_failed", "n_draws", "fingerprint", "likelihood", "quantity"
)  # fmt: skip
# The quantity of a model that scores its target and nothing else.
TARGET = "target"


class Scored(NamedTuple):
    """What a likelihood is a density of.

    Attributes:
        quantity: `TARGET`, or a hash of the observed values if some are not the target.
        log_jacobians: What to add to each row's log density to put it in the target's own units.
    """

    quantity: str
    log_jacobians: PerRow


@dataclass(frozen=True, eq=False)
class CrossValidation:
    """The result of `cross_validate`: a table of folds, which `elpd`, `se` and `n_failed` sum up.

    Attributes:
        kind: "leave-one-out", "leave-group-out", "K-fold" or "leave-future-out".
        folds: A line for each fold, in input order under the user's labels. Its columns are below.
        n_draws: How many draws the full posterior has.
        n_refits: How many times the posterior was sampled afresh for a fold.
        fingerprint: Equal for two results if they predict the same values from the same rows.
        likelihood: "discrete", "continuous", "continuous and discrete", or None if not known.
        quantity: What the densities are of: "target", a hash of the values if a NumPyro function
            observes any others, or None if not known.

    Columns:
        elpd, mc_error: log p(the fold's rows | the rest), and its Monte Carlo standard error.
        method: How it was found: "importance", "unlearned", "refined" or "refit".
        passed, reason: Whether its diagnostics pass, and if not, why. A NaN never passes.
        pareto_k, effective_draws: Of the weights used. k is -1 if they agree to within 5%.
        pareto_k_before: k for plain importance sampling, without unlearning.
        n_rows: The fold's size.
        influence: The mean log likelihood of its rows under the full posterior, less `elpd`.
        p: The log of their mean likelihood there, less `elpd`. Its sum is the effective number
            of parameters.
    """

    kind: str
    folds: pd.DataFrame = field(repr=False)
    n_draws: int
    n_refits: int
    fingerprint: str = field(repr=False)
    likelihood: str | None = None
    quantity: str | None = None

    def __repr__(self) -> str:
        counts = self.folds["method"].value_counts()
        methods = ", ".join(f"{n} {name}" for name, n in counts.items())
        return (
            f"<avu {self.kind}: elpd {self.elpd:.2f}, se {self.se:.2f}, {len(self.folds)} folds "
            f"({methods}), {self.n_failed} failed>"
        )

    @property
    def elpd(self) -> float:
        """The expected log predictive density, summed over all folds, failed ones included."""
        return float(self.pointwise.to_numpy().sum())

    @property
    def se(self) -> float:
        """The standard error of `elpd`, from the spread of the folds, taken as independent."""
        return _error_of_sum(self.pointwise.to_numpy())

    @property
    def pointwise(self) -> pd.Series:
        """Each fold's log predictive density, by its label."""
        return self.folds["elpd"]

    @property
    def pareto_k(self) -> pd.Series:
        """The Pareto k of each fold's importance weights, by its label."""
        return self.folds["pareto_k"]

    @property
    def n_failed(self) -> int:
        """The number of folds whose diagnostics do not pass."""
        return int((~self.folds["passed"]).sum())

    def influential(self, count: int = 10) -> pd.DataFrame:
        """Returns the lines of `folds` for the folds that affect the posterior most.

        A fold's `influence` is KL(the posterior with it || the posterior without it). When the
        future is left out, it says only how much better the full fit predicts the fold's rows.

        Args:
            count: How many lines to return, the largest first. Any NaN comes before them all.
        """
        return self.folds.sort_values("influence", ascending=False, na_position="first").head(count)

    def to_arviz(self) -> Any:
        """Converts the result to an `ELPDData`, for ArviZ's `compare` and its plots.

        Each fold is one observation.
        """
        import xarray
        from arviz_stats import utils

        labels = self.folds.index
        coordinates = {"fold": labels.to_numpy() if labels.is_unique else np.arange(len(labels))}
        fields = {
            "elpd": self.elpd,
            "se": self.se,
            "p": float(self.folds["p"].to_numpy().sum()),
            "n_samples": self.n_draws,
            "n_data_points": len(labels),
            "scale": "log",
            "warning": self.n_failed > 0,
            "good_k": pareto_limit(self.n_draws),
            "elpd_i": xarray.DataArray(self.pointwise.to_numpy(), coordinates, "fold"),
            "pareto_k": xarray.DataArray(self.pareto_k.to_numpy(), coordinates, "fold"),
        }
        if hasattr(utils, "ELPDDataLOO"):  # since arviz-stats 1
            return utils.ELPDDataLOO(**fields)
        return utils.ELPDData(kind="loo", **fields)  # type: ignore[arg-type, unused-ignore]

    def save_plot(self, path: str | os.PathLike[str]) -> None:
        """Plots each fold's Pareto k, before and after unlearning, to a file.

        Args:
            path: Its suffix chooses among PNG, SVG and PDF.

        Raises:
            InputError: If the file cannot be written.
        """
        from avu.reports.plots import save_plot

        places, limit = list(map(float, range(len(self.folds)))), pareto_limit(self.n_draws)
        lines = [
            Line("none (plain PSIS)", places, self.folds["pareto_k_before"].tolist(), "x"),
            Line("avu", places, self.pareto_k.tolist(), "."),
            Line(f"{limit:.2g}", None, [limit]),
        ]
        try:
            save_plot(Path(path), Plot("", "fold, in input order", "Pareto k", lines))
        except (OSError, ValueError) as error:
            raise InputError(f"cannot write {path} ({error})") from error


def compare(results: Mapping[str, CrossValidation]) -> pd.DataFrame:
    """Ranks models by their expected log predictive density.

    It warns if some likelihoods are discrete and others continuous, since a density depends on the
    target's units and a probability does not.

    Args:
        results: Two or more results of `cross_validate` by name, on the same folds and targets.

    Returns:
        A line for each, best first: `elpd`, `se`, its paired `difference` from the best,
        `difference_se` and `n_failed`.

    Raises:
        InputError: If there are fewer than two results, or they differ in their folds, their
            targets or the quantity that they observe.
    """
    if not isinstance(results, Mapping) or len(results) < 2:
        raise InputError("compare needs a dictionary of two or more named results")
    first, *_ = results
    for name, result in results.items():
        if not isinstance(result, CrossValidation):
            raise InputError(f"{name!r} is not a result of cross_validate")
        if result.fingerprint != results[first].fingerprint:
            raise InputError(
                f"{name!r} and {first!r} have different folds or targets; use the same rows in "
                "the same order, with the same group, folds and seed"
            )
    quantities = {result.quantity: name for name, result in results.items() if result.quantity}
    if len(quantities) > 1:
        one, other, *_ = quantities.values()
        raise InputError(
            f"{one!r} and {other!r} observe different quantities, so their densities cannot be "
            "ranked; give each function's observed sites the same columns, as they are"
        )
    kinds = {result.likelihood: name for name, result in results.items() if result.likelihood}
    if len(kinds) > 1:
        warn(
            f"the likelihood is {', but '.join(f'{k} in {name!r}' for k, name in kinds.items())}. "
            "A density depends on the target's units and a probability does not, so this ranking "
            "may mean nothing; compare models of one kind"
        )
    totals = {name: {"elpd": result.elpd, "se": result.se} for name, result in results.items()}
    table = pd.DataFrame(totals).T.sort_values("elpd", ascending=False)
    best = results[table.index[0]].pointwise.to_numpy()
    gaps = [results[name].pointwise.to_numpy() - best for name in table.index]
    table["difference"] = [gap.sum() for gap in gaps]
    table["difference_se"] = [_error_of_sum(gap) for gap in gaps]
    table["n_failed"] = [results[name].n_failed for name in table.index]
    return table


def _error_of_sum(values: PerRow) -> float:
    return float(np.sqrt(len(values) * np.var(values, ddof=1)))


def to_record(result: CrossValidation) -> dict[str, Any]:
    """Returns a result as the dictionary that `avu cv --json` prints."""
    folds = result.folds
    return {
        "format_version": _VERSION,
        **{name: getattr(result, name) for name in _SUMMARY},
        "labels": folds.index.tolist(),
        "pointwise": result.pointwise.tolist(),
        **{name: folds[name].tolist() for name in folds.columns if name != "elpd"},
    }


def read_record(path: Path) -> CrossValidation:
    """Reads enough of a result to compare it, from a file of the output of `avu cv --json`.

    Its `folds` has only the columns `elpd`, `passed` and `method`.

    Raises:
        InputError: If the file holds something else, or comes from a newer version of avu.
    """
    try:
        record = json.loads(path.read_bytes())
        if record["format_version"] > _VERSION:
            raise InputError(f"{path} is from a newer version of avu; upgrade avu")
        data = {"elpd": record["pointwise"], "passed": record["passed"], "method": record["method"]}
        folds = pd.DataFrame(data, record["labels"]).astype({"elpd": float, "passed": bool})
        rest = record["n_draws"], record["n_refits"], record["fingerprint"]
        later = record.get("likelihood"), record.get("quantity")
        return CrossValidation(record["kind"], folds, *rest, *later)
    except InputError:
        raise
    except (KeyError, TypeError, ValueError) as error:
        raise InputError(f"{path} is not the output of `avu cv --json`") from error

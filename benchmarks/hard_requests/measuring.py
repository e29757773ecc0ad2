"""Serving the trials, and comparing each result with a refit."""

import warnings
import zlib
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

import avu
from benchmarks.accuracy import kl
from benchmarks.hard_requests.models import SUBJECTS, fitted
from benchmarks.hard_requests.requests import KINDS, Trial

# In nats: below the first a KL is mostly rounding, and from the second on it matters.
NEGLIGIBLE, NOTICEABLE = 1e-6, 0.01
# Two runs of a sampler differ by their noise floor, give or take. More than this many is an error.
_FLOORS = 3.0


class Result(NamedTuple):
    """One request. A KL is infinite where there is no result, and NaN where it was not needed.

    Attributes:
        refused: Whether the default settings refused it.
        kl, estimate: Of the default update, which is forced through if it was refused.
        cubic: The KL of a `cubic` step in its place, if it was refused.
        nothing: The KL of the model as it was before the trial's first erasure.
    """

    refused: bool
    kl: float
    estimate: float
    cubic: float = np.nan
    nothing: float = np.nan


def true_kl(model: avu.FittedModel | None, rows: pd.DataFrame, options: dict[str, Any]) -> float:
    """To a refit on `rows`. At the mode it is the error of the point."""
    if model is None:
        return np.inf
    if learner := options.get("learner"):
        found = model.certify(rows)
        floor = found.certificates[0].terms["noise_floor"] if learner == "nuts" else 0.0
        return max(found.kl - _FLOORS * floor, 0.0)
    refit = model.copy()
    refit.refit(rows)
    if refit.posterior.names != model.posterior.names:  # it has dropped a NumPyro group's spares
        return model.certify(rows).kl
    return kl(model.posterior, refit.posterior)


def _after(
    call: Callable[..., Any], model: avu.FittedModel, *arguments: Any, **options: Any
) -> avu.FittedModel | None:
    with suppress(avu.ToleranceError):
        call(model := model.copy(), *arguments, **options)
        return model
    return None


def served(trial: Trial, options: dict[str, Any]) -> Iterator[Result]:
    """A result for each row that is learnt and each request, up to the first that is refused."""
    model, rows = fitted(trial.table, options), trial.table
    learnt = [] if trial.learnt is None else [trial.learnt.loc[[i]] for i in trial.learnt.index]
    start, before = model, rows
    for i, part in enumerate(learnt + trial.requests):
        learns = i < len(learnt)
        call = avu.FittedModel.learn if learns else avu.FittedModel.forget
        rows = pd.concat([rows, part]) if learns else rows.drop(part.index)
        if (new := _after(call, model, part)) is None:
            forced, cubic = _after(call, model, part, tolerance=np.inf), None
            with suppress(avu.InputError):  # the model keeps no third derivative
                cubic = _after(call, model, part, "cubic")
            estimate = forced.kl_estimate if forced else np.inf
            yield Result(
                True, true_kl(forced, rows, options), estimate, true_kl(cubic, rows, options)
            )
            return
        model, result = new, Result(False, true_kl(new, rows, options), new.kl_estimate)
        if learns:
            start, before = model, rows
        elif result.kl > NOTICEABLE:
            unchanged = _after(call, start, before.drop(rows.index), "none")
            result = result._replace(nothing=true_kl(unchanged, rows, options))
        yield result


def simulated_trials(name: str, rounds: float, seed: int) -> Iterator[tuple[str, Trial]]:
    subject = SUBJECTS[name]
    for label, kind in KINDS.items():
        for i in range(round(rounds * kind.count * subject.share) * kind.suits(subject)):
            rng = np.random.default_rng([seed, zlib.crc32(f"{name}, {label}".encode()), i])
            yield label, kind.draw(rng, subject)


def measured(
    name: str, options: dict[str, Any], trials: Iterator[tuple[str, Trial]]
) -> pd.DataFrame:
    """A line for each request. Where the fit or a refit fails, `refused` is missing."""
    lines: list[dict[str, Any]] = []
    with warnings.catch_warnings(action="ignore"):  # scikit-learn's too
        for number, (kind, trial) in enumerate(trials):
            place = {"model": name, "kind": kind, "trial": number}
            try:
                for result in served(trial, options):
                    lines.append(place | result._asdict())
            except avu.ConvergenceError:
                lines.append(place)
    return pd.DataFrame(lines)


def figures(results: pd.DataFrame) -> dict[str, float]:
    """What the estimate and the default tolerance are judged by."""
    results = results.dropna(subset="refused").astype({"refused": bool})
    committed = results[~results["refused"]]
    counted = committed[committed["kl"] > NEGLIGIBLE]
    large = committed[committed["kl"] > NOTICEABLE]
    within_reach = results[np.fmin(results["kl"], results["cubic"]) < 0.1]
    return {
        "requests": len(results),
        "refused": results["refused"].mean(),
        "estimate too low": (counted["estimate"] < counted["kl"]).mean(),
        "far too low": (large["kl"] > 3 * large["estimate"]).sum(),
        "wrong result": ((large["kl"] > 1) | (large["kl"] > large["nothing"])).sum(),
        "estimate / KL": (counted["estimate"] / counted["kl"]).median(),
        "refused needlessly": within_reach["refused"].mean(),
    }

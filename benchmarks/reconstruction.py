"""Tries to read an erased row back from each kind of stored model, through its file.

The attacker has the file, its log and the remaining rows, and 100 guesses of the erased row's own
kind. The controls are the same request without its noise, and a refit.
"""

import argparse
import json
import tempfile
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any
from unittest import mock

import jax
import numpy as np
import pandas as pd
from tabulate import tabulate

import avu
from avu.reports.report import Recovery
from avu.research.evaluation.reconstruction import N_GUESSES, SIZES, Guess, View, recovery
from avu.store import requests
from avu.store.escalation import Candidate
from avu.store.in_blocks import InBlocks
from benchmarks.hard_requests.models import RARE, SUBJECTS, Subject, fitted
from benchmarks.hard_requests.requests import by_influence

KINDS = ("random", "influential", "rare")
_ROWS, _RARE_ROWS = 900, 5


@contextmanager
def without_noise() -> Iterator[None]:
    """No setting turns the noise off, but an attacker can run any code."""
    with (
        mock.patch.object(Candidate, "masked", lambda candidate, *_: candidate),
        mock.patch.object(requests, "with_secret_heading", lambda accumulated, _: accumulated),
    ):
        yield


def population(subject: Subject, kind: str, seed: int) -> tuple[pd.DataFrame, ...]:
    """The remaining rows, the guesses, and the other rows that a larger request takes from."""
    table = subject.table(np.random.default_rng(seed), _RARE_ROWS + N_GUESSES, n_rows=4000)
    rare, common = table[table["plan"] == RARE], table[table["plan"] != RARE]
    rest, pool = pd.concat([rare[:_RARE_ROWS], common[:_ROWS]]), common[_ROWS:]
    guesses = {
        "random": pool[:N_GUESSES],
        "influential": by_influence(pool)[: len(pool) // 20].sample(N_GUESSES, random_state=seed),
        "rare": rare[_RARE_ROWS:],
    }[kind]
    return rest, guesses, pool.drop(guesses.index, errors="ignore")


class Game:
    """One model's attacks, on the files that `save` writes."""

    def __init__(self, rest: pd.DataFrame, options: dict[str, Any], folder: Path):
        self.rest, self.options, self.path = rest, options, folder / "model.avu"
        refit = self.fitted(rest[:0])
        self.refit, _ = self.stored(refit)
        covariance = self.refit.get("covariance")
        self.precision = (
            self.refit["precision"] if covariance is None else np.linalg.inv(covariance)
        )
        self.width = refit._ledger.snapshot.preprocessor.n_columns
        self.of_refit, self.raw = self.view(refit), refit._ledger.snapshot.preprocessor

    def fitted(self, rows: pd.DataFrame) -> avu.FittedModel:
        return fitted(pd.concat([self.rest, rows]), self.options)

    def stored(self, model: avu.FittedModel) -> tuple[dict[str, Any], list[float]]:
        model.save(self.path, overwrite=True)
        with np.load(self.path) as file:
            arrays = {name: file[name] for name in file if name not in ("rows", "order")}
        header = json.loads(arrays.pop("__header__").tobytes())
        if "slices" in arrays:
            arrays["slices"] = arrays["slices"] * arrays.pop("scale")
        if "inverse" in arrays:
            curvature, _ = model._ledger.snapshot.state.curvature, arrays.pop("inverse")
            arrays["mean"] = curvature.head.coefficients(arrays["mean"]).ravel()
            arrays["covariance"] = curvature.inverse.dense()
        if "blocks" in arrays:
            del arrays["blocks"]
            arrays["covariance"] = model.posterior.covariance + 1e-9 * np.eye(arrays["mean"].size)
        if "draws" in arrays:  # two runs of a sampler can be compared only by their moments
            arrays["draws"] = arrays["draws"].mean((0, 1))
        logged = [header["receipts"][-1].get(key, 0.0) for key in ("kl_estimate", "kl_bound")]
        return arrays, jax.tree.leaves([header["accumulated"], header.get("proof"), logged])

    def view(self, model: avu.FittedModel) -> View:
        arrays, numbers = self.stored(model)
        return View.of(arrays, self.refit, numbers, self.precision, self.width)

    def erased(self, rows: pd.DataFrame) -> tuple[np.ndarray, dict[str, list[View]]]:
        """The step, and under each mechanism the model twice, with different secrets."""
        before, views = self.fitted(rows), {"retrain": [self.of_refit] * 2}
        for name, context in {"masked": nullcontext, "unmasked": without_noise}.items():
            models = [before.copy(), before.copy()]
            with context():
                for model in models:
                    model.forget(rows, tolerance=np.inf)
            views[name] = list(map(self.view, models))
        # The old point, in the coordinates that the remaining rows have.
        old, new = before._ledger.snapshot, models[0]._ledger.snapshot
        if isinstance(new, InBlocks):
            step = new.state.mean - old.state.mean
        elif "covariance" in self.refit:
            step = new.state.curvature.head.coefficients(new.state.mean - old.state.mean).ravel()
        else:
            matrix, shift = new.preprocessor.model.reparametrisation(new.preprocessor.scaling)
            step = new.state.mean - matrix @ old.preprocessor.to_raw(old.state.mean) - shift
        return step @ np.linalg.cholesky(self.precision), views


def attacked(
    subject: Subject, kind: str, sizes: list[int], trials: int, seed: int
) -> Iterator[tuple[int, str, Recovery]]:
    """For each size of request, the result against the model and against both controls."""
    rest, guessed, others = population(subject, kind, seed)
    rng, options = np.random.default_rng(seed), subject.options
    with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings(action="ignore"):
        game = Game(rest, options, Path(folder))
        rows = [guessed[i : i + 1] for i in range(len(guessed))]
        singles = list(map(game.erased, rows))
        features = game.raw.design(game.raw.schema.encode_features(avu.read_table(guessed), None)).x
        for size in sizes:
            larger = (pd.concat([row, others.sample(size - 1, random_state=rng)]) for row in rows)
            played = singles if size == 1 else [game.erased(next(larger)) for _ in range(trials)]
            for name in ("masked", "unmasked", "retrain"):
                guesses = [
                    Guess(row, step, views["unmasked"][0], views[name][1])
                    for row, (step, views) in zip(features, singles, strict=True)
                ]
                seen = [(i, views[name][0]) for i, (_, views) in enumerate(played)]
                yield size, name, recovery(seen, guesses, size)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="*", default=list(SUBJECTS), help="names of models")
    parser.add_argument("--kinds", nargs="*", default=KINDS)
    parser.add_argument("--sizes", nargs="*", type=int, default=SIZES)
    parser.add_argument("--trials", type=int, default=40, help="for more than one row")
    parser.add_argument("--seed", type=int, default=0)
    options, lines = parser.parse_args(), dict[tuple[str, str, int], dict[str, str]]()
    for name in options.only:
        for kind in options.kinds:
            found = attacked(SUBJECTS[name], kind, options.sizes, options.trials, options.seed)
            for size, mechanism, result in found:
                attacker = max(result["picked"], key=result["picked"].__getitem__)
                line = lines.setdefault((name, kind, size), {})
                line[f"{mechanism}: picked"] = f"{result['picked'][attacker]:.0%} ({attacker})"
                line[f"{mechanism}: cosine"] = "{cosine:.2f} ({cosine_by_chance:.2f})".format(
                    **result
                )
    rows = [{"model": a, "rows": b, "erased": c, **line} for (a, b, c), line in lines.items()]
    print(tabulate(rows, "keys", "github"))
    print("Each rate is the best attacker's. Beside each cosine is what chance gives.")


if __name__ == "__main__":
    main()

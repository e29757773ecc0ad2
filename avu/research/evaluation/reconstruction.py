"""Attacks that try to read an erased row back from what is stored.

The attacker has the stored model, its log and the remaining rows, but none of the erased rows. They
hold some guesses at one of those, of which one is right, and they replay its erasure for each.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple, cast

import jax
import numpy as np
from numpy.random import Generator
from scipy.stats import binom

from avu.core.arrays import Matrix, Positions, Status, Vector, Vectors
from avu.core.errors import ConvergenceError
from avu.core.noise import Secret
from avu.reports.report import Attack, Audit, Recovery
from avu.research.evaluation.audits import MIN_ROWS, AuditSetup, concluded, powerless
from avu.research.evaluation.outcomes import serve
from avu.statistics.estimate import AccumulatedError
from avu.statistics.state import State, holds_mean
from avu.unlearners import residue
from avu.unlearners.masking import with_secret_heading
from avu.unlearners.policy import Policy

SIZES, N_GUESSES = (1, 3, 10, 30), 100
# A row is hidden if the best attacker picks it so many times more often than chance at most, and
# recovers a direction whose cosine with it is within so much of chance.
_MOST_ADVANTAGE, _MOST_COSINE = 20.0, 0.15
_LEVEL, _TRIALS, _TINY = 0.99, 24, 1e-300


class View(NamedTuple):
    """What the attacker sees of one stored model.

    Attributes:
        residue: Each stored array less a refit's, whitened and flattened.
        numbers: The figures in its header and its log.
        vectors: Every stored vector that is as long as a row.
    """

    residue: Mapping[str, np.ndarray]
    numbers: np.ndarray
    vectors: Vectors

    @classmethod
    def of(
        cls,
        arrays: Mapping[str, Any],
        refit: Mapping[str, Any],
        numbers: Sequence[float],
        precision: Matrix,
        width: int,
    ) -> "View":
        """Builds the attacker's view of a stored model.

        Args:
            arrays, refit: The stored model's arrays, and those of a refit, by name.
            numbers: The figures in the model's header and log.
            precision: The refit's, which whitens the differences.
            width: The length of a row.
        """
        factor, parts = np.linalg.cholesky(precision), {}
        for name, array in arrays.items():
            part = np.asarray(array, float) - refit[name]
            # Points and covariances are whitened by the factor, and derivatives by its inverse.
            by = factor if name in ("mean", "covariance", "draws") else np.linalg.inv(factor).T
            for axis in np.flatnonzero(np.equal(part.shape, len(factor))):
                part = np.moveaxis(np.tensordot(part, by, (axis, 0)), -1, axis)
            parts[name] = part.ravel()
        rows = [own.reshape(-1, width) for own in arrays.values() if np.shape(own)[-1:] == (width,)]
        vectors = np.concatenate([np.zeros((1, width)), *rows])
        return cls(parts, np.log(np.abs(numbers).clip(_TINY, 1 / _TINY)), vectors)


class Guess(NamedTuple):
    """One guess at an erased row.

    Attributes:
        row: Its features.
        step: The whitened move that erasing it causes, which is a multiple of the whitened row.
        replay: What its erasure leaves when no noise is added.
        stored: What it leaves under the mechanism that is attacked, with other secrets.
    """

    row: Vector
    step: Vector
    replay: View
    stored: View


def recovery(seen: Sequence[tuple[int, View]], guesses: Sequence[Guess], size: int) -> Recovery:
    """Plays every attacker.

    Args:
        seen: For each trial, which guess is right, and the model after the request.
        guesses: The attacker's.
        size: How many rows each request erased, the right guess among them.

    Returns:
        How often each attacker picks the right guess, and how well the row can be recovered.
    """
    right = np.array([number for number, _ in seen])
    scores = [_scores(view, guesses, size) for _, view in seen]
    # Ties share the credit, as a random choice among them would.
    picked = {}
    for name in scores[0]:
        table = np.array([each[name] for each in scores])
        best = table >= table.max(1, keepdims=True)
        picked[name] = float((best[np.arange(len(right)), right] / best.sum(1)).mean())
    cosine, chance = _cosines(seen, guesses)
    return {"picked": picked, "trials": len(seen), "cosine": cosine, "cosine_by_chance": chance}


def _scores(view: View, guesses: Sequence[Guess], size: int) -> dict[str, np.ndarray]:
    """Returns each attacker's score for each guess, where the highest is the one that it picks.

    For a single erased row, with r an array's residue, r_g that of replaying guess g, and k the
    array's number of distinct entries, the `residue` attacker has the profile log likelihood

        - sum over arrays of (k / 2) log(|r - r_g|^2 / |r|^2).

    For a larger request it correlates r with r_g. `file` looks for the row among the stored
    vectors, `log` compares the logged figures, and `all` joins the residue with those.
    """
    fit = match = energy = np.zeros(len(guesses))
    for name, seen in view.residue.items():
        replays = np.array([guess.replay.residue[name] for guess in guesses])
        # A symmetric array repeats its entries, and a structural zero says nothing.
        count, scale = len(np.unique(np.abs(replays[0]).astype(np.float32))), seen @ seen + _TINY
        fit = fit - count / 2 * np.log(np.square(seen - replays).sum(1) / scale + _TINY)
        match = match + count * (replays @ seen) / scale
        energy = energy + count * np.square(replays).sum(1) / scale
    # The other rows of a larger request are unknown, so a guess can only be correlated with it.
    residue = fit if size == 1 else match / np.sqrt(energy + _TINY)

    numbers = np.array([guess.stored.numbers for guess in guesses])
    spreads = np.array([_level_of(guess.stored) for guess in guesses])
    gaps = np.hstack([numbers - view.numbers, spreads - _level_of(view)])
    squares = np.square(gaps / (np.hstack([numbers, spreads]).std(0) + 1e-9))
    log, near = -np.log(squares + 1e-24).sum(1) / 2, -squares.mean(1)

    rows = _units(np.array([guess.row for guess in guesses]))
    file = np.abs(rows @ _units(view.vectors).T).max(1)
    return {"file": file, "residue": residue, "log": log, "all": residue + near * (size == 1)}


def _level_of(view: View) -> np.ndarray:
    """The size of the noise is no secret either."""
    return np.log([part @ part + _TINY for part in view.residue.values()])


def _cosines(seen: Sequence[tuple[int, View]], guesses: Sequence[Guess]) -> tuple[float, float]:
    """The attacker regresses the step on the residue over the wrong guesses, and applies that.

    Chance is what the same result scores against the other guesses.
    """
    steps, found = _units(np.array([guess.step for guess in guesses])), []
    for right, view in seen:
        others = np.arange(len(guesses)) != right
        gram, products = np.zeros((len(guesses),) * 2), np.zeros(len(guesses))
        for name in guesses[0].replay.residue:
            replays = np.array([guess.replay.residue[name] for guess in guesses])
            weight = len(replays[0]) / (view.residue[name] @ view.residue[name] + _TINY)
            gram += weight * replays @ replays.T
            products += weight * replays @ view.residue[name]
        gram = gram[others][:, others]
        ridge = (1e-3 * gram.trace() / len(gram) + _TINY) * np.eye(len(gram))
        recovered = np.linalg.solve(gram + ridge, products[others]) @ steps[others]
        cosines = np.abs(steps @ _units(recovered))
        found.append((cosines[right], np.median(cosines[others])))
    cosine, chance = np.median(found, 0)
    return float(cosine), float(chance)


def _units(vectors: Vectors) -> np.ndarray:
    return vectors / (np.linalg.norm(vectors, axis=-1, keepdims=True) + _TINY)


def is_caught(found: Recovery, n_guesses: int) -> bool:
    """Returns whether an attacker beats what a hidden row allows, by more than luck explains.

    Args:
        found: The attackers' results.
        n_guesses: How many guesses they chose from.
    """
    allowed = min(_MOST_ADVANTAGE / n_guesses, 0.5)
    lucky = binom.ppf(_LEVEL, found["trials"], allowed) / found["trials"]
    margin = _MOST_COSINE + 0.7 / found["trials"] ** 0.5
    picked_out = max(found["picked"].values()) > lucky
    return picked_out or found["cosine"] > found["cosine_by_chance"] + margin


def reconstruction_audit(setup: AuditSetup, rng: Generator) -> Audit:
    """Attacks the run's own method, with the noise that a stored model would add.

    There are two controls. The same update without noise must be caught, and a refit must pass.

    Args:
        setup: The table, and the methods of which `avu` is attacked.
        rng: Chooses the guesses and the secrets.

    Returns:
        A verdict for the method and for each control, with the results for each size of request.
    """
    method, rung = setup.methods["avu"]
    if setup.n_rows < 2 * MIN_ROWS or not holds_mean(rung):
        return powerless(f"it needs {2 * MIN_ROWS} rows, and a statistic that holds the mean")
    policy = method if isinstance(method, Policy) else Policy(method.name, cast(Any, method))
    try:
        game = _Game(setup, policy, rung, rng)
        found = game.play()
    except ConvergenceError as failure:
        return powerless(failure)
    n_guesses, methods = len(game.guessed), dict[str, Attack]()
    for name, by_size in found.items():
        caught = any(is_caught(each, n_guesses) for each in by_size.values())
        methods[name] = {"verdict": "caught" if caught else "passed", "by_size": by_size}
    verdicts = [methods[name]["verdict"] for name in ("unmasked", "retrain")]
    doubt = "it cannot tell an update without noise from a refit"
    return concluded(methods, verdicts == ["caught", "passed"], doubt, guesses=n_guesses)


class _Game:
    """Some rows are set aside as the guesses, and some as the others in a larger request."""

    def __init__(self, setup: AuditSetup, policy: Policy, rung: str, rng: Generator):
        self.setup, self.policy, self.rung, self.rng = setup, policy, rung, rng
        count = min(N_GUESSES, setup.n_rows // 4)
        self.aside = rng.permutation(setup.n_rows)[: count + min(count, 2 * max(SIZES))]
        self.guessed, self.others = np.split(self.aside, [count])
        self.refit = self._learnt(self.aside[:0])

    def play(self) -> dict[str, dict[str, Recovery]]:
        singles = [self._erased(row) for row in self.guessed[:, None]]
        found: dict[str, dict[str, Recovery]] = {name: {} for name in singles[0][1]}
        for size in (size for size in SIZES if size <= len(self.others)):
            trials = singles
            if size > 1:
                more = (self.rng.choice(self.others, size - 1, False) for _ in range(_TRIALS))
                rows = zip(self.guessed, more, strict=False)
                trials = [self._erased(np.append(*each)) for each in rows]
            for name, by_size in found.items():
                guesses = [
                    Guess(self.setup.rows.x[row], step, views["unmasked"][0], views[name][1])
                    for row, (step, views) in zip(self.guessed, singles, strict=True)
                ]
                seen = [(i, views[name][0]) for i, (_, views) in enumerate(trials)]
                by_size[str(size)] = recovery(seen, guesses, size)
        return found

    def _learnt(self, joined: Positions) -> State:
        setup = self.setup
        model, learner, prior, rows, _ = setup.full
        rows = rows.without(np.setdiff1d(self.aside, joined))
        statistic = replace(setup.statistic, rung=self.rung)
        state = statistic.of(model, learner.smoothing, prior, setup.fit(rows), rows)
        return jax.device_get(replace(state, accumulated=AccumulatedError.of_fit(0.0)))

    def _erased(self, rows: Positions) -> tuple[Vector, dict[str, list[View]]]:
        """The step, and under each mechanism the model twice, with different secrets."""
        setup, before = self.setup, self._learnt(rows)
        request = setup.as_request(setup.rows.take(rows))
        plain, info = serve(setup.model, self.policy, before, request)
        if info.status != Status.OK or info.remainder is None or plain.accumulated is None:
            raise ConvergenceError("a request inside the audit failed")
        masked = []
        for secret in (Secret(self.rng.bytes(32)) for _ in range(2)):
            state = replace(plain, accumulated=with_secret_heading(plain.accumulated, secret))
            masked.append(residue.masked(state, info.remainder, len(rows), secret)[0])
        states = {"avu": masked, "unmasked": [plain] * 2, "retrain": [self.refit] * 2}
        step = (self.refit.mean - before.mean) @ np.linalg.cholesky(self.refit.precision)
        return step, {name: list(map(self._view, both)) for name, both in states.items()}

    def _view(self, state: State) -> View:
        def arrays(of: Any) -> dict[str, Any]:
            higher = of.higher._asdict() if state.higher and hasattr(of.higher, "third") else {}
            parts = {key: part for key, part in higher.items() if isinstance(part, np.ndarray)}
            return {"mean": of.mean, "precision": of.precision, **parts}

        numbers = np.hstack(jax.tree.leaves(state.accumulated)).tolist()
        width = self.setup.rows.x.shape[1]
        return View.of(arrays(state), arrays(self.refit), numbers, self.refit.precision, width)

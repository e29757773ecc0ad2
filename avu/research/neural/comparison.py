"""Measures scrubbed ensembles against retrained ones, and offers them to the membership audit."""

import dataclasses
import functools
import inspect
import traceback
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from numpy.random import Generator

from avu.certificates.certificate import Certificate
from avu.certificates.pac_bayes import lagrangian_bound
from avu.core.arrays import Array, Code, PerRow, Positions, Scalar, Vector, Vectors
from avu.core.compilation import compiled
from avu.core.rows import Rows
from avu.models.neural import Logits, NeuralClassifier
from avu.research.neural import metrics
from avu.research.neural.budgets import timed
from avu.research.neural.trials import Member, Trial, TrialSetup, new_seeds
from avu.unlearners.scrubs.scrub import NoisyWeights, Scrub

Figures: TypeAlias = dict[str, float]
Key = TypeVar("Key")
# Chosen by hand, to keep a read-out quick: the members that are relearnt, those beside which a
# retrain is timed, and those that a sampled bound uses.
_RELEARNERS, _TIMED, _BOUNDED = 3, 9, 12
# Chosen by hand: the most epochs of relearning, and how near the learned loss it must come.
_RELEARNING_LIMIT, _RELEARNING_SLACK = 20, 0.05


class Seen(NamedTuple):
    """What is seen of one scrubbed network. For an ensemble, each part has a first axis of members.

    Attributes:
        draw, margins: One draw of its weights, and each row's margin under that.
        log_probabilities, wrong, losses: Each row's, as the mean of that draw and its mirror image.
        information: The KL to its retrain from the same seed, both under its noise.
        cost, seconds: The gradients of single rows that it took, and its time.
    """

    draw: Vector
    margins: PerRow
    log_probabilities: Logits
    wrong: PerRow
    losses: PerRow
    information: Scalar
    cost: Scalar | float = np.nan
    seconds: Scalar | float = np.nan


class Outcome(NamedTuple):
    """An ensemble after one method, with the reason if the method failed."""

    seen: Seen
    error: str | None = None


class Comparison:
    """One request, on which any method can be measured against retraining.

    The reference ensemble is retrained from seeds of its own. So the ensemble that is retrained
    from the learned one's seeds is independent of it, and their distance is the noise floor.

    Args:
        setup: How the networks are trained.
        rows, test: The table, and rows that no network is trained on.
        spare: Further such rows, from which a method may be given some like the erased ones.
        kind: The kind of request.
        size: The number of networks in each ensemble.
        rng: Draws the request and the seeds.
    """

    def __init__(
        self,
        setup: TrialSetup,
        rows: Rows,
        test: Rows,
        spare: Rows,
        kind: str,
        size: int,
        rng: Generator,
    ):
        self.setup, self.model, (rows, index) = setup, setup.model, setup.request(rng, rows, kind)
        seeds, others, self._seed = new_seeds(rng, size), new_seeds(rng, size), rng.integers(2**31)
        self._rng, n = np.random.default_rng(self._seed), len(rows.y)
        unseen = like_request(setup, spare, kind, rows.y[index], self._rng)
        self.trial = setup.trial(rows, index, seeds, unseen=unseen)
        self.retrained = setup.ensemble(rows.without(index), seeds)
        self._rows = jax.tree.map(lambda *parts: jax.device_put(np.concatenate(parts)), rows, test)
        kept, unseen_at = np.delete(np.arange(n), index), n + np.arange(len(test.y))
        self._groups = dict(zip(metrics.GROUPS, (index, kept, unseen_at), strict=True))
        reference = map(NoisyWeights.exactly, setup.ensemble(rows.without(index), others))
        self._reference = _stacked([self._seen(own, 0, self._rows) for own in reference])

    def outcomes(
        self, methods: Mapping[Key, Scrub | None], count: int | None = None
    ) -> dict[Key, Outcome]:
        """Serves the request by each method, on the first `count` networks. None retrains."""
        return self._served(self.trial, methods, self._rows, count)

    def _served(
        self,
        trial: Trial,
        methods: Mapping[Key, Scrub | None],
        rows: Rows,
        count: int | None = None,
    ) -> dict[Key, Outcome]:
        """One network at a time, as a user would, so that each call's time is a request's."""
        seen: dict[Key, list[Seen]] = {key: [] for key in methods}
        errors, ready = dict[Key, str](), {key: jax.device_put(own) for key, own in methods.items()}
        for number in range(len(trial.seeds[:count])):
            member = jax.block_until_ready(trial.member(number))
            for key, method in ready.items():
                if key not in errors:
                    try:
                        scrubbed, figures = self._scrubbed(member, number, method)
                    except Exception as error:  # the user's own code can raise anything
                        errors[key] = _described(error, method)
                if key in errors:
                    scrubbed, figures = NoisyWeights.exactly(np.nan * trial.weights[number]), {}
                seen[key].append(self._seen(scrubbed, number, rows)._replace(**figures))
                if not np.isfinite(seen[key][-1].margins).all():
                    errors.setdefault(key, "its weights or its outputs are not finite")
        return {key: Outcome(_stacked(own), errors.get(key)) for key, own in seen.items()}

    def _scrubbed(self, member: Member, number: int, method: Any) -> tuple[NoisyWeights, Any]:
        """The result with its cost, and its seconds unless the call may have compiled."""
        if method is None:
            work = functools.partial(self.setup.retrained, member.retained, member.seed)
            seconds = timed(work)[1] if number < _TIMED else np.nan
            scrubbed, cost = NoisyWeights.exactly(self.retrained[number]), self._retraining_cost
        else:
            info, seconds = timed(functools.partial(member.serve, self.model, method))
            scrubbed, cost = info.posterior, info.cost
        return scrubbed, {"cost": cost, "seconds": seconds if number else np.nan}

    @property
    def _retraining_cost(self) -> int:
        return self.setup.learner.epochs * len(self._groups["retained"])

    def _seen(self, scrubbed: NoisyWeights, number: int, rows: Rows) -> Seen:
        given = scrubbed, self.retrained[number], rows, self._seed + number
        return jax.device_get(_seen(self.model, *given))

    def margins(self, outcome: Outcome) -> metrics.Margins:
        """Gives what a metric reads."""
        own = np.asarray(outcome.seen.margins)
        return metrics.Margins(own, np.asarray(self._reference.margins)[: len(own)], **self._groups)

    def scores(self, outcome: Outcome) -> Figures:
        """Gives an ensemble's predictive KL, KLoM, error and loss on each group, and its costs."""
        seen, margins = outcome.seen, self.margins(outcome)
        kls = predictive_kl(_pooled(seen), _pooled(self._reference))
        information, times = float(np.mean(seen.information)), np.asarray(seen.seconds)
        kloms = margins.percentiles(metrics.klom(*margins[:2]))
        wrong = np.nan * seen.wrong if outcome.error else seen.wrong
        by_row = {"predictive_kl": kls, "error": wrong, "loss": seen.losses}
        return {
            "predictive_kl": float(kls.mean()),
            **{f"klom_{group}": value for group, value in kloms.items()},
            "cost": float(np.mean(seen.cost)) / self._retraining_cost,
            "seconds": float(np.nanmedian(times)) if np.isfinite(times).any() else np.nan,
            "information": information if information >= 0 else np.inf,
        } | {
            f"{figure}_{group}": float(values[..., at].mean())
            for figure, values in by_row.items()
            for group, at in self._groups.items()
        }

    def relearning_epochs(self, outcome: Outcome) -> float:
        """Gives the median epochs on all rows until the erased ones' loss is back."""
        trial, starts = self.trial, outcome.seen.draw[:_RELEARNERS]
        members = starts, trial.weights[: len(starts)], trial.seeds[: len(starts)]
        erased = trial.rows._replace(weight=trial.rows.weight - np.asarray(trial.retained.weight))
        return float(np.median(_relearning(self.setup, trial.rows, erased, members)))

    def attacked(self, methods: Mapping[str, Scrub | None]) -> tuple[Any, dict[str, np.ndarray]]:
        """Trains networks that each have a random half of the request, and erases that half.

        Returns:
            Which rows each network had, and for each method the rows' margins afterwards.
        """
        own = self.trial
        joined = metrics.halves(len(own.seeds), len(own.index), self._rng)
        trial = self.setup.trial(own.rows, own.index, own.seeds, joined, own.unseen)
        watched = jax.device_put(
            own.rows.take(np.resize(own.index, -(-len(own.index) // 128) * 128))
        )
        served = self._served(trial, methods, watched).items()
        return joined, {name: np.asarray(o.seen.margins)[:, : len(own.index)] for name, o in served}

    def bound(self, name: str, method: Any, confidence: float) -> Certificate:
        """Gives the `lagrangian_bound` of a method that has a lambda, beside its test loss."""
        scores, gaps = self.scores(self.outcomes({name: method}, _BOUNDED)[name]), []
        for number, weights in enumerate(self.retrained[:_BOUNDED]):
            noised = self.trial.member(number).serve(self.model, method).posterior
            losses = np.asarray(
                _losses(self.model, noised._replace(mean=weights), self._rows, number)
            )
            test, kept = (losses[:, self._groups[group]].mean(1) for group in ("test", "retained"))
            gaps.append(test - kept)
        terms = scores["loss_retained"], scores["information"], 1 / method.lambda_, np.ravel(gaps)
        certificate = lagrangian_bound(name, *terms, self.model.n_labels, confidence)
        return dataclasses.replace(certificate, measured=scores["loss_test"])


def like_request(setup: TrialSetup, spare: Rows, kind: str, labels: PerRow, rng: Generator) -> Rows:
    """Draws rows from `spare` that are like those of a request of this kind, with these labels."""
    if kind == "class" and (own := spare.y == labels[0]).any():
        return spare.take(own)
    rows, index = setup.request(rng, spare, "uniform" if kind == "class" else kind, len(spare.y))
    return rows.take(rng.permutation(index))


def predictive_kl(unlearned: Logits, retrained: Logits) -> PerRow:
    """Compares two ensembles' mean predictions p and q, by KL(p || q) = sum_k p_k log(p_k / q_k).

    Args:
        unlearned, retrained: The logarithms of p and of q, for each row.

    Returns:
        Each row's KL in nats. It is infinite where a prediction is not finite.
    """
    own, other = np.asarray(unlearned, np.float64), np.asarray(retrained, np.float64)
    with np.errstate(all="ignore"):
        kl = (np.exp(own) * (own - other)).sum(-1)
    return np.where(np.isfinite(kl), kl.clip(0), np.inf)


def _stacked(members: list[Seen]) -> Seen:
    return Seen(*(np.array(parts) for parts in zip(*members, strict=True)))


def _pooled(ensemble: Seen) -> Logits:
    """The logarithms of the ensemble's mean predictions."""
    logs = np.asarray(ensemble.log_probabilities)
    with np.errstate(all="ignore"):
        return (top := logs.max(0)) + np.log(np.exp(logs - top).mean(0))


@compiled(0)
def _seen(
    model: NeuralClassifier, scrubbed: NoisyWeights, retrained: Vector, rows: Rows, seed: Code
) -> Seen:
    noise = scrubbed.noise(jax.random.key(seed))
    logits = jnp.stack([model.logits(scrubbed.mean + sign * noise, rows.x) for sign in (1, -1)])
    pooled = jax.nn.logsumexp(jax.nn.log_softmax(logits), 0) - np.float32(np.log(2))
    wrong, losses = (
        of(logits, rows.y).mean(0, logits.dtype) for of in (model.errors_of, model.losses_of)
    )
    margins = model.margins_of(logits[0], rows.y)
    return Seen(
        scrubbed.mean + noise, margins, pooled, wrong, losses, scrubbed.information(retrained)
    )


@compiled(0)
def _losses(model: NeuralClassifier, noised: NoisyWeights, rows: Rows, seed: Code) -> Array:
    def of(key: jax.Array) -> PerRow:
        return model.losses(noised.mean + noised.noise(key), rows)

    return jax.lax.map(of, jax.random.split(jax.random.key(seed), 32))


def _described(error: Exception, method: Scrub | None) -> str:
    """Gives an error's first line, and where in the method's own file it arose."""
    files = {
        own.__code__.co_filename for own in vars(type(method)).values() if inspect.isfunction(own)
    }
    frames = [own for own in traceback.extract_tb(error.__traceback__) if own.filename in files]
    places = [f", at line {own.lineno} of {Path(own.filename).name}" for own in frames[-1:]]
    return "".join([f"{type(error).__name__}: {error}".splitlines()[0], *places])


@compiled()
def _draw(scrubbed: NoisyWeights, seed: Code) -> Vector:
    return scrubbed.mean + scrubbed.noise(jax.random.key(seed))


@compiled(0)
def _relearning(
    setup: TrialSetup, rows: Rows, erased: Rows, members: tuple[Vectors, Vectors, Array]
) -> Array:
    """The epochs on all rows until the erased ones' loss is back. Past the limit it is infinite."""
    model, learner = setup.model, setup.learner

    def of(member: tuple[Vector, Vector, Code]) -> Scalar:
        start, learned, prior = *member[:2], setup.prior(rows, member[2])
        goal = model.mean_loss(learned, erased) + _RELEARNING_SLACK

        def short(weights: Vector) -> Array:
            return ~(model.mean_loss(weights, erased) <= goal)

        def epoch(state: tuple[Vector, int]) -> tuple[Vector, int]:
            key, rate = jax.random.key(state[1]), learner.learning_rate / 2
            return learner.descend(model, prior, rows, state[0], key, 1, rate), state[1] + 1

        weights, count = jax.lax.while_loop(
            lambda state: short(state[0]) & (state[1] < _RELEARNING_LIMIT), epoch, (start, 0)
        )
        return jnp.where(short(weights), jnp.inf, count)

    return jax.lax.map(of, members)


@dataclasses.dataclass(frozen=True)
class NetworkAuditSetup:
    """What `membership_audit` attacks. Every network has a fresh seed, unknown to the attacker."""

    setup: TrialSetup
    rows: Rows
    unseen: Rows | None
    methods: Mapping[str, Scrub]
    rng: Generator

    @property
    def model(self) -> NeuralClassifier:
        """The network."""
        return self.setup.model

    @property
    def n_rows(self) -> int:
        """The number of rows in the table."""
        return len(self.rows.y)

    def centre(self, rows: Rows) -> Vector:
        """Trains a shadow network on these rows."""
        return self.setup.retrained(rows, new_seeds(self.rng, 1)[0])

    def releases(self, rows: Rows, erased: Positions, rng: Generator) -> dict[str, Array]:
        """Trains on `rows`, erases those at `erased` by each method, and draws once from each."""
        member = self.setup.trial(rows, erased, new_seeds(rng, 1), unseen=self.unseen).member(0)
        seed = rng.integers(2**31)
        served = {name: member.serve(self.model, own) for name, own in self.methods.items()}
        released = {name: _draw(info.posterior, seed) for name, info in served.items()}
        return jax.device_get(
            released | {"retrain": self.setup.retrained(member.retained, member.seed)}
        )

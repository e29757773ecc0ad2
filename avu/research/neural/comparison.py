"""Measures scrubbed ensembles against retrained ones, and offers them to the membership audit."""

import dataclasses
import time
from collections.abc import Mapping
from typing import Any, TypeAlias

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
from avu.reports.report import summary
from avu.research.neural.trials import ScrubMethod, Trial, TrialSetup, new_seeds
from avu.unlearners.scrubs.scrub import NoisyWeights

Figures: TypeAlias = dict[str, float]
# Chosen by hand, to keep a read-out quick: pairs of draws from each member, and members relearnt.
_PAIRS, _RELEARNERS = 2, 3
# Chosen by hand: the most epochs of relearning, and how near the learned loss it must come.
_RELEARNING_LIMIT, _RELEARNING_SLACK = 20, 0.05


class Comparison:
    """One request, on which any method can be measured against retraining.

    The reference ensemble is retrained from seeds of its own. So the ensemble that is retrained
    from the learned one's seeds is independent of it, and their distance is the noise floor.

    Args:
        setup: How the networks are trained.
        rows, test: The table, and rows that no network is trained on.
        kind: The kind of request.
        size: The number of networks in each ensemble.
        rng: Draws the request and the seeds.
    """

    def __init__(
        self, setup: TrialSetup, rows: Rows, test: Rows, kind: str, size: int, rng: Generator
    ):
        self.setup, self.model, (rows, index) = setup, setup.model, setup.request(rng, rows, kind)
        self.trial = trial = setup.trial(rows, index, new_seeds(rng, size))
        self.retrained, start = setup.ensemble(trial.retained, trial.seeds), time.perf_counter()
        reference = setup.ensemble(trial.retained, new_seeds(rng, size))
        self._retraining_seconds = (time.perf_counter() - start) / size
        self._seed, n = int(rng.integers(2**31)), len(rows.y)
        self._rows = jax.tree.map(lambda *parts: jax.device_put(np.concatenate(parts)), rows, test)
        kept, unseen = np.delete(np.arange(n), index), n + np.arange(len(test.y))
        self._groups = {"erased": index, "retained": kept, "test": unseen}
        self._reference = _behaviour(self.model, reference, self._rows)[0]

    def scrubbed(self, method: ScrubMethod | None) -> tuple[NoisyWeights, float]:
        """Gives the scrubbed ensemble, and its cost as a share of a retrain's. None retrains."""
        if method is None:
            return NoisyWeights.exactly(self.retrained), 1.0
        info = jax.block_until_ready(self.trial.serve(self.model, method))
        retraining = self.setup.learner.epochs * len(self._groups["retained"])
        return info.posterior, float(np.mean(info.cost)) / retraining

    def scores(self, scrubbed: NoisyWeights, cost: float = 0.0) -> Figures:
        """Gives an ensemble's predictive KL, error and loss on each group, and its information."""
        pooled, wrong, losses = self._behaviour(scrubbed, _PAIRS)
        kls = predictive_kl(pooled, self._reference)
        information = float(_mean_information(scrubbed, self.retrained))
        overall = {"predictive_kl": float(kls.mean()), "cost": cost}
        overall["information"] = information if information >= 0 else np.inf
        return overall | {
            f"{figure}_{group}": float(values[..., at].mean())
            for figure, values in {"predictive_kl": kls, "error": wrong, "loss": losses}.items()
            for group, at in self._groups.items()
        }

    def read_out(self, method: ScrubMethod | None) -> Figures:
        """Gives a method's `scores`, the epochs to relearn, and its seconds for one network."""
        (scrubbed, cost), start = self.scrubbed(method), time.perf_counter()
        self.scrubbed(method)  # it has been compiled by now
        seconds = (time.perf_counter() - start) / len(self.retrained)
        draws = _draws(_PAIRS, scrubbed, self._seed)[: min(_RELEARNERS, len(self.retrained))]
        return self.scores(scrubbed, cost) | {
            "relearning_epochs": float(np.median(_relearning(self.setup, self.trial, draws))),
            "seconds": seconds if method else self._retraining_seconds,
        }

    def bound(self, method: Any, confidence: float) -> Certificate:
        """Gives the `lagrangian_bound` of a method that has a lambda, beside its test loss."""
        scrubbed, _ = self.scrubbed(method)
        scores, noised = self.scores(scrubbed), scrubbed._replace(mean=self.retrained)
        losses = self._behaviour(noised, 16)[2]
        gaps = losses[:, self._groups["test"]].mean(1) - losses[:, self._groups["retained"]].mean(1)
        terms = scores["loss_retained"], scores["information"], 1 / method.lambda_, gaps
        certificate = lagrangian_bound(method.name, *terms, self.model.n_labels, confidence)
        return dataclasses.replace(certificate, measured=scores["loss_test"])

    def _behaviour(self, scrubbed: NoisyWeights, pairs: int) -> tuple[np.ndarray, ...]:
        draws = _draws(pairs, scrubbed, self._seed)
        return jax.device_get(_behaviour(self.model, draws, self._rows))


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


@compiled(0)
def _draws(pairs: int, ensemble: NoisyWeights, seed: Code) -> Vectors:
    """Antithetic pairs of draws from each member. The members take turns."""

    def of(member: NoisyWeights, key: jax.Array) -> Vectors:
        noise = jax.vmap(member.noise)(jax.random.split(key, pairs))
        return member.mean + jnp.concatenate([noise, -noise])

    keys = jax.random.split(jax.random.key(seed), len(ensemble.mean))
    return jnp.concatenate(jax.vmap(of, out_axes=1)(ensemble, keys))


@compiled(0)
def _behaviour(model: NeuralClassifier, draws: Vectors, rows: Rows) -> tuple[Logits, Array, Array]:
    """The ensemble's log probabilities, and each draw's mistakes and losses, row by row."""
    logits = jax.lax.map(lambda weights: model.logits(weights, rows.x), draws)
    pooled = jax.nn.logsumexp(jax.nn.log_softmax(logits), 0) - np.log(len(draws))
    return pooled, model.errors_of(logits, rows.y), model.losses_of(logits, rows.y)


@compiled()
def _mean_information(ensemble: NoisyWeights, retrained: Vectors) -> Scalar:
    return jax.vmap(NoisyWeights.information)(ensemble, retrained).mean()


@compiled(0)
def _relearning(setup: TrialSetup, trial: Trial, starts: Vectors) -> Array:
    """The epochs on all rows until the erased ones' loss is back. Past the limit it is infinite."""
    model, learner = setup.model, setup.learner

    def of(member: tuple[Vector, Vector, Any]) -> Scalar:
        start, learned, prior = member
        goal = model.mean_loss(learned, trial.erased) + _RELEARNING_SLACK

        def short(weights: Vector) -> Array:
            return ~(model.mean_loss(weights, trial.erased) <= goal)

        def epoch(state: tuple[Vector, int]) -> tuple[Vector, int]:
            key, rate = jax.random.key(state[1]), learner.learning_rate / 2
            return learner.descend(model, prior, trial.rows, state[0], key, 1, rate), state[1] + 1

        weights, count = jax.lax.while_loop(
            lambda state: short(state[0]) & (state[1] < _RELEARNING_LIMIT), epoch, (start, 0)
        )
        return jnp.where(short(weights), jnp.inf, count)

    members = starts, trial.states.mean, trial.states.prior
    return jax.lax.map(of, jax.tree.map(lambda part: part[: len(starts)], members))


def method_row(results: Mapping[str, list[Figures]]) -> dict[str, Any]:
    """Summarises one method for the report.

    Args:
        results: Each request's read-out, by the kind of request.

    Returns:
        The mean of each figure, over all requests and `by_kind`, and the spread of the information.
    """

    def mean(rows: list[Figures]) -> Figures:
        return {key: float(np.mean([row[key] for row in rows])) for key in rows[0]}

    pooled = [row for rows in results.values() for row in rows]
    return {
        **mean(pooled),
        **summary("information", [row["information"] for row in pooled]),
        "kl_kind": "estimate",
        # The information of a method without noise is infinite, and that is no failure.
        "failed": sum(not np.isfinite(row["predictive_kl"]) for row in pooled),
        "by_kind": {kind: mean(rows) for kind, rows in results.items()},
    }


@dataclasses.dataclass(frozen=True)
class NetworkAuditSetup:
    """What `membership_audit` attacks. Every network has a fresh seed, unknown to the attacker."""

    setup: TrialSetup
    rows: Rows
    methods: Mapping[str, ScrubMethod]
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
        return self.setup.ensemble(rows, new_seeds(self.rng, 1))[0]

    def releases(self, rows: Rows, erased: Positions, rng: Generator) -> dict[str, Array]:
        """Trains on `rows`, erases those at `erased` by each method, and draws once from each."""
        trial = self.setup.trial(rows, erased, new_seeds(rng, 1))
        released, seed = {}, rng.integers(2**31)
        for name, method in self.methods.items():
            scrubbed = trial.serve(self.model, method).posterior
            released[name] = np.asarray(_draws(1, scrubbed, seed))[0]
        return released | {"retrain": self.setup.ensemble(trial.retained, trial.seeds)[0]}

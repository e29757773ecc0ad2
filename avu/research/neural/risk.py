"""PAC-Bayes bounds on the error rate of an unlearned network, under noise that is learnt."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Float

from avu.certificates.certificate import Certificate
from avu.certificates.pac_bayes import (
    STAKES,
    UNBIASED,
    betting_bound,
    blank_bound,
    holdout_bound,
    mean_bound,
)
from avu.core.arrays import Array, Code, PerRow, Positions, Scalar, Vector, Vectors
from avu.core.compilation import compiled
from avu.core.rows import Rows
from avu.learners.sgd import batch_key, shuffled
from avu.models.neural import NeuralClassifier
from avu.research.neural.trials import Seeds, TrialSetup
from avu.statistics.kronecker import KroneckerEigenbasis, fisher_sums, to_eigenbasis
from avu.unlearners.scrubs.scrub import NoisyWeights

# Multiples of the prior's noise, fixed before any row is seen. Choosing among G costs log G.
_SCALES = np.geomspace(1 / 16, 4, 97)
# Chosen by hand: the share of the retained rows that is scored, the runs that a learnt prior
# averages, its draws that guess at each row, and the noise of a prior that is not learnt.
_SCORED, _RUNS, _GUESSES, _PLAIN_NOISE = 0.7, 16, 32, 0.08
# Chosen by hand: the steps that learn a noise, their rate, the slope that stands in for an error,
# the most draws that measure the error, and the rows that each step or draw reads.
_STEPS, _RATE, _SLOPE, _DRAWS, _ROWS = 1000, 0.015, 3.0, 12_000, 256
_Logs: TypeAlias = tuple[Vector, Scalar, Scalar]


class NetworkPrior(NamedTuple):
    """A Gaussian over the weights, and rows that played no part in it.

    `guesses` is how often some fixed classifiers err on each of those rows.
    """

    gaussian: NoisyWeights
    scored: Rows
    guesses: PerRow


def data_free_prior(origin: Vector, scored: Rows) -> NetworkPrior:
    """Gives an isotropic prior around W_0. It has seen no row, so all of them can be scored."""
    gaussian = NoisyWeights(origin, np.full_like(origin, _PLAIN_NOISE))
    return NetworkPrior(gaussian, scored, np.zeros_like(scored.weight))


def learnt_prior(
    setup: TrialSetup, retained: Rows, spare: Rows, seed: Seeds, rng: np.random.Generator
) -> NetworkPrior:
    """Forecasts the unlearned network from some of the retained rows, to serve as a prior.

    Each run repeats the learner's seed, with other rows in the places of the scored and erased
    ones. The scored ones are those that SGD reaches last, so the runs stay close to the real one.
    Their mean is the centre, and their scatter forecasts the distance that the bound will pay for.
    The noise minimises that forecast of the bound, along the axes of the curvature.

    Args:
        setup, seed: How the network was trained, and its one seed.
        retained: Its table, with the erased rows masked.
        spare: Further rows that the prior may see.
        rng: For the runs' rows, and the noise.

    Returns:
        The prior, with the retained rows that it never saw.
    """
    order = np.asarray(shuffled(batch_key(seed[0]), 0, len(retained.y)))
    kept = order[retained.weight[order] > 0]
    seen, scored = np.split(kept, [int((1 - _SCORED) * len(kept))])
    known = jax.tree.map(lambda own, more: np.concatenate([own[seen], more]), retained, spare)

    def run() -> Vectors:
        places = np.setdiff1d(order, seen)
        others = np.resize(rng.permutation(len(known.y)), len(places))
        x, y = np.array(retained.x), np.array(retained.y)
        x[places], y[places] = known.x[others], known.y[others]
        return setup.ensemble(retained._replace(x=x, y=y, weight=np.ones_like(y)), seed)

    runs, seeds = np.concatenate([run() for _ in range(_RUNS)]), rng.integers(2**31, size=2)
    gaussian, rows = _forecast(setup, runs, known, len(scored), seeds[0]), retained.take(scored)
    return NetworkPrior(gaussian, rows, np.asarray(_guesses(setup.model, gaussian, rows, seeds[1])))


@compiled(0)
def _forecast(setup: TrialSetup, runs: Vectors, known: Rows, n: int, seed: Code) -> NoisyWeights:
    model, centre = setup.model, runs.mean(0)
    fisher = KroneckerEigenbasis.of(fisher_sums(model, centre, known, setup.learner.kronecker), 0.0)
    squares = to_eigenbasis(fisher.bases, runs - centre).var(0, ddof=1) * (1 + 1 / _RUNS) + 1e-12
    start = (squares * (squares + 1 / (n * (fisher.values / known.n_rows + 1e-3)))) ** 0.25
    first = NoisyWeights(centre, start.astype(centre.dtype), fisher.bases)
    trial = NetworkPrior(first, known, _guesses(model, first, known, seed))
    return _minimised(model, trial, lambda scales: (squares / scales**2).sum() / 2, n, seed)


@compiled(0)
def _guesses(model: NeuralClassifier, gaussian: NoisyWeights, rows: Rows, seed: Code) -> PerRow:
    def of(key: jax.Array) -> PerRow:
        return model.errors_of(model.logits(gaussian.mean + gaussian.noise(key), rows.x), rows.y)

    return jax.lax.map(of, jax.random.split(jax.random.key(seed), _GUESSES)).mean(0)


def risk_certificate(
    name: str,
    method: str,
    model: NeuralClassifier,
    weights: Vector,
    prior: NetworkPrior,
    test: Rows,
    confidence: float,
    rng: np.random.Generator,
) -> Certificate:
    """Bounds the error rate of N(weights, S). The noise S is learnt, and the mean is not moved.

        risk <= E g + E (error - g).

    g is the prior's guess at a row's error. It never saw the scored rows, so they bound E g with no
    KL. `betting_bound` bounds the rest, which varies less than the error and so pays less for the
    KL. Its loss is itself bounded from independent draws. They get 0.4, 0.4 and 0.2 of delta.

    Args:
        name, method: What the certificate calls itself, and the scrub.
        model, weights: The unlearned network.
        prior: From `data_free_prior` or `learnt_prior`.
        test: Rows that only measure the error, for comparison.
        confidence: 1 - delta.
        rng: For the draws.

    Returns:
        The bound, with its terms.
    """
    n, delta, seeds = len(prior.scored.y), 1 - confidence, rng.integers(2**31, size=4)
    posterior, kls = _posterior(model, weights, prior, seeds[0])
    kl = float(np.min(kls) + np.log(len(_SCALES)))
    budget = (kl + np.log(len(STAKES) / (0.4 * delta))) / n

    def sampled(rows: Rows, count: int, seed: Code) -> tuple[np.ndarray, Positions]:
        return jax.device_get(_mistakes(model, count, posterior, rows, seed))

    def losses(stake: float, mistakes: np.ndarray, at: Positions) -> np.ndarray:
        return -np.log1p(-stake * (mistakes - np.float64(prior.guesses[at]))).mean(1)

    count = min(_DRAWS, n) // 8
    pilot = sampled(prior.scored, count, seeds[1])
    stake = min(STAKES, key=lambda s: betting_bound(s, losses(s, *pilot).mean(), budget))
    draws, top = sampled(prior.scored, 8 * count, seeds[2]), -np.log1p(-stake)
    loss = top * mean_bound(losses(stake, *draws) / top, 0.2 * delta)
    guessed = mean_bound(np.asarray(prior.guesses, float), 0.4 * delta)
    of = "the unlearned weights plus Gaussian noise"
    unseen = "the module and the prior were chosen without the scored rows"
    certificate = blank_bound(name, method, of, confidence, UNBIASED, unseen).at(
        min(guessed + betting_bound(stake, loss, budget), 1.0),
        1 - 1 / model.n_labels,
        error=draws[0].mean(),
        kl=kl,
        noise=float(np.median(posterior.scales)),
        rows=n,
        guessed=guessed,
        stake=stake,
    )
    return replace(certificate, measured=float(sampled(test, count, seeds[3])[0].mean()))


def holdout_certificate(
    method: str, model: NeuralClassifier, weights: Vector, test: Rows, confidence: float
) -> Certificate:
    """Bounds the error rate of the weights without noise, by `holdout_bound` on test rows.

    It is what the other bounds would like to reach. The arguments are as for `risk_certificate`.
    """
    error, n = float(model.errors_of(model.logits(weights, test.x), test.y).mean()), len(test.y)
    of, unseen = "the unlearned weights", "the test rows played no part in the fit"
    certificate = blank_bound("risk_holdout", method, of, confidence, unseen).at(
        holdout_bound(error, n, 1 - confidence), 1 - 1 / model.n_labels, error=error, rows=n
    )
    return replace(certificate, measured=error)


@compiled(0)
def _posterior(
    model: NeuralClassifier, weights: Vector, prior: NetworkPrior, seed: Code
) -> tuple[NoisyWeights, Float[Array, " scale"]]:
    """Learns the noise around the weights, and gives its KL from each multiple c of the prior.

    In the prior's units, KL(N(m, s^2) || N(0, c^2)) = sum((m^2 + s^2) / c^2 - 1) / 2 + log(c / s).
    """
    centre, unit, bases = prior.gaussian
    gap = to_eigenbasis(bases, weights - centre) / unit

    def kl(scales: Vector, variances: Array | None = None) -> Array:
        ratio = (scales / unit).astype(float)
        square = (gap**2 + ratio**2).mean()
        variances = square if variances is None else variances  # by default, the best c^2
        return gap.size * (square / variances - 1 + jnp.log(variances)) / 2 - jnp.log(ratio).sum()

    first = prior._replace(gaussian=prior.gaussian._replace(mean=weights))
    posterior = _minimised(model, first, kl, len(prior.guesses), seed)
    return posterior, kl(posterior.scales, _SCALES**2)


def _minimised(
    model: NeuralClassifier, start: NetworkPrior, kl: Callable[[Vector], Scalar], n: int, seed: Code
) -> NoisyWeights:
    """Adam on the bound, with smooth errors, over each log deviation, their level and the stake."""
    first, rows, guesses = start

    def noised(logs: _Logs) -> NoisyWeights:
        return first._replace(scales=first.scales * jnp.exp(logs[0] + logs[1]))

    def bound(logs: _Logs, key: jax.Array) -> Scalar:
        gaussian, (at, drawing) = noised(logs), _batch(rows, key)
        batch, deviation = rows.take(at), gaussian.noise(drawing)
        logits = jnp.stack([model.logits(first.mean + s * deviation, batch.x) for s in (1, -1)])
        errors = jax.nn.sigmoid(-_SLOPE * model.margins_of(logits, batch.y))
        stake, guess = jax.nn.sigmoid(logs[2]), guesses[at]
        missed, hit = -jnp.log1p(-stake * (1 - guess)), -jnp.log1p(stake * guess)
        loss = (hit + errors * (missed - hit)).mean()
        return -jnp.expm1(-loss - (kl(gaussian.scales) + jnp.log(n)) / n) / stake

    optimiser = optax.adam(optax.linear_schedule(_RATE, 0, _STEPS), eps=1e-12)

    def step(state: tuple[Any, Any], key: jax.Array) -> tuple[tuple[Any, Any], None]:
        updates, moments = optimiser.update(jax.grad(bound)(state[0], key), state[1])
        return (optax.apply_updates(state[0], updates), moments), None

    zeros: Any = jnp.zeros_like(first.mean), *jnp.zeros(2, first.mean.dtype)
    keys = jax.random.split(jax.random.key(seed), _STEPS)
    return noised(jax.lax.scan(step, (zeros, optimiser.init(zeros)), keys)[0][0])


@compiled(0, 1)
def _mistakes(
    model: NeuralClassifier, count: int, gaussian: NoisyWeights, rows: Rows, seed: Code
) -> tuple[Array, Positions]:
    """For each draw, whether it errs on a few random rows, and which rows those are."""

    def of(key: jax.Array) -> tuple[Array, jax.Array]:
        at, drawing = _batch(rows, key)
        weights = gaussian.mean + gaussian.noise(drawing)
        return model.errors_of(model.logits(weights, rows.x[at]), rows.y[at]), at

    return jax.lax.map(of, jax.random.split(jax.random.key(seed), count))


def _batch(rows: Rows, key: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Rows drawn with replacement, and a key that is independent of them."""
    first, second = jax.random.split(key)
    return jax.random.randint(first, (_ROWS,), 0, len(rows.y)), second

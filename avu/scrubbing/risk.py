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
from avu.scrubbing.classifier import Classifier, Seeds
from avu.scrubbing.readouts import wrong
from avu.scrubbing.scrubs import Scrubbed, Spectrum, Sums, mean_curvature, stored_sums
from avu.scrubbing.trials import Bench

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

    gaussian: Scrubbed
    scored: Rows
    guesses: PerRow


def data_free_prior(origin: Vector, scored: Rows) -> NetworkPrior:
    noise = Spectrum(np.full_like(origin, _PLAIN_NOISE), [])
    return NetworkPrior(Scrubbed(origin, noise), scored, np.zeros_like(scored.weight))


def learnt_prior(
    bench: Bench, retained: Rows, spare: Rows, seed: Seeds, rng: np.random.Generator
) -> NetworkPrior:
    """A forecast of the unlearned network from some of the retained rows, and the `spare` ones.

    Each run repeats the learner's seed, with other rows in the places of the scored and erased
    ones. The scored ones are those that SGD reaches last, so the runs stay close to the real one.
    Their mean is the centre, and their scatter forecasts the distance that the bound will pay for.
    The noise minimises that forecast of the bound, along the axes of the curvature.
    """
    model, order = bench.learner.model, bench.learner.first_order(seed[0], len(retained.y))
    kept = order[retained.weight[order] > 0]
    seen, scored = np.split(kept, [int((1 - _SCORED) * len(kept))])
    known = jax.tree.map(lambda own, more: np.concatenate([own[seen], more]), retained, spare)

    def run() -> Vectors:
        places = np.setdiff1d(order, seen)
        others = np.resize(rng.permutation(len(known.y)), len(places))
        x, y = np.array(retained.x), np.array(retained.y)
        x[places], y[places] = known.x[others], known.y[others]
        return bench.ensemble(retained._replace(x=x, y=y, weight=np.ones_like(y)), seed)

    runs, seeds = np.concatenate([run() for _ in range(_RUNS)]), rng.integers(2**31, size=2)
    sums = stored_sums(model, bench.statistic, runs.mean(0, keepdims=True), known)
    gaussian, rows = (
        _forecast(model, runs, sums, known, len(scored), seeds[0]),
        retained.take(scored),
    )
    return NetworkPrior(gaussian, rows, np.asarray(_guesses(model, gaussian, rows, seeds[1])))


@compiled(0)
def _forecast(
    model: Classifier, runs: Vectors, sums: Sums, known: Rows, n: int, seed: Code
) -> Scrubbed:
    centre, axes = runs.mean(0), mean_curvature(model, jax.tree.map(lambda part: part[0], sums))
    gaps = jax.vmap(axes.into, (None, 0))(model, runs - centre)
    squares = gaps.var(0, ddof=1) * (1 + 1 / _RUNS) + 1e-12
    start = (squares * (squares + 1 / (n * (axes.values + 1e-3)))) ** 0.25
    first = Scrubbed(centre, axes._replace(values=start.astype(centre.dtype)))
    trial = NetworkPrior(first, known, _guesses(model, first, known, seed))
    return _minimised(model, trial, lambda noise: (squares / noise**2).sum() / 2, n, seed)


@compiled(0)
def _guesses(model: Classifier, gaussian: Scrubbed, rows: Rows, seed: Code) -> PerRow:
    def of(key: jax.Array) -> PerRow:
        return wrong(model.logits(gaussian.mean + gaussian.deviation(model, key), rows.x), rows.y)

    return jax.lax.map(of, jax.random.split(jax.random.key(seed), _GUESSES)).mean(0)


def risk_certificate(
    name: str,
    method: str,
    model: Classifier,
    weights: Vector,
    prior: NetworkPrior,
    test: Rows,
    confidence: float,
    rng: np.random.Generator,
) -> Certificate:
    """risk <= E g + E (error - g), for N(weights, S). S is learnt, and the mean is not moved.

    g is the prior's guess at a row's error. It never saw the scored rows, so they bound E g with no
    KL. `betting_bound` bounds the rest, which varies less than the error and so pays less for the
    KL. Its loss is itself bounded from independent draws. They get 0.4, 0.4 and 0.2 of delta.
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
        1 - 1 / model.n_outputs,
        error=draws[0].mean(),
        kl=kl,
        noise=float(np.median(posterior.noise.values)),
        rows=n,
        guessed=guessed,
        stake=stake,
    )
    return replace(certificate, measured=float(sampled(test, count, seeds[3])[0].mean()))


def holdout_certificate(
    method: str, model: Classifier, weights: Vector, test: Rows, confidence: float
) -> Certificate:
    """What the other bounds would like to reach. It spends test rows, and needs no noise."""
    error, n = float(wrong(model.logits(weights, test.x), test.y).mean()), len(test.y)
    of, unseen = "the unlearned weights", "the test rows played no part in the fit"
    certificate = blank_bound("risk_holdout", method, of, confidence, unseen).at(
        holdout_bound(error, n, 1 - confidence), 1 - 1 / model.n_outputs, error=error, rows=n
    )
    return replace(certificate, measured=error)


@compiled(0)
def _posterior(
    model: Classifier, weights: Vector, prior: NetworkPrior, seed: Code
) -> tuple[Scrubbed, Float[Array, " scale"]]:
    """With its KL from each multiple of the prior."""
    centre, axes, _ = prior.gaussian
    gap = axes.into(model, weights - centre) / axes.values

    def kls(noise: Vector) -> Float[Array, " scale"]:
        """KL(N(m, s^2) || N(0, c^2)) = sum((m^2 + s^2) / c^2 - 1) / 2 + log(c / s)."""
        ratio = (noise / axes.values).astype(float)
        squares, logs = (gap**2 + ratio**2).sum(), jnp.log(ratio).sum()
        return (squares / _SCALES**2 - gap.size) / 2 + gap.size * np.log(_SCALES) - logs

    def least(noise: Vector) -> Scalar:
        ratio = (noise / axes.values).astype(float)
        return gap.size * jnp.log((gap**2 + ratio**2).mean()) / 2 - jnp.log(ratio).sum()

    first = prior._replace(gaussian=Scrubbed(weights, axes))
    posterior = _minimised(model, first, least, len(prior.guesses), seed)
    return posterior, kls(posterior.noise.values)


def _minimised(
    model: Classifier, start: NetworkPrior, kl: Callable[[Vector], Scalar], n: int, seed: Code
) -> Scrubbed:
    """Adam on the bound, with smooth errors, over each log deviation, their level and the stake."""
    first, rows, guesses = start

    def noised(logs: _Logs) -> Scrubbed:
        values = first.noise.values * jnp.exp(logs[0] + logs[1])
        return first._replace(noise=first.noise._replace(values=values))

    def bound(logs: _Logs, key: jax.Array) -> Scalar:
        gaussian, (at, drawing) = noised(logs), _batch(rows, key)
        batch, deviation = rows.take(at), gaussian.deviation(model, drawing)
        logits = jnp.stack([model.logits(first.mean + s * deviation, batch.x) for s in (1, -1)])
        errors = jax.nn.sigmoid(-_SLOPE * model.margins_of(logits, batch.y))
        stake, guess = jax.nn.sigmoid(logs[2]), guesses[at]
        missed, hit = -jnp.log1p(-stake * (1 - guess)), -jnp.log1p(stake * guess)
        loss = (hit + errors * (missed - hit)).mean()
        return -jnp.expm1(-loss - (kl(gaussian.noise.values) + jnp.log(n)) / n) / stake

    optimiser = optax.adam(optax.linear_schedule(_RATE, 0, _STEPS), eps=1e-12)

    def step(state: tuple[Any, Any], key: jax.Array) -> tuple[tuple[Any, Any], None]:
        updates, moments = optimiser.update(jax.grad(bound)(state[0], key), state[1])
        return (optax.apply_updates(state[0], updates), moments), None

    zeros: Any = jnp.zeros_like(first.mean), *jnp.zeros(2, first.mean.dtype)
    keys = jax.random.split(jax.random.key(seed), _STEPS)
    return noised(jax.lax.scan(step, (zeros, optimiser.init(zeros)), keys)[0][0])


@compiled(0, 1)
def _mistakes(
    model: Classifier, count: int, gaussian: Scrubbed, rows: Rows, seed: Code
) -> tuple[Array, Positions]:
    """For each draw, whether it errs on a few random rows, and which rows those are."""

    def of(key: jax.Array) -> tuple[Array, jax.Array]:
        at, drawing = _batch(rows, key)
        weights = gaussian.mean + gaussian.deviation(model, drawing)
        return wrong(model.logits(weights, rows.x[at]), rows.y[at]), at

    return jax.lax.map(of, jax.random.split(jax.random.key(seed), count))


def _batch(rows: Rows, key: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Rows drawn with replacement, and a key that is independent of them."""
    first, second = jax.random.split(key)
    return jax.random.randint(first, (_ROWS,), 0, len(rows.y)), second

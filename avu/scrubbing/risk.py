"""PAC-Bayes bounds on the error rate of an unlearned network, under noise that is learnt."""

from dataclasses import replace
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Float

from avu.certificates.certificate import Certificate
from avu.certificates.pac_bayes import UNBIASED, bernstein_bound, blank_bound, maurer_bound
from avu.core.arrays import Array, Code, Positions, Scalar, Vector
from avu.core.rows import Rows
from avu.runtime.compilation import compiled
from avu.scrubbing.classifier import Classifier, Seeds
from avu.scrubbing.readouts import wrong
from avu.scrubbing.scrubs import Scrubbed, Spectrum, mean_curvature, stored_sums
from avu.scrubbing.trials import Bench

# Multiples of the prior's noise, fixed before any row is seen. Choosing among G costs log G.
_SCALES = np.geomspace(1 / 16, 4, 49)
# Chosen by hand: the runs that a learnt prior averages, the noise of one that is not learnt, the
# steps that learn a noise, the draws that measure its error, and the rows that each of those reads.
_RUNS, _PLAIN_NOISE, _STEPS, _DRAWS, _ROWS = 8, 0.08, 800, 4000, 256


class NetworkPrior(NamedTuple):
    """A Gaussian over the weights, and rows that played no part in it."""

    gaussian: Scrubbed
    scored: Rows


def data_free_prior(origin: Vector, scored: Rows) -> NetworkPrior:
    return NetworkPrior(Scrubbed(origin, Spectrum(np.full_like(origin, _PLAIN_NOISE), [])), scored)


def learnt_prior(
    bench: Bench, retained: Rows, spare: Rows, seed: Seeds, rng: np.random.Generator
) -> NetworkPrior:
    """A forecast of the unlearned network from half of the retained rows, and the `spare` ones.

    Each run repeats the learner's seed, with other rows in the places of the scored ones. The
    runs' mean is the centre, and their scatter forecasts the distance that the bound will pay for.
    The noise minimises that forecast of the bound, along the axes of the curvature.
    """
    model, kept = bench.learner.model, rng.permutation(np.flatnonzero(retained.weight))
    scored, seen = np.split(kept, [len(kept) // 2])
    known = jax.tree.map(lambda own, more: np.concatenate([own[seen], more]), retained, spare)

    def substituted(others: Positions) -> Rows:
        rows = retained.each(np.array)
        for column, source in zip(rows[:4], known[:4], strict=True):
            column[scored] = source[others]  # type: ignore[index]
        return rows

    choices = (rng.permutation(len(known.y))[: len(scored)] for _ in range(_RUNS))
    runs = np.concatenate([bench.ensemble(substituted(each), seed) for each in choices])
    sums = stored_sums(model, bench.statistic, runs.mean(0, keepdims=True), known)
    gaussian = _forecast(model, runs, sums, known, len(scored), rng.integers(2**31))
    return NetworkPrior(gaussian, retained.take(scored))


@compiled(0)
def _forecast(model: Classifier, runs: Array, sums, known: Rows, n: int, seed: Code) -> Scrubbed:
    centre, axes = runs.mean(0), mean_curvature(model, jax.tree.map(lambda part: part[0], sums))
    gaps = jax.vmap(axes.into, (None, 0))(model, runs - centre)
    squares = gaps.var(0, ddof=1) * (1 + 1 / _RUNS) + 1e-12
    start = (squares * (squares + 1 / (n * (axes.values + 1e-3)))) ** 0.25
    first = Scrubbed(centre, axes._replace(values=start.astype(centre.dtype)))
    return _minimised(model, first, lambda noise: (squares / noise**2).sum() / 2, known, n, seed)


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
    """Maurer's bound for N(weights, S), where S is learnt on the scored rows. The mean stays.

    Each draw is scored on a few random rows. Those means are independent and in [0, 1], so a fifth
    of delta bounds the error on all the scored rows.
    """
    scored, delta, seeds = prior.scored, 1 - confidence, rng.integers(2**31, size=3)
    posterior, kls = _posterior(model, weights, prior, seeds[0])
    kl, n = float(np.min(kls) + np.log(len(_SCALES))), len(scored.y)
    errors = np.asarray(_errors(model, _DRAWS, posterior, scored, seeds[1]), np.float64)
    bound = maurer_bound(bernstein_bound(errors, 0.2 * delta), kl, n, 0.8 * delta)
    of = "the unlearned weights plus Gaussian noise"
    unseen = "the module and the prior were chosen without the scored rows"
    noise = float(np.median(posterior.noise.values))
    certificate = blank_bound(name, method, of, confidence, UNBIASED, unseen).at(
        bound, 1 - 1 / model.n_outputs, error=errors.mean(), kl=kl, noise=noise, rows=n
    )
    measured = _errors(model, _DRAWS // 10, posterior, test, seeds[2])
    return replace(certificate, measured=float(np.mean(measured)))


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

    rows = prior.scored
    posterior = _minimised(model, Scrubbed(weights, axes), least, rows, len(rows.y), seed)
    return posterior, kls(posterior.noise.values)


def _minimised(model: Classifier, first: Scrubbed, kl, rows: Rows, n: int, seed: Code) -> Scrubbed:
    """Adam on each log deviation, and on a level that they share."""

    def noised(logs: tuple[Vector, Scalar]) -> Scrubbed:
        values = first.noise.values * jnp.exp(logs[0] + logs[1])
        return first._replace(noise=first.noise._replace(values=values))

    def bound(logs: tuple[Vector, Scalar], key: jax.Array) -> Scalar:
        gaussian, (batch, drawing) = noised(logs), _batch(rows, key)
        deviation = gaussian.deviation(model, drawing)
        logits = jnp.stack([model.logits(first.mean + s * deviation, batch.x) for s in (1, -1)])
        error = jax.nn.sigmoid(-SH * model.margins_of(logits, batch.y)).mean()
        budget = (kl(gaussian.noise.values) + jnp.log(n)) / n
        return error + jnp.sqrt(2 * error * (1 - error) * budget) + budget

    optimiser = optax.adam(optax.linear_schedule(LR, 0, _STEPS), eps=1e-12)

    def step(state, key):
        updates, moments = optimiser.update(jax.grad(bound)(state[0], key), state[1])
        return (optax.apply_updates(state[0], updates), moments), None

    start = jnp.zeros_like(first.mean), jnp.zeros((), first.mean.dtype)
    keys = jax.random.split(jax.random.key(seed), _STEPS)
    return noised(jax.lax.scan(step, (start, optimiser.init(start)), keys)[0][0])

SH,LR=1.5,0.05

@compiled(0, 1)
def _errors(
    model: Classifier, count: int, gaussian: Scrubbed, rows: Rows, seed: Code
) -> Float[Array, " draw"]:
    def of(key: jax.Array) -> Scalar:
        batch, drawing = _batch(rows, key)
        weights = gaussian.mean + gaussian.deviation(model, drawing)
        return wrong(model.logits(weights, batch.x), batch.y).mean()

    return jax.lax.map(of, jax.random.split(jax.random.key(seed), count))


def _batch(rows: Rows, key: jax.Array) -> tuple[Rows, jax.Array]:
    """Rows drawn with replacement, and a key that is independent of them."""
    first, second = jax.random.split(key)
    return rows.take(jax.random.randint(first, (_ROWS,), 0, len(rows.y))), second

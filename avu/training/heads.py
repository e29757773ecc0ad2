"""Tasks and a loss for the network that corrects a head's Newton step. All tables are simulated."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float

from avu.core.arrays import Array, Design, PerRow, Positions, Scalar
from avu.core.rows import Rows
from avu.errors import ConvergenceError
from avu.mode.correction import weigh
from avu.mode.descent import Objective
from avu.mode.heads import Classifier
from avu.mode.point import Downdate, Mode, learn
from avu.models.glm import simulate_labels
from avu.runtime.compilation import compiled
from avu.training.simulation import log_uniform, simulate_columns, standardised
from avu.unlearners.invariants import Parameters

# The estimate is trained to be above the error this often. Its loss has a small weight, since it
# shares the network's layers.
_COVERAGE, _GUESS_WEIGHT = 0.98, 0.5
_REQUESTS = 24


class Example(NamedTuple):
    """With weights a, the error as a share of Newton's is 1 - 2 a.b + a' G a."""

    features: Float[Array, "j feature"]
    scales: Float[Array, " j"]
    gram: Float[Array, "term term"]
    target: Float[Array, " term"]


class Scores(NamedTuple):
    loss: PerRow
    share_of_newton: PerRow


@dataclass(frozen=True)
class HeadSampler:
    """Tables of at most `parameters` and `rows`, each with some requests and their refits."""

    model: Classifier
    parameters: int
    rows: int
    erased: int
    batch_size: int
    every: int = 1

    def table(self, rng: np.random.Generator) -> list[Example]:
        n_classes = len(self.model.logits)
        widest = self.parameters // (n_classes - 1)
        c = round(log_uniform(rng, min(widest, 3 if rng.random() < 0.35 else widest / 3), widest))
        n = round(log_uniform(rng, min(max(300, 8 * c), self.rows), self.rows))
        x, y = _simulated(rng, n, c, n_classes)
        rows = Rows.of(np.column_stack([np.ones(n), x]), y)
        ridge = 1.0 if rng.random() < 0.5 else log_uniform(rng, 0.1, 10) ** -2
        try:
            mode = learn(Objective(self.model, ridge, [rows]), c + 1, proved=False)
        except ConvergenceError:
            return self.table(rng)
        slopes = self.model.loss(self.model.predictors(mode.w, rows), rows)[1]
        influence = np.vecdot(slopes, np.vecdot(mode.inverse.of_rows(rows.x), slopes[:, None]))
        requests = (_request(rng, rows, influence, self.erased) for _ in range(_REQUESTS))
        return list(filter(None, (example(mode, rows, index) for index in requests)))

    def batches(
        self, rng: np.random.Generator, tables: Sequence[list[Example]], count: int
    ) -> Iterable[Example]:
        bank = jax.tree.map(lambda *parts: np.stack(parts), *sum(tables, []))
        draws = rng.integers(len(bank.target), size=(count, self.batch_size))
        return (Example(*(part[chosen] for part in bank)) for chosen in draws)


def example(mode: Mode, rows: Rows, index: Positions) -> Example | None:
    """None if Newton's step is within rounding of the refit, or the refit does not converge."""
    downdate = Downdate.of(mode, rows.take(index))
    (directions, features, scales), inverse = downdate.terms, downdate.mode.inverse
    start, objective = (
        mode.w + downdate.step,
        Objective(mode.head, mode.ridge, [rows.without(index)]),
    )
    first = objective.descend(start, inverse, np.inf).error
    refit = objective.descend(start, inverse, 1e-4 * first, 50)
    if not (first > 1e-22 and refit.error <= 1e-4 * first):
        return None
    newton, flat = refit.moved**2, directions.reshape(-1, *mode.w.shape)
    gram = np.tensordot(flat, inverse.times(flat), ((1, 2), (1, 2))) / newton
    target = np.tensordot(flat, refit.w - start, 2) / newton
    parts = features, scales / (newton / 2), gram, target
    return Example(*(np.asarray(part, np.float32) for part in parts))


@dataclass(frozen=True)
class HeadObjective:
    """The log of the error, and the pinball loss of its estimate (Koenker and Bassett 1978)."""

    @compiled(0, 1)
    def gradient(
        self, model: Classifier, parameters: Parameters, tasks: Example
    ) -> tuple[Parameters, Scores]:
        def total(parameters: Parameters) -> tuple[Scalar, Scores]:
            scores = jax.vmap(scored, (None, 0))(parameters, tasks)
            return scores.loss.sum(), scores

        return jax.grad(total, has_aux=True)(parameters)


def scored(parameters: Parameters, task: Example) -> Scores:
    weights, guess = weigh(parameters, task.features, task.scales)
    a = weights.ravel()
    share = jnp.maximum(1 + a @ (task.gram @ a - 2 * task.target), 1e-4)
    short = jax.lax.stop_gradient(jnp.log(share)) - guess
    pinball = jnp.maximum(_COVERAGE * short, (_COVERAGE - 1) * short)
    # A plain logarithm would trade harm to one request for a large gain on another.
    return Scores(jnp.log(share + 0.03) + jnp.log1p(share) + _GUESS_WEIGHT * pinball, share)


def _simulated(rng: np.random.Generator, n: int, c: int, n_classes: int) -> tuple[Design, PerRow]:
    """Mostly embeddings of clustered classes, and otherwise awkward or plain tables."""
    kind = rng.random()
    if kind < 0.3:
        x, scores = simulate_columns(rng, n, c, n_classes)
        if kind < 0.1:
            x = rng.normal(size=(n, c))
            scores = standardised(x @ rng.normal(size=(c, n_classes)))
        return standardised(x), simulate_labels(rng, scores / 2)
    size, n_clusters = round(log_uniform(rng, 8, 400)), n_classes * rng.integers(1, 6)
    spectrum = np.arange(1, size + 1) ** -rng.uniform(0.2, 1.0)
    spectrum /= np.linalg.norm(spectrum)
    cluster = rng.choice(n_clusters, n, p=rng.dirichlet(np.full(n_clusters, 10.0)))
    centres = rng.normal(size=(n_clusters, size)) * spectrum ** rng.uniform(1, 2)
    centres *= log_uniform(rng, 0.5, 2.5) / np.linalg.norm(centres, axis=1).mean()
    shapes = np.exp(rng.uniform(0, 0.6) * rng.normal(size=(n_clusters, size))) * spectrum
    sizes = np.exp(rng.uniform(0, 0.4) * rng.normal(size=(n, 1)))
    latent = centres[cluster] + sizes * shapes[cluster] * rng.normal(size=(n, size))
    x = latent @ rng.normal(size=(size, c)) + log_uniform(rng, 0.01, 0.5) * rng.normal(size=(n, c))
    x += rng.uniform(0, 1) * rng.normal(size=c)
    x = (x.clip(0), x.clip(0), x.clip(0, 1), np.tanh(x), x)[rng.integers(5)]
    if rng.random() < 0.25:
        x = x / (np.linalg.norm(x, axis=1, keepdims=True) + 1e-9)
    else:
        x = (x - x.mean(0) * (rng.random() < 0.4)) * log_uniform(rng, 0.15, 2)
    noisy = rng.random(n) < rng.choice([0, 0.003, 0.02])
    return x, np.where(noisy, rng.integers(n_classes, size=n), cluster % n_classes)


def _request(rng: np.random.Generator, rows: Rows, influence: PerRow, most: int) -> Positions:
    """Up to a fifth of the rows: at random, of one class, far out, or the most influential."""
    n, kind = len(rows.y), rng.random()
    size, order = round(log_uniform(rng, 1, min(most, n / 5))), rng.random(n)
    if kind < 0.2:
        order += rows.y != rng.choice(rows.y)
    elif kind < 0.27:
        order = np.asarray(rows.x @ rng.normal(size=rows.x.shape[1]))
    elif kind < 0.4:
        size, order = round(size**0.6), -influence * order ** rng.choice([0, 4])
    return np.argsort(order)[: size if kind >= 0.27 else max(1, size // 3)]

"""A short descent from W_l towards the retrained network, with every setting learnt.

A small network reads a few numbers about the request, the step and the layer. It gives
coefficients, not coordinates, so the same parameters serve any width and any order of the units.
"""

from collections.abc import Sequence
from typing import NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float

from avu.core.arrays import Array, Code, Matrix, PerRow, Scalar, Vector
from avu.core.rows import Rows
from avu.scrubbing.classifier import MOMENTUM, Classifier, Logits, Sgd
from avu.scrubbing.scrubs import FORWARD, Knowledge, evenly_drawn
from avu.unlearners.invariants import Parameters, as_function, initial_parameters

# Chosen by hand: the most input directions of a layer that keep a curvature of their own, and
# how many other rows a step reads for each erased one.
_RANK, _PER_ERASED = 96, 24
# Chosen by hand: the share of the reads that is spread evenly over the rows.
_EVEN = 0.2
_TINY, _NEVER = 1e-12, 30.0


class Coefficients(NamedTuple):
    """The network's outputs, each zero before training.

    Their order, and the scales that they get below, are part of the stored format.
    """

    reset: Array
    rate: Array
    damping: Array
    momentum: Array
    radius: Array
    shrink: Array
    decay: Array
    anchor: Array
    pull: Array
    polish: Array
    trust: Array
    sharpen: Array
    smooth: Array
    contract: Array
    ascent: Array
    memory: Array
    margin: Array
    banish: Array
    spread: Array
    cover: Array


_N_INPUTS, _N_OUTPUTS = 13, len(Coefficients._fields)


class Layer(NamedTuple):
    """One layer's part of what a descent starts from. A dense one has its bias as its first row.

    At W_l, `pull` is what the erased rows added to Lhat's gradient, and `residual` is the whole
    of that gradient, which SGD left.
    """

    weights: Matrix
    origin: Matrix
    pull: Matrix
    residual: Matrix
    fisher: Matrix
    curvature: Matrix
    bases: tuple[Matrix, Matrix] | None

    def solve(self, gradient: Matrix, damping: Scalar) -> Matrix:
        """(B + damping)^-1 gradient. Directions that are not kept get the least kept curvature."""
        scale = 1 / (self.curvature + damping)
        if self.bases is None:
            return scale * gradient
        left, right = self.bases
        turned = gradient @ right
        return (scale[0] * turned + left @ ((scale - scale[0]) * (left.T @ turned))) @ right.T


class Start(NamedTuple):
    """All that a descent reads of W_l, T(D) and the request. `learned` are W_l's logits on that."""

    layers: Sequence[Layer]
    features: Float[Array, " feature"]
    erased: Rows
    learned: Logits
    n_retained: Scalar
    seed: Code


class Budget(NamedTuple):
    """So many `steps`, within this `share` of the row-gradients of a retrain on up to `n_rows`."""

    steps: int
    share: float
    n_rows: int

    def rows(self, learner: Sgd) -> int:
        """The most that a descent can read."""
        return max(self.steps, int(self.share * learner.epochs * self.n_rows))


class Descent(NamedTuple):
    """`spread` is the noise that imitates retraining's, and `cover` what lambda = 1 adds."""

    mean: Vector
    spread: Vector
    cover: Vector
    cost: Scalar


class _Queue(NamedTuple):
    """Which rows a step reads. Most of the gradient comes from those in doubt, so their turn comes
    sooner. A row counts for the steps that it `waited`, so all count equally in the end.
    """

    doubt: PerRow
    waited: PerRow

    @classmethod
    def of(cls, doubt: PerRow, weight: PerRow, size: Scalar, key: jax.Array) -> "_Queue":
        favour = _favour(doubt, weight)
        period = favour.sum() / (size * favour + _TINY)
        return cls(
            doubt, 1 + (period - 1).clip(0) * jax.random.uniform(key, doubt.shape, doubt.dtype)
        )

    def next(self, weight: PerRow, most: int, size: Scalar) -> tuple[jax.Array, PerRow]:
        """The rows, and their weights. Only the first `size` count."""
        at = jax.lax.top_k(self.waited * _favour(self.doubt, weight), most)[1]
        return at, (np.arange(most) < size) * (self.waited * weight / weight.sum())[at]

    def after(self, at: jax.Array, read: Array, doubt: PerRow) -> "_Queue":
        at = jnp.where(read, at, len(self.doubt))
        doubt, waited = (
            jnp.asarray(old).at[at].set(new, mode="drop")
            for old, new in zip(self, (doubt, 0), strict=True)
        )
        return _Queue(doubt, waited + 1)


_State: TypeAlias = tuple[list[Matrix], list[Matrix], _Queue]


def _favour(doubt: PerRow, weight: PerRow) -> PerRow:
    root = jnp.sqrt(doubt + _TINY)
    return (weight > 0) * (_EVEN + (1 - _EVEN) * root * weight.sum() / (weight @ root))


def untrained_descent(width: int, depth: int, seed: int) -> Parameters:
    return initial_parameters(_N_INPUTS, _N_OUTPUTS, width, depth, seed)


def start_of(learner: Sgd, known: Knowledge) -> Start:
    model, n, erased = learner.model, known.retained.n_rows, known.request
    residual = known.stored.gradient / known.stored.n_rows
    residual += learner.decay * (known.weights - known.origin)
    pull = residual - known.retained_gradient(learner.decay)
    fisher = jnp.maximum(known.retained.fisher / n, 0)
    vectors = known.weights, known.origin, pull, residual, fisher, known.curvature.values
    pairs = zip(model.dense, known.curvature.bases, strict=False)
    factored, layers = {dense.places.min(): (dense, bases) for dense, bases in pairs}, []
    for first, last in model.spans:
        parts, bases = [vector[first:last, None] for vector in vectors], None
        if first in factored:
            dense, (left, right) = factored[first]
            parts = [part.reshape(dense.places.shape) for part in parts]
            parts[-1] = jnp.roll(parts[-1], -dense.has_bias, 0)[-_RANK:]
            bases = jnp.roll(left, +dense.has_bias, 0)[:, -_RANK:], right
        layers.append(Layer._make([*parts, bases]))
    learned = model.logits(known.weights, erased.x)
    return Start(layers, _features(model, known, learned), erased, learned, n, known.seed)


def _features(model: Classifier, known: Knowledge, learned: Logits) -> Float[Array, " feature"]:
    """The request's size, whether it is of one class, and how hard its rows were to fit."""
    erased, m, n = known.request, known.erased.n_rows, known.stored.n_rows
    counts = _counts(model, erased)
    odd = n * known.erased.fisher.sum() / (m * known.stored.fisher.sum() + _TINY)
    return jnp.stack(
        [
            jnp.log(20 * m / n),
            2 * (counts * (counts - 1)).sum() / jnp.maximum(m * (m - 1), 1),
            3 * erased.weight @ _doubt(model, learned, erased.y) / m,
            jnp.log(odd.clip(0.3, 100)),
        ]
    )


def descend(
    learner: Sgd, budget: Budget, parameters: Parameters, start: Start, rows: Rows
) -> Descent:
    """Go part of the way back to W_0, then take preconditioned steps with momentum.

    A step follows (B + damping)^-1 g, where B is the retained rows' Kronecker-factored curvature
    (Martens and Grosse 2015), and g is a learnt mixture of:
    - the gradient on a batch of `rows`, towards their labels and towards W_l's predictions;
    - the stored gradients, which put back the pull that those predictions leave out;
    - the gradients of a batch of the erased rows' margins;
    - the decay.
    """
    model, layers, steps, erased = learner.model, start.layers, budget.steps, start.erased
    absent = (_counts(model, rows) == 0) & (_counts(model, erased) > 0)
    plan, m, n = (
        _plan(parameters, start, steps, absent.any()),
        erased.weight.sum(),
        start.n_retained,
    )
    keys = jax.random.split(jax.random.key(start.seed), 4)
    most = min(budget.rows(learner) // steps, len(rows.y))
    few = -(-most // _PER_ERASED)
    # The erased rows' sums are paid for, and so is one pass of the candidates through W_l.
    fixed = m + steps * few
    left = jnp.maximum(budget.share * learner.epochs * n - fixed, 2 * steps)
    rows = _candidates(rows, budget.rows(learner), left, keys[0])
    spent = FORWARD * jnp.count_nonzero(rows.weight).astype(m.dtype)
    size = ((left - spent) // steps).clip(1, most)
    teacher = model.logits(_joined([layer.weights for layer in layers]), rows.x) - _NEVER * absent
    gone = evenly_drawn(erased.weight, (steps, few), keys[2])
    own = rows.weight[:, None] * jax.nn.one_hot(rows.y.astype(int), model.n_outputs, dtype=m.dtype)
    centres = (own / (own.sum(0) + _TINY)).T @ rows.x
    # Below this curvature, the learner itself does not converge.
    path = learner.learning_rate / (1 - MOMENTUM) * learner.epochs * n / learner.batch / 2
    least = learner.decay + 1 / path

    def gradients(
        weights: list[Matrix], queue: _Queue, t: Code, c: Coefficients
    ) -> tuple[list[Matrix], _Queue]:
        at, weight = queue.next(rows.weight, most, size)
        batch, pushed = rows.take(at), erased.take(gone[t])
        x = batch.x + 0.1 * c.contract * (centres[batch.y.astype(int)] - batch.x)
        x, dropping = jnp.concatenate([x, pushed.x]), jax.random.fold_in(keys[3], t)
        logits, pull_back = jax.vjp(lambda w: model.logits(_joined(w), x, dropping), weights)
        kept = (
            _kept_slopes(c, logits[:most] + c.banish * absent, teacher[at], batch.y)
            * weight[:, None]
        )
        away = _erased_slopes(c, logits[most:], start.learned[gone[t]], pushed.y)
        doubt = jax.lax.stop_gradient(_doubt(model, logits[:most], batch.y))
        slopes = jnp.concatenate([kept, away * m / (n * few)])
        return pull_back(slopes)[0], queue.after(at, weight > 0, doubt)

    def step(state: _State, t: jax.Array) -> tuple[_State, None]:
        now = [Coefficients(*part) for part in plan[t]]
        pace, trust, moved = (1 - t / steps).astype(m.dtype), _trust(now[-1]), []
        slopes, queue = gradients(state[0], state[2], t, now[-1])
        for layer, c, w, v, g in zip(layers, now, *state[:2], slopes, strict=True):
            g += (1 - trust) * learner.decay * jnp.exp(c.decay / 2) * (w - layer.origin)
            g += trust * learner.decay * jnp.exp(c.anchor) * (w - layer.weights)
            g += trust * (0.5 * c.polish * layer.residual - (1 + 0.5 * c.pull) * layer.pull)
            move = layer.solve(g, 6 * least * jnp.exp(c.damping))
            # The curvature is W_l's, so a step that would change the predictions much is cut.
            move /= jnp.sqrt(1 + jnp.vdot(g, move) / jnp.exp(c.radius))
            v = jax.nn.sigmoid(0.5 + c.momentum) * v + move
            shrink = 0.3 / steps * c.shrink * (w - layer.origin)
            moved.append((w - pace * (0.2 * jnp.exp(c.rate) * v + shrink), v))
        return ([w for w, _ in moved], [v for _, v in moved], queue), None

    first, last = Coefficients(*plan[0].T), Coefficients(*plan[-1].T)
    starts = [
        layer.weights + share * (layer.origin - layer.weights)
        for layer, share in zip(layers, jax.nn.sigmoid(2 * first.reset - 3), strict=True)
    ]
    queue = _Queue.of(_doubt(model, teacher, rows.y), rows.weight, size, keys[1])
    (ends, _, _), _ = jax.lax.scan(
        step, (starts, [0 * w for w in starts], queue), jnp.arange(steps)
    )
    width = (_joined([layer.fisher for layer in layers]) + learner.decay) ** -0.25
    sizes = np.diff(model.spans).ravel()
    spread, cover = (
        width * _joined([jnp.full(k, level) for k, level in zip(sizes, levels, strict=True)])
        for levels in (1e-3 * jnp.exp(last.spread), 0.2 * jnp.exp(last.cover))
    )
    cost = (fixed + spent + steps * size) / (learner.epochs * n)
    return Descent(_joined(ends), spread, cover, cost)


def _plan(
    parameters: Parameters, start: Start, steps: int, whole: Array
) -> Float[Array, "step layer output"]:
    """`whole` says that a class is erased. How hard that class was then says nothing of memory."""
    features = jnp.where(whole & (np.arange(4) >= 2), 0, start.features)
    time, count = np.linspace(0, 1, steps)[:, None], len(start.layers)
    diagonal = np.array([layer.bases is None for layer in start.layers])
    inputs = [
        *features,
        *(np.cos(np.pi * k * time) for k in (1, 2, 3)),
        np.exp(-10 * time),
        np.exp(10 * (time - 1)),
        np.arange(count) == 0,
        np.arange(count) == count - 1,
        diagonal,
        1.0,
    ]
    stacked = jnp.stack([jnp.broadcast_to(jnp.float32(x), (steps, count)) for x in inputs], -1)
    outputs = as_function(parameters)(stacked.reshape(-1, _N_INPUTS))
    plan = Coefficients(*5 * jnp.tanh(outputs.T / 5).reshape(_N_OUTPUTS, steps, count))
    # Training does not find its way from editing W_l to leaving it, so memorised rows start there.
    memorised = 4 * jax.nn.sigmoid(4 * (features[-1] - 1))
    plan = plan._replace(reset=plan.reset + memorised, trust=plan.trust - memorised)
    # A diagonal understates the curvature. Full steps on it diverge, and then teach nothing.
    plan = plan._replace(radius=plan.radius - np.float32(3.5) * diagonal)
    # Predictions that leave out an erased class already hold its pull.
    return jnp.stack(plan._replace(pull=plan.pull - 2 * whole), -1)


def _candidates(rows: Rows, most: int, count: Scalar, key: jax.Array) -> Rows:
    """Up to `count` rows from a random place on, in an array of at most `most`."""
    n = len(rows.y)
    if n > most:
        rows = rows.take((jax.random.randint(key, (), 0, n) + np.arange(most)) % n)
    return rows._replace(weight=rows.weight * (jnp.cumsum(rows.weight > 0) <= count))


def _counts(model: Classifier, rows: Rows) -> Float[Array, " k"]:
    return rows.weight @ jax.nn.one_hot(rows.y.astype(int), model.n_outputs, dtype=rows.x.dtype)


def _doubt(model: Classifier, logits: Logits, y: PerRow) -> PerRow:
    return jax.nn.sigmoid(-model.margins_of(logits, y))


def _joined(parts: Sequence[Matrix]) -> Vector:
    return jnp.concatenate([part.ravel() for part in parts])


def _trust(c: Coefficients) -> Scalar:
    """The share of a row's target that is W_l's prediction, and not its label."""
    return jax.nn.sigmoid(2 + 2 * c.trust)


def _kept_slopes(c: Coefficients, logits: Logits, teacher: Logits, y: PerRow) -> Logits:
    """The cross-entropy's slope in the logits."""
    own = jax.nn.one_hot(y.astype(int), logits.shape[1], dtype=logits.dtype)
    taught = jax.nn.softmax(logits) - jax.nn.softmax(teacher * jnp.exp(0.1 * c.sharpen))
    labelled = jax.nn.softmax(logits + 0.5 * c.smooth * own) - own
    return labelled + _trust(c) * (taught - labelled)


def _erased_slopes(c: Coefficients, logits: Logits, learned: Logits, y: PerRow) -> Logits:
    """Three pushes on an erased row's margin: while it is still fitted, by how hard it pulled
    on W_l, and regardless. A row that is fitted well has no gradient, but its margin has one.
    """
    own = jax.nn.one_hot(y.astype(int), logits.shape[1], dtype=bool)
    now, before = ((own * jax.nn.softmax(z)).sum(1, keepdims=True) for z in (logits, learned))
    push = 0.5 * (c.ascent * now * (1.1 - now) + c.memory * (1 - before) + 0.05 * c.margin)
    return _trust(c) * push * (own - jax.nn.softmax(logits, where=~own))

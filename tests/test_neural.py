"""Networks: statistics against autodiff, scrubs against closed forms, and their files."""

import functools
import gzip
import struct
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from scipy.optimize import minimize
from scipy.special import log_softmax
from scipy.stats import multivariate_normal, norm

from avu.core.archive import read_archive
from avu.core.errors import InputError
from avu.core.rows import Rows
from avu.scrubbing.amortized import AmortizedRepair, exposure, lagrangian_bound
from avu.scrubbing.baselines import (
    FisherScrub,
    NegGradPlus,
    NewtonScrub,
    ScrubKd,
    SynapticDampening,
)
from avu.scrubbing.classifier import Classifier, Sgd
from avu.scrubbing.descent import Budget, untrained_descent
from avu.scrubbing.networks import ConvNet, Mlp, _by_patches
from avu.scrubbing.per_weight import PerWeightScrub
from avu.scrubbing.readouts import predictive_kl
from avu.scrubbing.risk import learnt_prior, risk_certificate
from avu.scrubbing.scrubs import Scrubbed, information, knowledge_of, stored_sums, sums_of
from avu.scrubbing.stand_ins import moments_of, stand_ins
from avu.scrubbing.trials import Bench
from avu.tables.arrays import read_labelled
from avu.unlearners.invariants import from_arrays

pytestmark = pytest.mark.usefixtures("float64")
NOISE = {"lambda": 1e-4, "spread": 0.5, "damping": 0.0, "exponent": 0.5}


def blobs(n=60, classes=3):
    rng = np.random.default_rng(0)
    y = rng.integers(classes, size=n)
    x = rng.normal(size=(n, 4)) + 2 * np.eye(4)[y]
    return Rows.of(x, y).each(np.float32)


class Mixed(nnx.Module):
    """A convolution, a norm, and dense layers with and without a bias."""

    def __init__(self, n_inputs, n_classes, rngs):
        self.filter = nnx.Conv(1, 2, 2, rngs=rngs)
        self.norm = nnx.LayerNorm(2 * n_inputs, rngs=rngs)
        self.hidden = nnx.Linear(2 * n_inputs, 5, use_bias=False, rngs=rngs)
        self.last = nnx.Linear(5, n_classes, rngs=rngs)

    def __call__(self, x):
        return self.last(
            jnp.tanh(self.hidden(self.norm(self.filter(x[..., None]).reshape(len(x), -1))))
        )


class LeastSquares(Classifier):
    """Half the squared error of one-hot targets, for which the scrubs have closed forms."""

    def losses_of(self, logits, y):
        labels = jax.nn.one_hot(y.astype(int), self.n_outputs, dtype=logits.dtype)
        return ((logits - labels) ** 2).sum(-1) / 2

    def curvature_roots(self, logits):
        return jnp.eye(self.n_outputs, dtype=logits.dtype)[:, None] + 0 * logits


@pytest.fixture(scope="module")
def quadratic(float64):
    learner = Sgd(LeastSquares(Mlp, 4, 3), 1500, 60, 0.1, 0.05)
    return learner, Bench(learner, "kronecker", 0.25).trial(blobs(), np.arange(15), np.arange(2))


def ridge(rows, origin, decay):
    """Flax orders a layer's bias before its kernel."""
    x, labels = np.column_stack([np.ones(len(rows.y)), rows.x]), np.eye(3)[rows.y.astype(int)]
    hessian = x.T @ x / len(x) + decay * np.eye(5)
    return np.linalg.solve(
        hessian, x.T @ labels / len(x) + decay * origin.reshape(5, 3)
    ).ravel(), hessian


def test_on_a_quadratic_loss_the_newton_scrub_without_noise_is_retraining(quadratic):
    learner, trial = quadratic
    scrubbed = trial.scrubbed(learner, NewtonScrub(), {**NOISE, "lambda": 0.0})
    for member in range(2):
        truth = ridge(blobs().take(slice(15, None)), np.asarray(trial.known.origin[member]), 0.05)[
            0
        ]
        np.testing.assert_allclose(scrubbed.mean[member], truth, atol=1e-5)
        np.testing.assert_allclose(trial.retrained[member], truth, atol=1e-4)
        assert np.abs(trial.known.weights[member] - truth).max() > 0.01
    assert np.abs(trial.retrained[0] - trial.retrained[1]).max() > 0.01


@pytest.mark.parametrize("method", [NewtonScrub(), FisherScrub()], ids=lambda method: method.name)
def test_the_noise_and_the_information_follow_their_equations(quadratic, method):
    learner, trial = quadratic
    scrubbed = jax.tree.map(lambda part: part[0], trial.scrubbed(learner, method, NOISE))
    curvature = np.kron(ridge(blobs().take(slice(15, None)), np.zeros(15), 0.05)[1], np.eye(3))
    if method.name == "fisher_scrub":
        curvature = np.diag(np.diag(curvature) - 0.05)
    values, vectors = np.linalg.eigh(curvature)
    covariance = np.sqrt(1e-4 * 0.25) * vectors / np.sqrt(values) @ vectors.T
    draws = jax.vmap(lambda key: scrubbed.deviation(learner.model, key))(
        jax.random.split(jax.random.key(0), 20_000)
    )
    np.testing.assert_allclose(
        np.cov(np.asarray(draws).T), covariance, atol=0.05 * covariance.max()
    )
    gap, density = np.full(15, 0.1, np.float32), multivariate_normal(cov=covariance).logpdf
    assert float(information(learner.model, scrubbed, scrubbed.mean + gap)) == pytest.approx(
        density(0 * gap) - density(gap), rel=1e-3
    )
    assert information(learner.model, Scrubbed.exactly(gap), 2 * gap) == np.inf


def test_the_fisher_of_any_module_matches_autodiff_and_downdates_exactly():
    model, rows = Classifier(Mixed, 4, 3), blobs(12)
    weights = model.initial(0)
    sums = jax.jit(lambda part: sums_of(model, weights, part, "kronecker"))
    slopes = np.asarray(
        jax.jit(jax.jacrev(lambda at: jax.nn.log_softmax(model.logits(at, rows.x))))(weights)
    )
    fisher = np.einsum("nk,nkp->p", jax.nn.softmax(model.logits(weights, rows.x)), slopes**2)
    assert [layer.places.shape for layer in model.dense] == [(8, 5), (6, 3)]
    np.testing.assert_allclose(sums(rows).fisher, fisher, rtol=1e-3, atol=1e-6)
    downdated, direct = (
        sums(rows).less(sums(rows.without(slice(4, None)))),
        sums(rows.without(slice(4))),
    )
    for own, other in zip(jax.tree.leaves(downdated), jax.tree.leaves(direct), strict=True):
        np.testing.assert_allclose(own, other, atol=1e-4)


def test_the_first_scrub_ignores_the_order_of_hidden_units_and_starts_with_no_shift():
    model, rows = Classifier(functools.partial(Mlp, hidden=(6,)), 4, 3), blobs()
    learner, rng = Sgd(model, 5, 20, 0.1, 0.01), np.random.default_rng(0)
    first, second = (layer.places for layer in model.dense)
    order, units = np.arange(model.size), rng.permutation(6)
    order[first], order[second[:6]] = first[:, units], second[units]
    weights, origins = (
        np.asarray(part[0])[np.stack([np.arange(model.size), order])]
        for part in (learner.ensemble(rows, np.arange(1)), learner.origins(np.arange(1)))
    )
    erased = rows.take(slice(10))
    known = knowledge_of(
        model, weights, origins, stored_sums(model, "kronecker", weights, rows), erased
    )
    untrained, settings = PerWeightScrub.untrained(32, 3, 0), {"lambda": np.float32(1e-6)}
    np.testing.assert_array_equal(
        untrained.each_member(learner, known, erased, settings).mean, weights
    )
    path = Path(__file__).parent / "fixtures" / "scrubber-v1.npz"
    trained = PerWeightScrub(from_arrays(read_archive(path, "scrubber", 1)[1]))
    shifts = np.asarray(trained.each_member(learner, known, erased, settings).mean) - weights
    assert np.abs(shifts).max() > 1e-3
    np.testing.assert_allclose(shifts[1], shifts[0][order], atol=1e-4)


def test_dampening_follows_the_rows_own_gradients(quadratic):
    learner, trial = quadratic
    weights, rows = np.asarray(trial.known.weights[0]), blobs()
    x = np.column_stack([np.ones(60), rows.x])
    errors = x @ weights.reshape(5, 3) - np.eye(3)[rows.y.astype(int)]
    squares = (x[:, :, None] * errors[:, None]).reshape(60, 15) ** 2
    ratio = squares[:15].mean(0) / squares.mean(0)
    assert 0 < (ratio > 1.1).sum() < 15
    result = trial.scrubbed(learner, SynapticDampening(), {"selection": 1.1, "dampening": 0.5})
    expected = np.where(ratio > 1.1, 0.5 / ratio, 1) * weights
    np.testing.assert_allclose(result.mean[0], expected, rtol=1e-3)


def test_neggrad_plus_ends_at_the_minimum_of_its_objective(quadratic):
    learner, trial = quadratic
    result = trial.scrubbed(learner, NegGradPlus(1.0), {"rate": 0.01, "ascent": 0.2})
    x, labels = np.column_stack([np.ones(60), blobs().x]), np.eye(3)[blobs().y.astype(int)]
    weighted = x.T * np.repeat([-0.2 / 15, 0.8 / 45], [15, 45])
    pull = weighted @ labels + 0.05 * trial.known.origin[0].reshape(5, 3)
    truth = np.linalg.solve(weighted @ x + 0.05 * np.eye(5), pull).ravel()
    assert np.abs(result.mean[0] - truth).max() < np.abs(trial.retrained[0] - truth).max() / 5
    assert 0.99 < result.cost[0] <= 1


@pytest.fixture(scope="module")
def poisoned(float64):
    """A softmax regression with 15 wrong labels, and what minimises the other rows' objective."""
    bench = Bench(Sgd(Classifier(Mlp, 4, 3), 300, 60, 0.1, 0.05), "kronecker", 0.25)
    rows = bench.relabelled(np.random.default_rng(0), blobs(), np.arange(15))
    trial = bench.trial(rows, np.arange(15), np.arange(1))
    x, y = np.column_stack([np.ones(45), rows.x[15:]]), rows.y[15:].astype(int)
    origin, learned = np.float64(trial.known.origin[0]), np.float64(trial.known.weights[0])

    def minimum(distillation):
        teacher = np.exp(log_softmax(x @ learned.reshape(5, 3) / 4, 1))

        def objective(weights):
            logits = x @ weights.reshape(5, 3)
            taught = -16 * distillation * (teacher * log_softmax(logits / 4, 1)).sum(1)
            losses = taught - log_softmax(logits, 1)[np.arange(45), y]
            return losses.mean() + 0.025 * ((weights - origin) ** 2).sum()

        return minimize(objective, origin).x

    return bench, trial, minimum


def test_scrub_kd_ends_at_the_minimum_of_its_objective(poisoned):
    bench, trial, minimum = poisoned
    settings = {"rate": 0.1, "distillation": 1.0, "ascents": 1}
    result, truth = trial.scrubbed(bench.learner, ScrubKd(1.0), settings), minimum(1.0)
    assert np.abs(result.mean[0] - truth).max() < np.abs(minimum(0.0) - truth).max() / 10
    assert 0.99 < result.cost[0] <= 1


def test_even_untrained_the_repair_nears_the_retained_minimum_within_its_budget(poisoned):
    bench, trial, minimum = poisoned
    repair = AmortizedRepair(untrained_descent(4, 2, 0), Budget(32, 0.1, 60))
    result, truth = trial.scrubbed(bench.learner, repair, {}), minimum(0.0)
    before, after = (np.linalg.norm(w[0] - truth) for w in (trial.known.weights, result.mean))
    assert after < before / 4 and 0.09 < result.cost[0] <= 0.1


def test_stand_ins_have_the_retained_moments_and_no_trace_of_the_erased_rows():
    rows, kept = blobs(), blobs().take(slice(15, None))
    rows.x[:15] *= 100
    left = moments_of(rows, 3, "kronecker").less(moments_of(rows.take(slice(15)), 3, "kronecker"))
    drawn = jax.device_get(stand_ins(left, 60_000, 0))
    for k in range(3):
        own, true = drawn.x[drawn.y == k], kept.x[kept.y == k]
        np.testing.assert_allclose(own.mean(0), true.mean(0), atol=1e-3)
        np.testing.assert_allclose(np.cov(own.T), np.cov(true.T, ddof=0), atol=0.15)
        assert drawn.weight[drawn.y == k].sum() / 60_000 == pytest.approx(len(true) / 45, rel=1e-3)


def test_a_row_pushed_too_far_is_as_exposed_as_one_that_stays():
    """In each case the gaps to retraining are as large, so only the leak differs."""
    signs, both = np.array([1.0, -1.0]), np.ones((2, 2, 2))
    hidden = exposure(both, signs)
    stays = np.array([[signs] * 2, [-signs] * 2])
    assert exposure(stays, signs) == pytest.approx(exposure(-stays, signs))
    assert exposure(stays * [1, -1], signs) > hidden + 1
    assert exposure(both, signs, 2.0) == hidden
    assert exposure(stays, signs, 2.0) > exposure(stays, signs) + 1


def test_an_untrained_descent_does_not_wreck_a_convolutional_network():
    """If it did, training would have no gradient to start from."""
    rows = read_labelled("digits").train.take(slice(400))
    model = Classifier(functools.partial(ConvNet, shape=(8, 8)), 64, 10)
    bench = Bench(Sgd(model, 40, 32, 0.1, 1e-3), "kronecker", 0.1)
    trial = bench.trial(rows, np.arange(40), np.array([0]))
    repair = AmortizedRepair(untrained_descent(4, 2, 0), Budget(64, 0.1, 400))
    weights = trial.scrubbed(bench.learner, repair, {}).mean[0]
    assert jax.jit(model.mean_loss)(weights, trial.retained) < 0.1


def test_the_convolution_is_xlas_and_dropout_acts_only_in_training():
    rng = np.random.default_rng(0)
    images, kernel = rng.normal(size=(2, 7, 6, 3)), rng.normal(size=(3, 3, 3, 4))
    layout = "NHWC", "HWIO", "NHWC"
    truth = jax.lax.conv_general_dilated(images, kernel, (2, 2), "SAME", dimension_numbers=layout)
    own = jax.jit(lambda *pair: _by_patches(*pair, (2, 2), "SAME"))(images, kernel)
    np.testing.assert_allclose(own, truth, atol=1e-9)
    factory = functools.partial(ConvNet, shape=(2, 2), channels=(16,), dropout=0.5)
    model = Classifier(factory, 4, 3)
    logits = functools.partial(jax.jit(model.logits), rng.normal(size=model.size), blobs().x)
    noisy = np.array([logits(key) for key in jax.random.split(jax.random.key(0), 400)])
    assert noisy.std(0).mean() > 0.1
    assert np.abs(noisy.mean(0) - logits()).mean() < noisy.std(0).mean() / 5
    with pytest.raises(InputError, match="needs images"):
        Classifier(functools.partial(ConvNet, shape=(4,)), 4, 3).dense  # noqa: B018


def test_the_prior_sees_no_scored_or_erased_row_and_its_bound_is_valid_and_tight():
    rng, model = np.random.default_rng(0), Classifier(Mlp, 1, 2)
    y = rng.integers(2, size=4000)
    rows = Rows.of((2 * y - 1 + rng.normal(size=4000))[:, None], y).each(np.float32)
    bench, spare = Bench(Sgd(model, 1, 100, 0.1, 0.01), "diagonal", 0.1), rows.take(slice(1))

    def prior_of(table):
        retained = table.without(slice(1, 100))
        return learnt_prior(bench, retained, spare, np.arange(1), np.random.default_rng(0))

    prior, weights = prior_of(rows), np.float32([0, 0, -1, 1])
    hidden = np.isin(rows.x[:, 0], [*prior.scored.x[:, 0], *rows.x[1:100, 0]])
    again = prior_of(rows._replace(x=np.where(hidden[:, None], np.float32(9), rows.x)))
    jax.tree.map(np.testing.assert_array_equal, prior.gaussian, again.gaussian)
    bound = risk_certificate("risk", "m", model, weights, prior, rows, 0.999, rng)
    # No classifier of these two normal classes errs less than Phi(-1).
    assert norm.cdf(-1) < bound.value < norm.cdf(-1) + 0.1 and bound.terms["kl"] > np.log(97)


def test_bound_13_is_its_terms_and_only_an_estimate():
    gaps = np.random.default_rng(0).normal(0.1, 0.01, 100_000)
    result = lagrangian_bound("m", 0.2, 30.0, 50.0, gaps, 10, 0.95)
    assert result.kind == "estimate"
    assert result.value == pytest.approx(0.2 + (30 + 5 + 0.125 + np.log(20)) / 50, abs=1e-3)


def test_predictive_kl_has_the_unlearned_side_first_and_counts_a_nan_as_infinite():
    kls = predictive_kl(np.log([[0.5, 0.5], [np.nan, 1]]), np.log([[0.9, 0.1]] * 2))
    assert list(kls) == [pytest.approx(0.5 * np.log(25 / 9)), np.inf]


@pytest.mark.parametrize(
    ("factory", "message"),
    [
        (
            lambda n, k, rngs: nnx.Sequential(
                nnx.Linear(n, k, rngs=rngs), nnx.BatchNorm(k, rngs=rngs)
            ),
            "keeps state in layers.1",
        ),
        (lambda n, k, rngs: nnx.Linear(n, k + 1, rngs=rngs), r"not \(3, 3\)"),
        (lambda: None, "must be NNX"),
    ],
)
def test_a_module_that_cannot_be_scrubbed_is_refused(factory, message):
    with pytest.raises(InputError, match=message):
        Classifier(factory, 4, 3).dense  # noqa: B018


def write_idx(path, array, compress):
    content = (
        b"\0\0\x08" + struct.pack(f">B{array.ndim}I", array.ndim, *array.shape) + array.tobytes()
    )
    path.with_name(path.name + ".gz" * compress).write_bytes(
        gzip.compress(content) if compress else content
    )


@pytest.mark.parametrize("compress", [False, True])
def test_idx_and_npz_files_give_the_same_rows_and_damage_is_refused(tmp_path, compress):
    images, labels = np.arange(48, dtype=np.uint8).reshape(4, 3, 4), np.uint8([3, 7, 7, 3])
    for part in ("train", "t10k"):
        write_idx(tmp_path / f"{part}-images-idx3-ubyte", images, compress)
        write_idx(tmp_path / f"{part}-labels-idx1-ubyte", labels, compress)
    np.savez(tmp_path / "all.npz", x_train=images, y_train=labels, x_test=images, y_test=labels)
    for source in (tmp_path, tmp_path / "all.npz"):
        data = read_labelled(str(source))
        np.testing.assert_allclose(data.test.x, images.reshape(4, 12) / 255)
        assert (data.n_classes, list(data.train.y)) == (2, [0, 1, 1, 0])
    for path in (next(tmp_path.glob("train-images*")), tmp_path / "all.npz"):
        path.write_bytes(path.read_bytes()[:-20])
        with pytest.raises(InputError, match="truncated|not a readable"):
            read_labelled(str(tmp_path if "idx" in path.name else path))


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"images": np.ones((2, 2))}, "needs x and y"),
        ({"x": np.ones((3, 2)), "y": [0, 1]}, "one label for each row"),
        ({"x": [[1.0], [np.nan]], "y": [0, 1]}, "row 1 .* not finite"),
        ({"x": np.ones((2, 2)), "y": [1, 1]}, "two classes"),
        ({"x": np.array([[{}], [{}]]), "y": [0, 1]}, "plain arrays"),
    ],
)
def test_bad_arrays_are_refused(tmp_path, arrays, message):
    np.savez(tmp_path / "a.npz", **arrays)
    with pytest.raises(InputError, match=message):
        read_labelled(str(tmp_path / "a.npz"))

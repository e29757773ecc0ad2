"""Networks: statistics against autodiff, scrubs against closed forms, and their files."""

import functools
import gzip
import struct

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from scipy.optimize import minimize
from scipy.special import log_softmax
from scipy.stats import multivariate_normal, norm

from avu import functional as F
from avu.certificates.pac_bayes import lagrangian_bound
from avu.core.errors import InputError
from avu.core.gaussian import IndependentNormal
from avu.core.rows import Rows
from avu.learners.sgd import Sgd, momentum_sgd
from avu.models.architectures import ConvNet, Mlp, _by_patches
from avu.models.neural import NeuralClassifier
from avu.research.neural.comparison import predictive_kl
from avu.research.neural.risk import learnt_prior, risk_certificate
from avu.research.neural.training import exposure
from avu.research.neural.trials import TrialSetup
from avu.statistics.class_moments import class_moments, synthetic_rows
from avu.statistics.kronecker import fisher_sums
from avu.statistics.state import Statistic
from avu.tables.arrays import read_labelled
from avu.unlearners.polish import Polish
from avu.unlearners.scrubs.baselines import (
    FineTuning,
    FisherScrub,
    NegGradPlus,
    NewtonScrub,
    NoScrub,
    ScrubKd,
    ScrubRewind,
    ShortRetrain,
    SynapticDampening,
)
from avu.unlearners.scrubs.descent import AmortizedRepair, AmortizedScrub, untrained_descent
from avu.unlearners.scrubs.scrub import NoisyWeights, ScrubInputs
from avu.unlearners.unlearner import Request

pytestmark = pytest.mark.usefixtures("float64")
NOISE = {"lambda_": 1e-4, "spread": 0.5, "damping": 0.0, "exponent": 0.5}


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


class LeastSquares(NeuralClassifier):
    """Half the squared error of one-hot targets, for which the scrubs have closed forms."""

    def losses_of(self, logits, y):
        labels = jax.nn.one_hot(y.astype(int), self.n_labels, dtype=logits.dtype)
        return ((logits - labels) ** 2).sum(-1) / 2

    def curvature_roots(self, logits):
        return jnp.eye(self.n_labels, dtype=logits.dtype)[:, None] + 0 * logits


@pytest.fixture(scope="module")
def quadratic(float64):
    setup = TrialSetup(LeastSquares(Mlp, 4, 3), Sgd(1500, 60, 0.1), 0.05, 0.25)
    trial = setup.trial(blobs(), np.arange(15), np.arange(2))
    return setup, trial, setup.ensemble(trial.retained, trial.seeds)


def served(trial, method, number=0):
    return trial.member(number).serve(trial.setup.model, method)


def origin_of(trial, number=0):
    return np.asarray(trial.setup.model.initial(trial.seeds[number]))


def ridge(rows, origin, decay):
    """Flax orders a layer's bias before its kernel."""
    x, labels = np.column_stack([np.ones(len(rows.y)), rows.x]), np.eye(3)[rows.y.astype(int)]
    hessian = x.T @ x / len(x) + decay * np.eye(5)
    return np.linalg.solve(
        hessian, x.T @ labels / len(x) + decay * origin.reshape(5, 3)
    ).ravel(), hessian


def test_on_a_quadratic_loss_the_newton_scrub_without_noise_is_retraining(quadratic):
    setup, trial, retrained = quadratic
    for member in range(2):
        scrubbed = served(trial, NewtonScrub(**NOISE | {"lambda_": 0.0}), member).posterior
        truth = ridge(blobs().take(slice(15, None)), origin_of(trial, member), 0.05)[0]
        np.testing.assert_allclose(scrubbed.mean, truth, atol=1e-5)
        np.testing.assert_allclose(retrained[member], truth, atol=1e-4)
        assert np.abs(trial.weights[member] - truth).max() > 0.01
    assert np.abs(retrained[0] - retrained[1]).max() > 0.01


def test_a_network_is_learnt_unlearnt_twice_and_polished_by_the_public_functions():
    model, rows, method = LeastSquares(Mlp, 4, 3), blobs(), NewtonScrub(0.0, damping=0.0)
    origin = np.asarray(model.initial(0))

    def prior(n_rows):
        return IndependentNormal(origin, np.float32(0.05 * n_rows))

    # So few epochs stop short of the optimum, and the state carries the gradient that remains.
    state, fit = F.learn(model, rows, prior=prior(60), learner=Sgd(3, 20, 0.02), start=0)
    assert fit.status == 0 and fit.kl_estimate > 1
    for end in (10, 25):
        request = Request(rows.take(slice(60 - int(state.n_rows), end)), prior(60 - end))
        state, info = F.unlearn(model, state, request, unlearner=method)
        truth, hessian = ridge(rows.take(slice(end, None)), origin, 0.05)
        np.testing.assert_allclose(state.params, truth, atol=1e-4)
        assert info.status == 0 and state.params.dtype == np.float32
    precision = 35 * np.kron(hessian, np.eye(3))
    np.testing.assert_allclose(state.precision, precision, atol=1e-2)
    root = state.curvature.sample(np.eye(15))
    np.testing.assert_allclose(root.T @ root, np.linalg.inv(precision), atol=1e-5)
    kept, moved = rows.take(slice(25, None)), state.replace(mean=state.mean + 1)
    polished, _ = F.repair(model, moved, kept, method=Polish(passes=3))
    np.testing.assert_allclose(polished.params, truth, atol=1e-4)


def test_after_a_request_the_statistic_is_that_of_the_retained_rows():
    model, rows, learner = NeuralClassifier(Mixed, 4, 3), blobs(), Sgd(1, 20, 0.1)
    weights, origin = model.initial(0), model.initial(1)
    before, after = (IndependentNormal(origin, np.float32(0.05 * n)) for n in (60, 45))
    summarize = jax.jit(lambda *given: learner.summarize(model, *given, Statistic())[0])
    request = Request(rows.take(slice(15)), after)
    unlearn = jax.jit(lambda state: F.unlearn(model, state, request, unlearner=NoScrub())[0])
    own = unlearn(summarize(before, weights, rows))
    direct = summarize(after, weights, rows.without(slice(15)))
    parts = [(s.n_rows, s.summary, s.curvature.sums, s.curvature.values) for s in (own, direct)]
    jax.tree.map(functools.partial(np.testing.assert_allclose, rtol=1e-3, atol=1e-3), *parts)


def test_sgd_follows_its_momentum_and_its_cosine():
    weight, velocity = 1.0, 0.0
    for t in range(6):
        velocity = 0.9 * velocity + (t // 3 + 1) * weight + t % 3
        weight -= 0.1 * (1 + np.cos(np.pi * t / 6)) / 2 * velocity

    def loss_in(epoch):
        return lambda w, step: (epoch + 1) * w**2 / 2 + step * w

    assert momentum_sgd(loss_in, jnp.ones(()), 0.1, 2, 3) == pytest.approx(weight, rel=1e-5)


@pytest.mark.parametrize("kind", [NewtonScrub, FisherScrub], ids=lambda kind: kind.name)
def test_the_noise_and_the_information_follow_their_equations(quadratic, kind):
    (_, trial, _), method = quadratic, kind(**NOISE)
    scrubbed = served(trial, method).posterior
    curvature = np.kron(ridge(blobs().take(slice(15, None)), np.zeros(15), 0.05)[1], np.eye(3))
    if method.name == "fisher_scrub":
        curvature = np.diag(np.diag(curvature) - 0.05)
    values, vectors = np.linalg.eigh(curvature)
    covariance = np.sqrt(1e-4 * 0.25) * vectors / np.sqrt(values) @ vectors.T
    draws = jax.vmap(scrubbed.noise)(jax.random.split(jax.random.key(0), 20_000))
    np.testing.assert_allclose(
        np.cov(np.asarray(draws).T), covariance, atol=0.05 * covariance.max()
    )
    gap, density = np.full(15, 0.1, np.float32), multivariate_normal(cov=covariance).logpdf
    assert float(scrubbed.information(scrubbed.mean + gap)) == pytest.approx(
        density(0 * gap) - density(gap), rel=1e-3
    )
    assert NoisyWeights.exactly(gap).information(2 * gap) == np.inf


def test_the_fisher_of_any_module_matches_autodiff_and_downdates_exactly():
    model, rows = NeuralClassifier(Mixed, 4, 3), blobs(12)
    weights = model.initial(0)
    sums = jax.jit(lambda part: fisher_sums(model, weights, part, True))
    slopes = np.asarray(
        jax.jit(jax.jacrev(lambda at: jax.nn.log_softmax(model.logits(at, rows.x))))(weights)
    )
    fisher = np.einsum("nk,nkp->p", jax.nn.softmax(model.logits(weights, rows.x)), slopes**2)
    assert [(len(a), len(g)) for a, g in sums(rows).factors.values()] == [(8, 5), (6, 3)]
    np.testing.assert_allclose(sums(rows).diagonal, fisher, rtol=1e-3, atol=1e-6)
    downdated, direct = (
        sums(rows).less(sums(rows.without(slice(4, None)))),
        sums(rows.without(slice(4))),
    )
    for own, other in zip(jax.tree.leaves(downdated), jax.tree.leaves(direct), strict=True):
        np.testing.assert_allclose(own, other, atol=1e-4)


def test_dampening_follows_the_rows_own_gradients(quadratic):
    setup, trial, _ = quadratic
    weights, rows = np.asarray(trial.weights[0]), blobs()
    x = np.column_stack([np.ones(60), rows.x])
    errors = x @ weights.reshape(5, 3) - np.eye(3)[rows.y.astype(int)]
    squares = (x[:, :, None] * errors[:, None]).reshape(60, 15) ** 2
    ratio = squares[:15].mean(0) / squares.mean(0)
    assert 0 < (ratio > 1.1).sum() < 15
    result = served(trial, SynapticDampening(selection=1.1, dampening=0.5)).posterior
    expected = np.where(ratio > 1.1, 0.5 / ratio, 1) * weights
    np.testing.assert_allclose(result.mean, expected, rtol=1e-3)


def scrubbed_by(method, setup, trial):
    """The first network's weights, and their cost as a share of a retrain's."""
    info = served(trial, method)
    return info.posterior.mean, info.cost / (setup.learner.epochs * trial.retained.n_rows)


def test_neggrad_plus_ends_at_the_minimum_of_its_objective(quadratic):
    setup, trial, retrained = quadratic
    result, cost = scrubbed_by(NegGradPlus(setup.learner, 0.01, 0.2, budget=900), setup, trial)
    x, labels = np.column_stack([np.ones(60), blobs().x]), np.eye(3)[blobs().y.astype(int)]
    weighted = x.T * np.repeat([-0.2 / 15, 0.8 / 45], [15, 45])
    pull = weighted @ labels + 0.05 * origin_of(trial).reshape(5, 3)
    truth = np.linalg.solve(weighted @ x + 0.05 * np.eye(5), pull).ravel()
    assert np.abs(result - truth).max() < np.abs(retrained[0] - truth).max() / 5
    assert 0.99 < cost <= 1


@pytest.fixture(scope="module")
def poisoned(float64):
    """A softmax regression with 15 wrong labels, and what minimises the other rows' objective."""
    setup, rows = TrialSetup(NeuralClassifier(Mlp, 4, 3), Sgd(300, 60, 0.1), 0.05, 0.25), blobs()
    rows.y[:15] = (rows.y[:15] + np.random.default_rng(0).integers(1, 3, 15)) % 3
    trial = setup.trial(rows, np.arange(15), np.arange(1))
    x, y = np.column_stack([np.ones(45), rows.x[15:]]), rows.y[15:].astype(int)
    origin, learned = np.float64(origin_of(trial)), np.float64(trial.weights[0])

    def minimum(distillation):
        teacher = np.exp(log_softmax(x @ learned.reshape(5, 3) / 4, 1))

        def objective(weights):
            logits = x @ weights.reshape(5, 3)
            taught = -16 * distillation * (teacher * log_softmax(logits / 4, 1)).sum(1)
            losses = taught - log_softmax(logits, 1)[np.arange(45), y]
            return losses.mean() + 0.025 * ((weights - origin) ** 2).sum()

        return minimize(objective, origin).x

    return setup, trial, minimum


def test_scrub_kd_ends_at_the_minimum_of_its_objective(poisoned):
    setup, trial, minimum = poisoned
    method = ScrubKd(setup.learner, rate=0.1, distillation=1.0, ascents=1, budget=216)
    (result, cost), truth = scrubbed_by(method, setup, trial), minimum(1.0)
    assert np.abs(result - truth).max() < np.abs(minimum(0.0) - truth).max() / 10
    assert cost == pytest.approx(4 / 3 * 216 * 60 / (300 * 45))


def test_one_ascent_of_scrub_kd_moves_it(poisoned):
    setup, trial, _ = poisoned
    method = ScrubKd(setup.learner, rate=0.1, distillation=0.1, budget=24)
    without, with_one = (
        served(trial, method.replace(ascents=k)).posterior.mean for k in (0.0, 1.0)
    )
    assert np.linalg.norm(with_one - without) > 0.05 * np.linalg.norm(without - trial.weights[0])


def test_rewinding_takes_the_round_whose_error_is_that_on_unseen_rows(poisoned):
    setup, trial, _ = poisoned
    member, method = trial.member(0), ScrubRewind(setup.learner, 0.3, 0.1, 5.0, budget=24, seed=0)
    inputs = ScrubInputs.of(setup.model, member.state, member.request)
    rounds = method._rounds(setup.model, inputs._replace(others=(member.retained,) * 2))[0]

    def error(weights, rows):
        return float(np.mean(setup.model.logits(weights, rows.x).argmax(1) != rows.y))

    errors, chosen = np.array([error(w, trial.rows.take(trial.index)) for w in rounds]), set()
    for wrong in (0, 1):
        unseen = blobs(90).take(slice(60, None))
        unseen = unseen._replace(y=(unseen.y + wrong) % 3)
        result = member._replace(unseen=unseen).serve(setup.model, method).posterior.mean
        (at,) = np.flatnonzero(np.abs(rounds - result).max(1) < 1e-5)
        gaps = np.abs(errors - error(rounds[-1], unseen))
        assert gaps[at] == pytest.approx(gaps.min())
        chosen.add(at)
    assert len(chosen) == 1 + (np.ptp(errors) > 0)


@pytest.mark.parametrize("kind", [ShortRetrain, FineTuning], ids=lambda kind: kind.name)
def test_with_enough_steps_plain_training_is_retraining(poisoned, kind):
    setup, trial, minimum = poisoned
    result, _ = scrubbed_by(kind(setup.learner, 0.05, budget=600), setup, trial)
    np.testing.assert_allclose(result, minimum(0.0), atol=0.01)


def test_even_untrained_the_repair_nears_the_retained_minimum(poisoned):
    setup, trial, minimum = poisoned
    repair = AmortizedRepair(untrained_descent(4, 2, 0), setup.learner, budget=32)
    (result, _), truth = scrubbed_by(repair, setup, trial), minimum(0.0)
    before, after = (np.linalg.norm(w - truth) for w in (trial.weights[0], result))
    assert after < before / 4


def test_the_scrub_does_not_read_the_retained_rows(poisoned):
    setup, trial, _ = poisoned
    scrub, member = (
        AmortizedScrub(untrained_descent(4, 2, 0), setup.learner, budget=8),
        trial.member(0),
    )
    blind = member._replace(retained=member.retained.each(lambda part: np.nan * part))
    seeing, unseeing = (own.serve(setup.model, scrub).posterior.mean for own in (member, blind))
    assert (seeing == unseeing).all() and np.abs(seeing - trial.weights[0]).max() > 0.01


@pytest.mark.parametrize("covariances", [True, False])
def test_synthetic_rows_have_the_retained_moments_and_no_trace_of_the_erased_rows(covariances):
    rows, kept = blobs(900), blobs(900).take(slice(15, None))
    rows.x[:15] *= 100
    whole, erased = (class_moments(part, 3, covariances) for part in (rows, rows.take(slice(15))))
    drawn = jax.device_get(synthetic_rows(whole - erased, 0, 60_000))
    for k in range(3):
        own, true = drawn.x[drawn.y == k], kept.x[kept.y == k]
        np.testing.assert_allclose(own.mean(0), true.mean(0), atol=1e-3)
        covariance = np.cov(true.T, ddof=0) * (1 if covariances else np.eye(4))
        np.testing.assert_allclose(np.cov(own.T), covariance, atol=0.06)
        assert drawn.weight[drawn.y == k].sum() / 60_000 == pytest.approx(len(true) / 885, rel=1e-3)


def test_a_row_pushed_too_far_is_as_exposed_as_one_that_stays():
    """In each case the gaps to retraining are as large, so only the leak differs."""
    signs, both = np.array([1.0, -1.0]), np.ones((2, 2))
    hidden, stays = exposure(both, signs), np.array([signs, -signs])
    assert exposure(stays, signs) == pytest.approx(exposure(-stays, signs))
    assert exposure(stays * [1, -1], signs) > hidden + 1
    assert exposure(both, signs, 2.0) == hidden
    assert exposure(stays, signs, 2.0) > exposure(stays, signs) + 1


def test_an_untrained_descent_does_not_wreck_a_convolutional_network():
    """If it did, training would have no gradient to start from."""
    rows = read_labelled("digits").train.take(slice(400))
    model = NeuralClassifier(functools.partial(ConvNet, shape=(8, 8)), 64, 10)
    setup = TrialSetup(model, Sgd(40, 32, 0.1), 1e-3, 0.1)
    trial = setup.trial(rows, np.arange(40), np.array([0]))
    repair = AmortizedRepair(untrained_descent(4, 2, 0), setup.learner, budget=40)
    weights, _ = scrubbed_by(repair, setup, trial)
    assert jax.jit(model.mean_loss)(weights, trial.retained) < 0.1


def test_the_convolution_is_xlas_and_dropout_acts_only_in_training():
    rng = np.random.default_rng(0)
    images, kernel = rng.normal(size=(2, 7, 6, 3)), rng.normal(size=(3, 3, 3, 4))
    layout = "NHWC", "HWIO", "NHWC"
    truth = jax.lax.conv_general_dilated(images, kernel, (2, 2), "SAME", dimension_numbers=layout)
    own = jax.jit(lambda *pair: _by_patches(*pair, (2, 2), "SAME"))(images, kernel)
    np.testing.assert_allclose(own, truth, atol=1e-9)
    factory = functools.partial(ConvNet, shape=(2, 2), channels=(16,), dropout=0.5)
    model = NeuralClassifier(factory, 4, 3)
    logits = functools.partial(
        jax.jit(model.logits), rng.normal(size=model.n_parameters(4)), blobs().x
    )
    noisy = np.array([logits(key) for key in jax.random.split(jax.random.key(0), 400)])
    assert noisy.std(0).mean() > 0.1
    assert np.abs(noisy.mean(0) - logits()).mean() < noisy.std(0).mean() / 5
    with pytest.raises(InputError, match="needs images"):
        NeuralClassifier(functools.partial(ConvNet, shape=(4,)), 4, 3).dense  # noqa: B018


def test_the_prior_sees_no_scored_or_erased_row_and_its_bound_is_valid_and_tight():
    rng, model = np.random.default_rng(0), NeuralClassifier(Mlp, 1, 2)
    y = rng.integers(2, size=4000)
    rows = Rows.of((2 * y - 1 + rng.normal(size=4000))[:, None], y).each(np.float32)
    setup, spare = TrialSetup(model, Sgd(1, 100, 0.1, False), 0.01, 0.1), rows.take(slice(1))

    def prior_of(table):
        retained = table.without(slice(1, 100))
        return learnt_prior(setup, retained, spare, np.arange(1), np.random.default_rng(0))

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
        NeuralClassifier(factory, 4, 3).dense  # noqa: B018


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

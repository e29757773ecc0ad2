"""A user's own Flax network, against retraining and against sums over the retained rows."""

import re
import runpy

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import avu
from avu import functional as F
from avu.core import batches
from avu.statistics import network_state
from benchmarks import network_tasks as tasks
from benchmarks.network_tasks import TASKS, loss
from benchmarks.own_networks import Trial
from tests.conftest import ROOT


def perceptron(*widths, seed=0):
    rngs = nnx.Rngs(seed)
    layers = [nnx.Linear(a, b, rngs=rngs) for a, b in zip(widths, widths[1:], strict=False)]
    return nnx.Sequential(*[part for layer in layers for part in (layer, nnx.relu)][:-1])


def fitted(module, loss, x, y, steps=300):
    graph, params, rest = nnx.split(module, nnx.Param, ...)
    adam = optax.adam(1e-2)

    def step(carry, _):
        slope = jax.grad(lambda p: loss(nnx.merge(graph, p, rest)(x), y).mean())(carry[0])
        move, moments = adam.update(slope, carry[1])
        return (optax.apply_updates(carry[0], move), moments), None

    nnx.update(module, jax.lax.scan(step, (params, adam.init(params)), None, steps)[0][0])
    return module


def blobs(n=600, classes=3, width=6, seed=0):
    rng, y = np.random.default_rng(seed), np.arange(n) % classes
    centres = 2 * np.random.default_rng(1).normal(size=(classes, width))
    return np.float32(centres[y] + rng.normal(size=(n, width))), y


def summarized(module, loss, x, y=None, **options):
    model = F.network(module, loss, **options)
    return model, F.summarize(model, nnx.state(module, nnx.Param), x, y)[0]


def outputs(module, state, x):
    nnx.update(copy := nnx.clone(module), state.params)
    return np.asarray(copy(x))


@pytest.fixture(scope="module")
def small():
    x, y = blobs()
    module = fitted(perceptron(6, 16, 3), loss, x, y)
    return module, *summarized(module, loss, x, y), x, y


@pytest.mark.parametrize(
    ("name", "kind"),
    [
        ("perceptron", "mislabelled"),
        ("perceptron", "class"),
        ("convolutional", "class"),
        ("transformer", "mislabelled"),
    ],
)
def test_memorised_rows_end_far_nearer_to_retraining(name, kind):
    trial = Trial(TASKS[f"simulated, {name}"], kind, 11)
    model, state = summarized(trial.module, loss, *trial.rows.whole)
    unlearnt = F.unlearn(model, state, *trial.rows.erased)
    repairs = (F.repair(model, own, *trial.rows.retained) for own in (unlearnt[0], state))
    for new, info in (unlearnt, *repairs):
        score = trial.score(new.params)
        assert info.status == F.Status.OK and info.kl_estimate == np.inf == new.kl_estimate
        assert score["KL"] < score["none"] / 3 and score["error"] < 6
        assert info.account.diagnostics["restarted"]


def test_ordinary_rows_are_edited_until_they_look_more_like_unseen_ones():
    x, y = tasks.shapes(np.random.default_rng(12), 1200)
    module = tasks.trained(TASKS["simulated, perceptron"], x[:800], y[:800], 0)
    model, state = summarized(module, loss, x[:800], y[:800])
    new, info = F.unlearn(model, state, x[:60], y[:60])
    before, after = (np.asarray(loss(outputs(module, own, x), y)) for own in (state, new))
    assert info.status == F.Status.OK and not info.account.diagnostics["restarted"]
    assert (
        after[:60].mean() > 5 * before[:60].mean() and after[:60].mean() > 3 * after[60:800].mean()
    )
    assert after[800:].mean() < 1.3 * before[800:].mean()


def test_a_regression_lets_go_of_outlying_targets():
    x = np.float32(np.random.default_rng(0).normal(size=(500, 3)))
    y = (np.sin(x[:, :1]) + x[:, 1:2] / 2 + 4 * (np.arange(500) < 15)[:, None]).astype(np.float32)
    module, refit = (
        fitted(perceptron(3, 48, 48, 1), optax.l2_loss, x[start:], y[start:], 600)
        for start in (0, 15)
    )
    model, state = summarized(module, optax.l2_loss, x, y)
    unlearnt = F.unlearn(model, state, x[:15], y[:15])[0]
    repaired = F.repair(model, unlearnt, x[15:], y[15:])[0]
    none, *gaps = (
        np.square(outputs(module, own, x) - refit(x))[:15].mean()
        for own in (state, unlearnt, repaired)
    )
    assert max(gaps) < none / 3


@pytest.mark.parametrize("coding", ["one-hot", "binary", "binary column", "label column"])
def test_classes_are_known_in_each_usual_coding(coding):
    x, labels = blobs(classes=2 if "binary" in coding else 3)
    width, own, y = {
        "one-hot": (3, optax.softmax_cross_entropy, np.eye(3)[labels]),
        "binary": (1, lambda z, y: optax.sigmoid_binary_cross_entropy(z[:, 0], y), labels == 1),
        "binary column": (1, optax.sigmoid_binary_cross_entropy, 1.0 * labels[:, None]),
        "label column": (3, lambda z, y: loss(z, y[:, 0]), labels[:, None]),
    }[coding]
    module = fitted(perceptron(6, 16, width), own, x, y)
    model, state = summarized(module, own, x, y)
    assert state.inputs.counts == pytest.approx(np.bincount(labels))
    new, info = F.unlearn(model, state, x[labels == 1], y[labels == 1])
    found = outputs(module, new, x)
    assert info.status == F.Status.OK
    assert ((found[:, 0] > 0 if width == 1 else found.argmax(1)) == 1).mean() < 0.02


def test_zeros_and_ones_under_a_squared_error_are_a_regression():
    x, y = blobs(classes=2)
    _, state = summarized(perceptron(6, 1), optax.l2_loss, x, 1.0 * y[:, None])
    assert not state.inputs.targets.are_classes


@pytest.mark.parametrize("tokens", [False, True])
def test_the_sums_forget_exactly_and_any_batches_give_the_same(tokens, monkeypatch):
    monkeypatch.setattr(network_state, "_MAX_COUNTS", 5000)  # so that positions share counts
    x, y = (tasks.topics if tokens else tasks.shapes)(np.random.default_rng(0), 1300)
    module = fitted(
        (tasks.Transformer if tokens else tasks.Perceptron)(nnx.Rngs(0)), loss, x, y, 60
    )
    stream = ((x[at : at + 77], y[at : at + 77]) for at in range(0, len(y), 77))
    model, state = summarized(module, loss, stream)
    padded = [(x[:40], y[:40]), (x[:5], y[:5], np.zeros(5))]
    (new, info), (same, _) = (
        F.unlearn(model, state, iter(padded)),
        F.unlearn(model, state, x[:40], y[:40]),
    )
    fresh = summarized(module, loss, x[40:], y[40:])[1]
    assert info.status == F.Status.OK and new.n_rows == pytest.approx(1260)
    np.testing.assert_allclose(new.inputs.sums, fresh.inputs.sums, atol=1e-9)
    np.testing.assert_array_equal(new.mean, same.mean)
    drawn = new.inputs.synthetic(20_000, np.random.default_rng(0))
    for label in (0, 7):
        real, made = x[40:][y[40:] == label], drawn.x[drawn.y == label]
        if tokens:
            shares = [np.bincount(own.ravel(), minlength=100) / own.size for own in (real, made)]
            np.testing.assert_allclose(*shares, atol=0.015)
        else:
            moments = [np.cov(own.reshape(len(own), -1).T, bias=True) for own in (real, made)]
            np.testing.assert_allclose(*moments, atol=0.06)


def test_a_reservoir_holds_a_uniform_sample_of_a_sorted_stream():
    sample = batches.Reservoir(2000)
    for rows in batches.batches_of(np.arange(50_000.0), np.zeros(50_000), None):
        sample.add(rows)
    assert len(np.unique(sample.rows.x)) == 2000
    assert np.histogram(sample.rows.x, 5, (0, 50_000))[0] == pytest.approx([400] * 5, abs=80)


class Adapted(nnx.Module):
    def __init__(self, rngs):
        self.body, self.norm = nnx.Linear(6, 16, rngs=rngs), nnx.BatchNorm(16, rngs=rngs)
        self.drop = nnx.Dropout(0.5, rngs=rngs)
        self.head = nnx.LoRALinear(16, 3, lora_rank=3, rngs=rngs)

    def __call__(self, x):
        return self.head(self.drop(nnx.relu(self.norm(self.body(x)))))


@pytest.mark.parametrize("trainable", [nnx.LoRAParam, nnx.PathContains("head")])
def test_what_is_frozen_stays_and_is_said_to(trainable):
    x, y = blobs()
    (module := Adapted(nnx.Rngs(0))).eval()
    params = nnx.state(fitted(module, loss, x, y), nnx.Param)
    module.train()
    with pytest.raises(avu.InputError, match=r"norm\.mean is a batch statistic.*layer or group"):
        F.network(module, loss)
    model, state = summarized(module, loss, x, y, trainable=trainable)
    new, info = F.unlearn(model, state, x[:20], y[:20])
    assert (
        info.status == F.Status.OK and "frozen weights were not unlearnt" in info.account.notes[0]
    )
    assert jax.tree.structure(new.params) == jax.tree.structure(params)
    same = jax.tree.map(np.array_equal, new.params, params)
    assert not any(jax.tree.leaves(nnx.filter_state(same, trainable)))
    assert all(jax.tree.leaves(nnx.filter_state(same, nnx.Not(trainable))))
    assert not module.drop.deterministic


def test_half_precision_and_plain_dictionaries_come_back_as_they_were(small):
    module, model, _, x, y = small
    given = jax.tree.map(jnp.bfloat16, nnx.to_pure_dict(nnx.state(module)))
    state = F.summarize(model, given, x, y)[0]
    new, info = F.unlearn(model, state, x[:9], y[:9])
    assert info.status == F.Status.OK and jax.tree.structure(new.params) == jax.tree.structure(
        given
    )
    assert {leaf.dtype for leaf in jax.tree.leaves(new.params)} == {jnp.dtype(jnp.bfloat16)}


def test_a_thousand_classes_can_lose_one():
    x, y = blobs(5000, 1000, 24)
    module = fitted(perceptron(24, 1000), loss, x, y, 60)
    model, state = summarized(module, loss, x, y)
    new, info = F.unlearn(model, state, x[y == 5], y[y == 5])
    before, after = (outputs(module, own, x).argmax(1) for own in (state, new))
    assert info.status == F.Status.OK and (before == 5).any() and not (after == 5).any()
    assert (after == y).mean() > 0.9
    with pytest.raises(avu.InputError, match="1,000 classes"):
        summarized(perceptron(24, 1001), loss, x, y)


def test_rows_that_no_gaussian_resembles_give_a_status_and_the_old_state():
    x = np.float32(np.random.default_rng(0).uniform(-2, 2, (1500, 2)))
    y = (np.floor(x[:, 0]) + np.floor(x[:, 1])).astype(int) % 3
    module = fitted(perceptron(2, 64, 64, 3), loss, x, y, 1000)
    model, state = summarized(module, loss, x, y)
    new, info = F.unlearn(model, state, x[y == 2], y[y == 2])
    assert (
        info.status == F.Status.NOT_CONVERGED and new is state and "repair" in info.account.notes[0]
    )
    new, info = F.repair(model, state, x[y != 2], y[y != 2], passes=30)
    assert (
        info.status == F.Status.OK
        and (outputs(module, new, x).argmax(1) == y)[y != 2].mean() > 0.85
    )


def test_bad_input_is_named(small):
    module, model, state, x, y = small
    dense = F.model("logistic", 6)
    mistakes = {
        "a NaN": lambda: F.unlearn(model, state, x[:3] * np.nan, y[:3]),
        "from 0 to 2, and a row has 3": lambda: F.unlearn(model, state, x[:3], y[:3] + 1),
        r"the shape \(5,\)": lambda: F.unlearn(model, state, x[:3, :5], y[:3]),
        "more of a class": lambda: F.unlearn(model, state, x[:300], 0 * y[:300]),
        "all the rows": lambda: F.unlearn(model, state, x, y),
        "weight -1": lambda: F.unlearn(model, state, x[:3], y[:3], -np.ones(3)),
        "iterable of": lambda: F.unlearn(model, state, x[:3]),
        "not a dict": lambda: F.unlearn(model, state, [{"x": x, "y": y}]),
        "no rows": lambda: F.repair(model, state, iter([])),
        "one method": lambda: F.unlearn(model, state, x[:3], y[:3], unlearner="newton"),
        "cannot be traced": lambda: jax.jit(lambda x: F.unlearn(model, state, x, y[:3]))(x[:3]),
        "not made with this model": lambda: F.unlearn(dense, state, x[:3], y[:3]),
        "train it yourself": lambda: F.learn(model, x, y),
        "no posterior": lambda: F.kl(state, state),
        "leave out any mean": lambda: summarized(module, lambda *a: loss(*a).mean(), x, y),
        "failed on a batch": lambda: summarized(module, loss, x[:, :5], y),
        "lacks the trainable weight": lambda: F.summarize(model, {}, x, y),
        "selects no": lambda: F.network(module, loss, trainable=nnx.LoRAParam),
    }
    for message, call in mistakes.items():
        with pytest.raises(avu.InputError, match=message):
            call()


def test_the_example_of_a_training_loop_forgets(capsys):
    runpy.run_path(str(ROOT / "examples" / "flax_loop.py"))
    trained, *after = map(int, re.findall(r"(\d+)% of the wrong", capsys.readouterr().out))
    assert len(after) == 2 and trained > 60 and max(after) < 25


def test_a_class_that_is_drained_over_several_requests_is_no_longer_known():
    x, y = tasks.shapes(np.random.default_rng(13), 1200)
    task, own = TASKS["simulated, perceptron"], np.flatnonzero(y == 4)
    module = tasks.trained(task, x, y, 0)
    model, state = summarized(module, loss, x, y)
    first, kept = state, np.delete(np.arange(1200), own[1:])
    for part in np.array_split(own[1:], 3):
        state, info = F.unlearn(model, state, x[part], y[part])
    repaired = (F.repair(model, each, x[kept], y[kept])[0] for each in (state, first))
    assert info.status == F.Status.OK
    for each in (state, *repaired):
        assert (outputs(module, each, x[own[1:]]).argmax(1) == 4).mean() < 0.3


def test_a_saved_summary_serves_requests_with_its_own_weights_only(small, tmp_path):
    module, model, first, x, y = small
    state = F.unlearn(model, first, x[:9], y[:9])[0]
    state.save(path := tmp_path / "net.summary")
    again = F.load_summary(F.network(module, loss), nnx.to_pure_dict(state.params), path)
    ends = [F.unlearn(model, own, x[9:15], y[9:15])[0] for own in (state, again)]
    np.testing.assert_array_equal(ends[0].mean, ends[1].mean)
    with pytest.raises(avu.InputError, match="other weights"):
        F.load_summary(model, first.params, path)
    for rows, message in (slice(None), "more of some class"), (slice(9), "under a quarter"):
        with pytest.raises(avu.InputError, match=message):
            F.repair(model, state, x[rows], y[rows])

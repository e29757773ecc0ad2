from dataclasses import replace

import jax
import numpy as np
import optax
import pytest
from scipy import stats

import avu
from avu.core.errors import ConvergenceError, InputError
from avu.core.gaussian import Gaussian, matched_noise
from avu.core.user_code import Static
from avu.learners.variational import Variational
from avu.models.expectations import expected_total_loss
from avu.models.glm import Logistic
from avu.models.linear import KnownNoiseLinear
from avu.research.experiments.launch import composed
from avu.research.experiments.run_folder import RunFolder
from avu.research.experiments.settings import checked
from avu.research.training.loop import Trainer, first_state, next_state, schedule
from avu.research.training.objective import Eubo, Loss, gaussian_eubo
from avu.research.training.simulation import Reference, Shape, Simulator
from avu.research.training.tasks import KINDS, Candidates, Sampler, Split, Task, draw_chain, stack
from avu.statistics.state import Statistic
from avu.unlearners.amortized import Amortized, load_weights, shipped_weights
from avu.unlearners.gaussian import Cubic, Newton
from tests.problems import (
    MODELS,
    customers,
    erasure,
    random_network,
    simulate,
    small_network,
    textbook_kl,
)

pytestmark = pytest.mark.usefixtures("float64")
SHAPE = Shape(parameters=4, rows=512, erased=64, batch=8)


def sampler(rung, model=None, **changes):
    return Sampler(
        model or Logistic(),
        Variational(),
        Statistic(rung),
        Simulator(),
        replace(SHAPE, **changes),
        KINDS,
        0.3,
        2,
    )


def loss(name, network):
    return Loss(network, Static.of(Eubo(name)))


def muon(steps):
    return optax.contrib.muon(schedule(steps, 0.01), weight_decay=0.02)


def as_task(case, rung="cubic", draws=None):
    draws = case.statistic.mean[None] if draws is None else draws
    return Task(
        case.statistic.lowered(rung),
        draws,
        stack([case.request]),
        case.retraining.rows,
        case.full.fit.posterior,
    )


def test_the_loss_is_the_eubo_less_the_log_evidence():
    model = KnownNoiseLinear(0.7)
    case, rows = erasure(model), simulate(model)
    q, erased = case.run(Newton()).posterior, rows.take(slice(20))
    q = Gaussian(q.mean + 0.05, 1.2 * q.precision)
    forgetting = -float(expected_total_loss(model, q, erased))
    evidence = stats.multivariate_normal(cov=rows.x @ rows.x.T + 0.49 * np.eye(200)).logpdf(rows.y)
    eubo = forgetting + textbook_kl(q, case.full.fit.posterior)
    assert gaussian_eubo(model, as_task(case), q)[0] + evidence == pytest.approx(eubo, rel=1e-9)


def test_the_eubos_gradient_matches_finite_differences():
    case = erasure(Logistic())
    start = case.statistic.posterior

    def eubo(t):
        return gaussian_eubo(
            Logistic(),
            as_task(case),
            Gaussian(start.mean + t, start.precision + 30 * t * np.eye(4)),
        )[0]

    assert jax.grad(eubo)(0.0) == pytest.approx(float(eubo(1e-5) - eubo(-1e-5)) / 2e-5, rel=1e-6)


def test_the_plain_objective_is_the_unweighted_average():
    tasks = [as_task(erasure(Logistic(), index=range(m)), "gaussian") for m in (5, 40)]
    network = random_network("gaussian")
    objective = loss("plain", network)
    gradient, scores = objective.gradient(Logistic(), network.parameters, stack(tasks))

    def total(shift):
        last = {
            **network.parameters["last"],
            "bias": network.parameters["last"]["bias"] + np.float32(shift * np.eye(26)[0]),
        }
        return objective.gradient(Logistic(), {**network.parameters, "last": last}, stack(tasks))[
            1
        ].eubo.sum()

    assert scores.eubo.shape == (2,)
    assert gradient["last"]["bias"][0] == pytest.approx(
        float(total(0.01) - total(-0.01)) / 0.02, rel=1e-2
    )


def test_the_marginal_objective_is_equation_four_up_to_a_constant():
    model = KnownNoiseLinear(0.7)
    case, rows = erasure(model), simulate(model).take(slice(20, None))
    full, refit = case.full.fit.posterior, case.retraining.fit.posterior
    task = as_task(case, "curvature", full.draws(matched_noise(np.random.default_rng(0), 16, 4)))
    network = small_network("curvature", marginal=True)
    gradient, scores = loss("marginal", network).gradient(model, network.parameters, stack([task]))
    evidence = stats.multivariate_normal(cov=rows.x @ rows.x.T + 0.49 * np.eye(180)).logpdf(rows.y)
    newton = Gaussian(
        refit.mean, refit.precision @ np.linalg.solve(full.precision, refit.precision)
    )
    assert scores.eubo[0] + evidence == pytest.approx(textbook_kl(newton, refit), rel=1e-4)
    assert np.abs(gradient["last"]["bias"]).max() > 0


def test_training_on_chains_beats_the_cubic_step_on_tasks_it_never_saw():
    sizes = "training.steps=300", "training.steps_per_round=300", "training.validation_batches=6"
    trainer = Trainer(
        [sampler("cubic", links=2)],
        loss("weighted", small_network("cubic")),
        muon(300),
        0,
        checked(composed(list(sizes))).training,
    )
    ((state, metrics),) = trainer.rounds(
        first_state(trainer.optimiser, small_network("cubic").parameters), lambda: None
    )
    cases = [erasure(Logistic(), simulate(Logistic(), seed=seed)) for seed in range(8)]
    ratios = [
        case.kl(case.run(Cubic()).posterior)
        / case.kl(case.run(Amortized.structured(state.parameters, "cubic")).posterior)
        for case in cases
    ]
    assert np.median(ratios) > 2
    assert metrics["skipped_steps"] == 0
    first = small_network("cubic").parameters
    assert trainer.improves(first, state.parameters)
    assert not trainer.improves(state.parameters, first)


def test_a_non_finite_step_is_skipped_and_never_saved(tmp_path):
    optimiser = muon(10)
    state = first_state(optimiser, random_network("gaussian").parameters)
    poisoned = jax.tree.map(lambda w: np.full_like(w, np.nan), state.parameters)
    after = next_state(optimiser, state, [poisoned])
    assert (after.step, after.skipped) == (1, 1)
    jax.tree.map(np.testing.assert_array_equal, after[:2], state[:2])
    folder, config = RunFolder(tmp_path), checked(composed([]))
    with pytest.raises(ConvergenceError, match="non-finite"):
        folder.save_checkpoint(state._replace(parameters=poisoned), config)
    assert not list(tmp_path.iterdir())

    folder.save_checkpoint(after, config)
    assert {"parameters/last/kernel", "step"} <= set(np.load(folder.checkpoint))
    evaluated_otherwise = checked(composed(["data=wine", "requests.count=1"]))
    assert folder.load_checkpoint(state, evaluated_otherwise).step == 1
    for change in ("seed=1", "optimizer=adam", "optimizer.weight_decay=0", "network.width=8"):
        with pytest.raises(InputError, match=rf"other settings or code \({change.split('=')[0]}"):
            folder.load_checkpoint(state, checked(composed([change])))


def test_the_splits_draw_different_tables_and_a_seed_repeats_them():
    def table(split, seed):
        return Simulator().draw(split.rng(seed, 0), Logistic(), SHAPE).rows.x.tobytes()

    assert len({table(split, seed) for split in Split for seed in range(5)}) == 5 * len(Split)
    assert table(Split.TRAINING, 3) == table(Split.TRAINING, 3)


@pytest.mark.parametrize("model", MODELS[:4], ids=lambda model: model.name)
def test_the_simulator_spans_its_range(model):
    rng, shapes = np.random.default_rng(0), (Shape(64, 1536, 8, 1), Shape(12, 256, 8, 1))
    tables = [Simulator().draw(rng, model, shape).rows for shape in shapes for _ in range(60)]
    sizes = [rows.weight.sum() for rows in tables]
    assert 50 <= min(sizes) < 75 and 30_000 < max(sizes) <= 100_000
    assert 60 <= max(model.n_parameters(rows.x.shape[1]) for rows in tables) <= 64
    assert all(np.isfinite(part).all() for rows in tables for part in rows[:4])


def test_a_task_splits_its_table_into_erased_and_retained_rows():
    source = replace(sampler("gaussian", links=3), source=Reference(simulate(Logistic(), 300, 9)))
    rng = np.random.default_rng(0)
    table = source.table(rng)
    (batch,) = jax.device_get(list(source.batches(rng, [table], 1)))
    for task in (jax.tree.map(lambda part, i=i: part[i], batch) for i in range(SHAPE.batch)):
        erased = task.requests.rows
        parts = (
            np.einsum("lm,lmd->d", erased.weight, erased.x) + task.retained.weight @ task.retained.x
        )
        np.testing.assert_allclose(parts, table.rows.weight @ table.rows.x, atol=1e-9)
        assert (erased.weight.sum(1) > 0).all() and task.retained.weight.min() >= 0


def test_a_task_adds_only_rows_that_its_fit_left_out_and_a_drain_keeps_to_one_class():
    source = replace(sampler("gaussian", links=3), added_share=1.0, drained_share=1.0)
    source = replace(source, kinds=["class"], source=Reference(simulate(Logistic(), 300, 9)))
    rng = np.random.default_rng(0)
    table = source.table(rng)
    (batch,) = jax.device_get(list(source.batches(rng, [table], 1)))
    erased, after = batch.requests.rows, batch.retained.weight
    assert set(after.ravel()) == {0, 1} and (erased.weight < 0).any()
    np.testing.assert_array_equal(
        np.abs(after - table.rows.weight).sum(1), np.abs(erased.weight).sum((1, 2))
    )
    labels = [y[weight != 0] for y, weight in zip(erased.y, erased.weight, strict=True)]
    assert any(len(one) > 8 and len(set(one)) == 1 for one in labels)


def test_each_kind_of_request_picks_what_it_says():
    rows, rng = simulate(Logistic()), np.random.default_rng(0)
    table = Candidates(Logistic(), rows, np.arange(200.0))
    picked = {kind: draw_chain(rng, table, [kind], [20])[0] for kind in KINDS}
    assert len(set(rows.y[picked["class"]])) == 1 < len(set(rows.y[picked["uniform"]]))
    assert np.linalg.norm(rows.x[picked["region"], 1:].mean(0)) > 1.3
    assert rows.x[picked["group"]].var(0).sum() < 1.2
    assert picked["influential"].min() > 160
    assert len(set(np.concatenate(draw_chain(rng, table, KINDS, [25] * 6)))) == 150
    with pytest.raises(InputError, match="leaves none"):
        draw_chain(rng, table, ["uniform"], [200])


def test_a_request_takes_the_earliest_of_equal_rows():
    rows = simulate(Logistic(), 1000)
    rows = rows._replace(x=rows.x[np.arange(1000) % 2])
    table, rng = Candidates(Logistic(), rows, np.zeros(1000)), np.random.default_rng(0)
    for kind in ("region", "group"):
        (erased,) = draw_chain(rng, table, [kind], [37])
        np.testing.assert_array_equal(erased, 2 * np.arange(37) + erased[0] % 2)


def test_fine_tuning_that_does_harm_keeps_the_weights_that_it_began_with(cli, tmp_path):
    shape = "{parameters:6,rows:128,erased:16,batch:8,classes:3}"
    common = [
        *["experiment=fine_tune", "statistic=gaussian", "model=probit", "method=[none]"],
        *["tasks.shapes.wide=null", "tasks.shapes.chain=null", f"tasks.shapes.medium={shape}"],
        *["training.steps=20", "training.learning_rate=1", "requests.count=1"],
        *["tracking.mode=disabled", "evaluation.cache_dir=null"],
    ]
    first = shipped_weights("probit", "gaussian").unlearner.parameters["last"]["kernel"]
    for keep in (True, False):
        run = tmp_path / str(keep)
        status, _, err = cli("train", *common, f"run_dir={run}", f"training.keep_better={keep}")
        assert status == 0, err
        network, provenance = load_weights(run)
        assert np.array_equal(network.parameters["last"]["kernel"], first) == keep
        assert (provenance.model, provenance.adds_rows) == ("probit", True)


def test_shapes_of_several_models_train_one_network_for_any(cli, tmp_path):
    shape = "{parameters:6,rows:128,erased:16,batch:8,model:random,every:3}"
    overrides = "experiment=smoke", "network=universal", f"tasks.shapes.long={shape}"
    places = f"run_dir={tmp_path}", "tracking.mode=disabled", "evaluation.cache_dir=null"
    status, _, err = cli("train", *overrides, *places)
    assert status == 0, err
    table = customers(model="poisson")
    options = {"model": "poisson", "statistic": "gaussian", "features": ["age", "spend"]}
    avu.fit(table, "y", "customer", unlearner=tmp_path, **options).save(tmp_path / "m.avu")
    assert avu.load(tmp_path / "m.avu").forget(table[:5]).method == "avu"

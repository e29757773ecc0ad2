"""The contract of every unlearner, and what is particular to each."""

import re
from dataclasses import replace

import jax
import numpy as np
import pytest
import yaml

from avu.core.arrays import Status
from avu.core.errors import InputError
from avu.core.gaussian import Gaussian, matched_noise
from avu.core.user_code import build
from avu.learners.variational import Laplace, Variational
from avu.models.glm import Logistic, Poisson
from avu.models.linear import GaussianMean, Linear
from avu.research.evaluation.outcomes import kl_over_draws, serve
from avu.research.experiments.launch import config_folder
from avu.statistics.state import RUNGS, Statistic, statistic_size
from avu.unlearners.gaussian import Cubic, Influence, Newton, Unchanged
from avu.unlearners.per_request import PerRequestEubo
from avu.unlearners.unlearner import Request
from tests.problems import CONJUGATE, erasure, random_network, simulate, small_network, textbook_kl

pytestmark = pytest.mark.usefixtures("float64")
# Whatever has a yaml in conf/method is held to the contract.
CONFIGURED = [name.stem for name in sorted((config_folder() / "method").glob("*.yaml"))]
CONFIGURED.remove("shipped")  # a policy, with its own tests


@pytest.fixture(scope="module")
def case(float64):
    return erasure(Logistic())


@pytest.fixture(scope="module", params=[*CONFIGURED, "avu-gaussian", "avu-cubic"])
def method(request, float64):
    if request.param.startswith("avu-"):
        return random_network(request.param[4:])
    return build(
        yaml.safe_load((config_folder() / "method" / f"{request.param}.yaml").read_text())[
            request.param
        ]
    )


def run(case, method, request=None):
    return case.run(method, "gaussian" if method.needs == "gaussian" else "cubic", request)


def test_no_unlearner_is_given_the_retained_rows(case, method):
    """Neither an argument nor a constant of the compiled program is as long as the table."""
    state = case.statistic.lowered("gaussian" if method.needs == "gaussian" else "cubic")
    program = jax.make_jaxpr(serve, static_argnums=0)(Logistic(), method, state, case.request)
    assert not re.search(r"\[(180|200|512),4\]", str(program))
    leaky = jax.make_jaxpr(lambda: Variational().fit(Logistic(), *case.retraining[2:4]))()
    assert re.search(r"\[(180|200|512),4\]", str(leaky))


def test_an_empty_request_changes_nothing(case, method):
    empty = case.request._replace(rows=case.request.rows.without(slice(None)))
    result = run(case, method, empty)
    assert result.status == Status.OK
    assert textbook_kl(result.posterior, case.statistic.posterior) < 1e-20


def test_row_order_and_the_content_of_padding_make_no_difference(case, method):
    rows, rng = case.request.rows, np.random.default_rng(0)
    junk = rows._replace(
        x=np.where(rows.weight[:, None] > 0, rows.x, 9 * rng.normal(size=rows.x.shape))
    )
    shuffled = case.request._replace(rows=junk.take(rng.permutation(64)))
    assert textbook_kl(run(case, method, shuffled).posterior, run(case, method).posterior) < 1e-14


@pytest.mark.parametrize("rung", ["gaussian", "cubic"])
def test_one_set_of_weights_serves_any_shape_and_ignores_padded_columns(case, rung):
    network = random_network(rung)
    wide = erasure(Logistic(), simulate(Logistic()).padded(200, 7))
    mean, precision = wide.run(
        network, rung, wide.request._replace(rows=wide.request.rows.take(slice(32)))
    ).posterior
    assert (
        textbook_kl(Gaussian(mean[:4], precision[:4, :4]), case.run(network, rung).posterior)
        < 1e-12
    )
    np.testing.assert_allclose(precision[4:, 4:], np.eye(3), atol=1e-12)


def test_the_network_ignores_a_rotation_of_the_features(case):
    rotation, rows = np.eye(4), simulate(Logistic())
    rotation[1:, 1:] = np.linalg.qr(np.random.default_rng(0).normal(size=(3, 3)))[0]
    turned = erasure(Logistic(), rows._replace(x=rows.x @ rotation))
    network = random_network("cubic")
    assert turned.kl(turned.run(network).posterior) == pytest.approx(
        case.kl(case.run(network).posterior), rel=1e-4
    )


@pytest.mark.parametrize("model", CONJUGATE, ids=lambda model: model.name)
@pytest.mark.parametrize("rung", ["gaussian", "cubic"])
def test_any_weights_are_exact_on_a_conjugate_model(model, rung):
    case = erasure(model, index=range(60))
    for method in (random_network(rung, scale=0.5), Newton(), PerRequestEubo()):
        assert case.kl(case.run(method, rung).posterior) < 1e-10


def test_the_untrained_network_is_the_cubic_step_and_random_weights_are_not(case):
    cubic = case.run(Cubic()).posterior
    assert textbook_kl(case.run(small_network("cubic")).posterior, cubic) < 1e-20
    assert textbook_kl(case.run(random_network("cubic")).posterior, cubic) > 1e-8


@pytest.mark.parametrize("model", [Logistic(), Poisson(), Linear()], ids=lambda model: model.name)
def test_order_of_convergence(model):
    """Halving a small request divides the KL of a k-th order method by 4^(k + 1).

    Under Laplace, the cubic step has the precision right to first order.
    """
    cases = [erasure(model, learner=Laplace(1e-22), share=share) for share in (0.1, 0.05)]
    for method, ratio in ((Unchanged(), 4), (Cubic(), 16)):
        first, second = (case.kl(case.run(method).posterior) for case in cases)
        assert first / second == pytest.approx(ratio, rel=0.1)


@pytest.mark.parametrize("model", [Logistic(), Poisson(), Linear()], ids=lambda model: model.name)
def test_order_of_convergence_in_the_number_of_rows(model):
    """With the erased rows fixed, the cubic step's KL falls faster than Newton's by a power of n.

    A wrong sign in a covariance term would lose that power.
    """
    rows, ratios = simulate(model), []
    for copies in (4, 16):
        case = erasure(
            model, rows._replace(weight=copies * rows.weight), learner=Variational(1e-20)
        )
        ratios.append(case.kl(case.run(Newton()).posterior) / case.kl(case.run(Cubic()).posterior))
    assert ratios[0] > 100
    assert ratios[1] > 3.5 * ratios[0]


def test_the_baselines_rank_as_their_orders_say(case):
    kls = [
        case.kl(case.run(method).posterior)
        for method in (Unchanged(), Influence(), Newton(), Cubic())
    ]
    assert kls == sorted(kls, reverse=True)


def test_a_change_of_prior_is_absorbed_by_the_same_update(case):
    model, learner, _, rows, _ = case.retraining
    prior = Gaussian(np.full(4, 0.1), np.diag([1.3, 0.7, 1.0, 1.5]))
    refit, swapped = learner.fit(model, prior, rows).posterior, Request(case.request.rows, prior)
    assert textbook_kl(case.run(Cubic(), request=swapped).posterior, refit) < 1e-4
    assert textbook_kl(case.run(Cubic()).posterior, refit) > 1e-3


def test_failure_is_a_status(case):
    impossible = case.request._replace(
        rows=case.request.rows._replace(weight=50 * case.request.rows.weight)
    )
    for method in (Newton(), Cubic()):
        assert run(case, method, impossible).status == Status.NOT_FINITE
    assert run(case, PerRequestEubo(max_passes=2)).status == Status.NOT_CONVERGED


def test_a_method_refuses_too_small_a_statistic(case):
    with pytest.raises(InputError, match="needs the 'cubic' statistic"):
        case.run(Cubic(), "gaussian")


def test_the_statistic_does_not_grow_with_the_rows(case):
    long = simulate(Logistic(), 3000)
    other = Statistic("cubic").of(Logistic(), 1.0, case.full.prior, case.statistic.posterior, long)
    assert jax.tree.map(np.shape, other) == jax.tree.map(np.shape, case.statistic)
    assert [statistic_size(rung, 4) for rung in RUNGS] == [1, 11, 15, 45]
    assert case.statistic.lowered("curvature").mean is None


@pytest.mark.parametrize("rung", ["none", "curvature"])
def test_without_a_mean_the_output_depends_on_the_draw(case, rung):
    network, mean = random_network(rung), case.statistic.mean
    near, far = (case.run(network, rung, draw=mean + shift).posterior.mean for shift in (0.0, 0.2))
    assert np.abs(far - near).min() > 0.1
    empty = case.request._replace(rows=case.request.rows.without(slice(None)))
    unmoved = case.run(network, rung, empty, mean + 0.2).posterior.mean
    np.testing.assert_allclose(unmoved, mean + 0.2, atol=1e-12)
    hidden = replace(network, with_draw=False)
    near, far = (case.run(hidden, rung, draw=mean + shift).posterior.mean for shift in (0.0, 0.2))
    np.testing.assert_array_equal(near, far)


def test_the_jacobian_of_the_map_of_draws_includes_the_networks_own_inputs(case):
    network, mean = random_network("curvature", marginal=True, scale=0.3), case.statistic.mean

    @jax.jit
    def moved(draw):
        state = replace(case.statistic.lowered("curvature"), draw=draw)
        return network.unlearn(Logistic(), state, case.request)[0].draw

    differences = [(moved(mean + step) - moved(mean - step)) / 2e-3 for step in 1e-3 * np.eye(4)]
    np.testing.assert_allclose(jax.jacfwd(moved)(mean).T, differences, atol=5e-5)


def test_the_conditional_kl_has_a_floor_and_the_marginal_has_none():
    case = erasure(GaussianMean(1.3), index=range(10))
    noise = matched_noise(np.random.default_rng(0), 32, 4)
    full, refit = case.full.fit.posterior, case.retraining.fit.posterior

    def kls(method):
        return kl_over_draws(
            method,
            case.full.model,
            case.statistic.lowered("curvature"),
            [case.request],
            full,
            noise,
            refit,
        )

    network = random_network("curvature")
    for seed in range(5):
        stochastic = kls(
            replace(network, parameters=random_network("curvature", seed=seed).parameters)
        )
        assert stochastic.conditional.mean() > 0.9 * 4 / 2
        assert stochastic.marginal < stochastic.conditional.mean() - 1

    # A Newton step from W_l has the refit's mean, and the covariance P^-1 Lambda P^-1.
    moved = kls(Newton())
    exact = Gaussian(refit.mean, refit.precision @ np.linalg.solve(full.precision, refit.precision))
    assert moved.marginal == pytest.approx(textbook_kl(exact, refit), rel=1e-6)
    assert moved.marginal < 0.01
    assert np.isinf(moved.conditional).all()

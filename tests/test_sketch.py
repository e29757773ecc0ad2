"""The low-rank third derivative, against the dense one and against refits."""

import jax
import numpy as np
import pytest

import avu
from avu.core.gaussian import Gaussian
from avu.models.glm import Logistic
from avu.statistics.sketch import Sketch, _empty, largest_rank, n_distinct
from tests.problems import erasure, simulate, textbook_kl, wide_table

pytestmark = pytest.mark.filterwarnings("ignore::avu.AvuWarning")


@pytest.mark.usefixtures("float64")
@pytest.mark.parametrize("rank", [3, 7])
def test_a_sketch_is_a_symmetric_tensor_that_is_exact_along_its_columns(rank):
    case, rng = erasure(Logistic(), simulate(Logistic(), d=7)), np.random.default_rng(0)
    q, prior, dense = case.statistic.posterior, case.full.prior, case.statistic.higher.third
    moved = Gaussian(q.mean, q.precision + np.cov(rng.normal(size=(7, 9))) * 5)
    matrix = np.cov(rng.normal(size=(7, 9)))

    @jax.jit
    def read():
        sketch = _empty(rank, q, prior).of_rows(Logistic(), q.mean, q.covariance, case.full.rows)
        stored = sketch.settled(moved)
        again = stored.opened(moved.precision, prior)
        return stored, *(part.along(np.eye(7)) for part in (sketch, again)), sketch.against(matrix)

    stored, tensor, reopened, against = jax.device_get(read())
    close = {"atol": 1e-5 * np.abs(dense).max(), "rtol": 0}
    np.testing.assert_allclose(tensor, tensor.transpose(1, 0, 2), **close)
    np.testing.assert_allclose(tensor[stored.order[:rank]], dense[stored.order[:rank]], **close)
    np.testing.assert_allclose(*(np.tensordot(t, q.covariance) for t in (tensor, dense)), **close)
    np.testing.assert_allclose(against, np.tensordot(tensor, matrix), atol=10 * close["atol"])
    columns = stored.order[:rank]
    np.testing.assert_allclose(reopened[columns], dense[columns], atol=200 * close["atol"])
    assert (np.abs(tensor - dense).max() > 100 * close["atol"]) == (rank < 7)

    packed = stored.packed()
    assert packed["slices"].size == n_distinct(rank, 7)
    np.testing.assert_allclose(Sketch.unpacked(packed).slices, stored.slices, rtol=2e-3, atol=1e-2)


def test_the_default_rank_holds_fewer_numbers_than_the_table():
    rank, rest = largest_rank(256, 5000 * 256), 256 * 257 + 3 * 256
    assert n_distinct(rank, 256) + rest < 5000 * 256 < n_distinct(rank + 1, 256) + rest
    assert largest_rank(256, 300 * 256) == 0


@pytest.mark.usefixtures("unmasked")
def test_a_wide_model_forgets_through_its_sketch_across_a_restart_and_a_lost_level(tmp_path):
    table = wide_table(2500, 128).assign(plan=["founder"] * 2 + ["basic", "pro"] * 1249)
    model, refit = avu.fit(table, "y", "id"), avu.fit(table[250:], "y", "id", statistic="gaussian")
    newton = model.copy()
    newton.forget(table[:250], "newton")
    model.forget(table[:125])
    model.save(tmp_path / "m.avu")
    model = avu.load(tmp_path / "m.avu")
    receipt = model.forget(table[125:250])
    assert (model.statistic, receipt.method) == ("sketch", "avu")
    assert model.posterior.names == refit.posterior.names
    kl = textbook_kl(model.posterior, refit.posterior)
    assert 10 * kl < textbook_kl(newton.posterior, refit.posterior) and kl < receipt.kl_estimate
    assert (tmp_path / "m.avu").stat().st_size < 8 * table.size / 2


@pytest.mark.parametrize(
    ("size", "options", "message"),
    [
        (30, {"statistic": "sketch"}, "twice as many rows"),
        (3, {"statistic": "sketch", "model": "linear"}, "one linear predictor"),
        (300, {"statistic": "cubic"}, "past the limit"),
    ],
)
def test_a_statistic_that_cannot_be_kept_is_refused(size, options, message):
    with pytest.raises(avu.InputError, match=message):
        avu.fit(wide_table(40, size), "y", "id", **options)

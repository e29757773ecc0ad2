"""Users' NumPyro functions: fitting, unlearning, storing and refusing."""

import functools
import json
import warnings
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
import pytest
from scipy.special import softmax
from scipy.stats import norm

import avu
from avu.store.fitting import prepare
from avu.store.gaussian_fit import chosen_rank
from avu.store.settings import Settings
from avu.tables.inference import Roles
from tests import programs
from tests.problems import customers, textbook_kl

pytestmark = pytest.mark.filterwarnings("ignore::avu.AvuWarning")
SOURCE = f"{Path(programs.__file__)}"
CLINICS = avu.from_numpyro(programs.clinics, ["y", "second"])


@pytest.fixture(scope="module")
def clinics():
    return avu.fit(programs.clinics_table(), id="id", model=CLINICS, missing="keep")


def exact(table, spare=True):
    """The effect of the clinic "lone", whose place is 3, comes last once it has no rows."""
    mean, covariance, _ = programs.clinics_exact(table)
    order = range(7) if "lone" in set(table.clinic) else [0, 1, 2, 4, 5, 6, 3][: 6 + spare]
    return mean[order], covariance[np.ix_(order, order)]


def assert_exact(model, table, spare=True):
    mean, covariance = exact(table, spare)
    np.testing.assert_allclose(model.posterior.mean, mean, atol=1e-6)
    np.testing.assert_allclose(model.posterior.covariance, covariance, atol=1e-6)


@pytest.mark.usefixtures("unmasked")
def test_a_logistic_function_matches_the_built_in_model_and_the_network_serves_it():
    table = customers().assign(age=lambda t: (t.age - 45) / 12, spend=lambda t: t.spend / 100)
    own = avu.fit(table, "y", "customer", avu.from_numpyro(programs.logistic, observed="y"))
    alike = {"standardize": False, "intercept_scale": 1.0}
    assert textbook_kl(own.posterior, avu.fit(table, "y", "customer", **alike).posterior) < 1e-9
    truth, kls = avu.fit(table[30:], "y", "customer", **alike), {}
    for method in ("cubic", "newton"):
        model = own.copy()
        receipt = model.forget(table[:30], method)
        kls[receipt.method] = textbook_kl(model.posterior, truth.posterior)
        assert kls[receipt.method] <= receipt.kl_estimate < 0.004
        twin = avu.fit(table, "y", "customer", **alike)
        twin.forget(table[:30], receipt.method)
        assert textbook_kl(model.posterior, twin.posterior) < 1e-9
    model = own.copy()
    receipt = model.forget(table[:30])
    assert receipt.method == "avu" and not receipt.notes
    assert kls["newton"] / 20 > kls["cubic"] > 2 * textbook_kl(model.posterior, truth.posterior)
    np.testing.assert_allclose(
        model.predict(table[:5].drop(columns="y"))["mean"],
        truth.predict(table[:5]).probability,
        atol=0.007,  # the draws' error is about 0.001, and erasing nothing misses by 0.017
    )


def test_several_sites_masks_weights_and_a_hierarchy_give_the_closed_form(clinics):
    table, model = programs.clinics_table(), clinics.copy()
    assert model.posterior.names[:3] == ["mean", "slope", "effect[0]"]
    assert_exact(model, table)
    model.forget(table[:6])
    assert_exact(model, table[6:])
    assert model.certify(table[6:]).kl < 1e-10


def test_an_erased_group_returns_to_its_prior_and_its_name_leaves_the_file(clinics, tmp_path):
    table, model, path = programs.clinics_table(), clinics.copy(), tmp_path / "m.avu"
    model.save(path)
    assert b"lone" in path.read_bytes()
    model.forget(table[39:], tolerance=np.inf)  # the step is exact, but its estimate cannot tell
    model.save(path)
    assert b"lone" not in path.read_bytes()
    assert_exact(model, table[:39])
    model.refit(table[:39])
    assert_exact(model, table[:39], spare=False)


def test_a_file_runs_no_code_and_accepts_only_the_function_that_was_fitted(clinics, tmp_path, cli):
    table, path, rows = programs.clinics_table(), tmp_path / "m.avu", tmp_path / "rows.csv"
    clinics.save(path)
    table[:6].to_csv(rows, index=False)
    assert json.loads(cli("show", path, "--json")[1])["n_rows"] == 40
    before = path.read_bytes()
    status, _, message = cli("forget", path, rows)
    assert (status, "--model" in message) == (2, True)
    edited = tmp_path / "edited.py"
    edited.write_text(Path(SOURCE).read_text().replace("dose, 0.7)", "dose, 0.8)"))
    status, _, message = cli("forget", path, rows, "--model", f"{edited}:clinics")
    assert (status, "other densities" in message, path.read_bytes()) == (2, True, before)
    assert cli("forget", path, rows, "--model", f"{SOURCE}:clinics")[0] == 0
    assert_exact(avu.load(path), table[6:])


def test_any_loss_with_a_temperature_gives_the_gibbs_posterior_and_its_deletion():
    def location(y):
        centre = numpyro.sample("centre", dist.Normal(0, 1))
        numpyro.factor("loss", -((y - centre) ** 2))

    table = pd.DataFrame({"y": np.linspace(0.1, 2, 8)})
    model = avu.fit(table, "y", model=avu.from_numpyro(location, "loss", temperature=0.3))
    model.forget(table[:3])
    precision = 1 + 2 * 0.3 * 5
    assert model.posterior.covariance[0, 0] == pytest.approx(1 / precision)
    assert model.posterior.mean[0] == pytest.approx(2 * 0.3 * table.y[3:].sum() / precision)


def test_parameters_that_a_distribution_does_not_declare_count_and_an_older_fit_warns(tmp_path):
    def function(x, y):
        class Wrapped(dist.Independent):
            def log_prob(self, value):
                return super().log_prob(value - w[3])

        w = programs.undeclared(x, y)
        numpyro.sample("wrapped", Wrapped(dist.Normal(w[0] * x[:, None]), 1), obs=y[:, None])

    table = pd.DataFrame({"id": range(12), "x": np.linspace(1, 2, 12), "y": np.linspace(-1, 1, 12)})
    own = avu.from_numpyro(function, ["y", "closed", "wrapped"])
    avu.fit(table, "y", "id", own, statistic="gaussian").save(tmp_path / "m.avu")
    with warnings.catch_warnings(action="error", category=avu.AvuWarning):
        model = avu.load(tmp_path / "m.avu", own)
    design = np.column_stack([np.tile(table.x, 3), np.repeat(np.eye(3), 12, axis=0)])
    covariance = np.linalg.inv(np.eye(4) + design.T @ design)
    mean = covariance @ design.T @ np.tile(table.y, 3)
    np.testing.assert_allclose(model.posterior.mean, mean, atol=1e-6)
    np.testing.assert_allclose(model.posterior.covariance, covariance, atol=1e-6)
    older = Path(__file__).parent / "fixtures" / "undeclared-v3.avu"  # fitted by b9e66ac
    with pytest.warns(avu.AvuWarning, match="outside its arg_constraints"):
        assert avu.load(older, programs.undeclared).n_rows == 12


@pytest.mark.usefixtures("float64")
@pytest.mark.parametrize(("copies", "kept"), [(2, False), (3, True)])
def test_auto_keeps_third_derivatives_unless_the_nonzero_ones_outnumber_the_cells(copies, kept):
    """A row reads mu, tau and one z, so 4 + 8 * 6 of the 220 sums count. A copy has 24 cells."""
    table, model = (
        pd.concat([programs.schools_table()] * copies),
        avu.from_numpyro(programs.schools),
    )
    frame, _, raw = prepare(
        [avu.read_table(table)], Roles("y"), model, Settings("numpyro", 1.0, False, "auto")
    )
    assert frame.program.n_nonzero_third_sums(raw[0]) == 52
    assert bool(chosen_rank(frame, raw, as_guide=False)) == kept


def test_eight_schools_agrees_with_posteriordb():
    model = avu.fit(programs.schools_table(), "y", "school", programs.schools, draws=8000)
    posterior = model.to_arviz().posterior
    assert set(posterior.data_vars) == {"mu", "tau", "z", "theta"}
    assert model.posterior.names[:2] == ["mu", "log_tau"]
    assert model.statistic == "gaussian"
    for name, mean, sd in (("mu", 4.41, 3.31), ("tau", 3.60, 3.20)):
        assert float(posterior[name].mean()) == pytest.approx(mean, abs=0.2)
        assert float(posterior[name].std()) == pytest.approx(sd, abs=0.35)


def test_a_version_2_model_file_opens_whole():
    path = Path(__file__).parent / "fixtures" / "model-v2.avu"
    assert (avu.load(path).n_rows, len(avu.load(path).receipts)) == (39, 2)
    model, table = avu.load(path, model=CLINICS), programs.clinics_table()
    model.forget(table[1:6], tolerance=2)
    mean, covariance, _ = programs.clinics_exact(table[6:])
    assert np.abs((model.posterior.mean - mean) / np.sqrt(covariance.diagonal())).max() < 0.25
    assert model.to_arviz().posterior["effect"].shape == (4, 100, 5)


def normal(name="w"):
    return numpyro.sample(name, dist.Normal(0, 1))


def observe(mean, y):
    numpyro.sample("y", dist.Normal(mean, 1), obs=y)


def discrete(y):
    observe(numpyro.sample("cluster", dist.Bernoulli(0.5)) * normal(), y)


def random_walk(y):
    observe(numpyro.sample("level", dist.GaussianRandomWalk(jnp.exp(normal()), len(y))), y)


def stray_site(x, y):
    w = normal()
    numpyro.sample("extra", dist.Normal(w, 1), obs=x)
    observe(w, y)


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (discrete, "'cluster' is a discrete"),
        (random_walk, "'level' .* joins the rows"),
        (stray_site, "'extra' depends on the rows"),
        (lambda y: observe(numpyro.param("free", 0.0) + normal(), y), "'free' is a param"),
        (
            lambda x, y: observe(normal() * (x - x.mean()), y),
            r"'y' is not a sum.*Standardising.*\(x - 50\) / 10",
        ),
        (lambda x, y: observe(normal() * x[:, None], y), "broadcasts"),
        (lambda x, y: observe(normal() * (x if x[0] else 0), y), "jax.numpy"),
        (lambda z, y: observe(normal() * z, y), "no column 'z', so that got the matrix"),
        (lambda z, n, y: observe(normal() * z, y), "argument 'n'.*functools.partial"),
        (lambda k, n_k, y: observe(normal(), y), r"name it with categorical=\.\.\."),
        (lambda k, y: observe((normal() * jnp.ones(3))[k], y), "row 2 .* past the end"),
        (lambda y: numpyro.sample("y", dist.Poisson(jnp.exp(normal())), obs=y), "support"),
        (
            lambda y: numpyro.sample("other", dist.Normal(normal(), 1), obs=y),
            "no observed site 'y'",
        ),
    ],
)
def test_what_cannot_be_unlearnt_is_refused_by_name(function, message):
    table = pd.DataFrame(
        {"x": np.linspace(1, 2, 12), "k": [1, 2, 3] * 4, "y": np.linspace(-1, 1, 12)}
    )
    with pytest.raises(avu.InputError, match=message):
        avu.fit(table, "y", model=avu.from_numpyro(function, "y"))


@pytest.mark.parametrize(
    ("text", "message"),
    [("absent.py:fn", "no file"), (f"{SOURCE}:absent", "no function"), ("fn", "file.py:name")],
)
def test_a_function_that_cannot_be_found(text, message):
    with pytest.raises(avu.InputError, match=message):
        avu.from_numpyro(text)


def test_a_handler_as_a_decorator_and_a_site_that_observes_two_columns():
    @numpyro.handlers.condition(data={"noise": 2.0})
    def paired(y, other, scale):
        noise = numpyro.sample("noise", dist.HalfNormal())
        centre = numpyro.sample("centre", dist.Normal(0, scale).expand([2]))
        numpyro.sample("pair", dist.Normal(centre, noise), obs=jnp.stack([y, other], 1))

    values = np.random.default_rng(0).normal(size=(60, 2))
    table = {"y": values[:, 0], "other": values[:, 1], "id": np.arange(60)}
    own = avu.from_numpyro(functools.partial(paired, scale=1.0), observed="pair")
    posterior = avu.fit(table, "y", "id", own, statistic="gaussian").posterior
    np.testing.assert_allclose(posterior.mean, values.sum(0) / (60 + 4))


def stepped(age, income, y, limit=65.0, cap=50_000.0, youngest=18.0):
    mean = normal("a") * (age > limit) + normal("b") * jnp.minimum(income, cap) / 1e4
    with numpyro.handlers.mask(mask=age >= youngest):
        observe(mean, y)


def test_a_function_whose_constants_were_edited_is_refused(tmp_path):
    values = np.random.default_rng(0).uniform([20, 1e4, 0], [90, 9e4, 1], (30, 3))
    table, path = pd.DataFrame(values, columns=["age", "income", "y"]), tmp_path / "m.avu"
    avu.fit(table, "y", model=stepped, statistic="gaussian").save(path)
    assert avu.load(path, functools.partial(stepped, limit=65)).n_rows == 30
    for edit in ({"limit": 65.5}, {"cap": 51_000.0}, {"youngest": 21.0}):
        with pytest.raises(avu.InputError, match="other densities"):
            avu.load(path, functools.partial(stepped, **edit))


def test_a_censored_site_is_predicted_before_censoring_and_one_without_a_mean_says_so():
    def censored(cens, y):
        law = dist.RightCensoredDistribution(dist.Normal(normal(), 1), censored=cens)
        numpyro.sample("y", law, obs=y)

    def transformed(y):
        law = dist.TransformedDistribution(dist.Normal(normal()), dist.transforms.ExpTransform())
        numpyro.sample("y", law, obs=y)

    table = pd.DataFrame({"cens": [0, 1] * 4, "y": np.linspace(0.5, 2, 8)})
    model = avu.fit(table, "y", model=censored, statistic="gaussian")
    w = np.linspace(-5, 5, 1001)[:, None]
    terms = np.where(
        table.cens, norm.logsf(table.y.to_numpy(), w), norm.logpdf(table.y.to_numpy(), w)
    )
    mean = softmax(terms.sum(1) - w[:, 0] ** 2 / 2) @ w[:, 0]
    np.testing.assert_allclose(model.predict(table[:2])["mean"], mean, atol=0.03)
    with pytest.raises(avu.InputError, match="mean of the site 'y'.* none for a Transformed"):
        avu.fit(table, "y", model=transformed, statistic="gaussian").predict(table[:2])

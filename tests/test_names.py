"""After any request, names and layout are those of a fresh fit, and name nobody who was erased."""

import numpy as np
import pandas as pd
import pytest

import avu
from tests.test_service import kl, stored

pytestmark = pytest.mark.filterwarnings("ignore::avu.AvuWarning")


def table_with(rare, categories=None):
    rng = np.random.default_rng(0)
    x, group = rng.normal(3, 2, 400), rng.choice(["K", "L", "M"], 400).astype(object)
    group[:6] = rare
    y = (0.4 * (x - 3) + (group == "L") + rng.logistic(size=400) > 0) * 1
    group = pd.Categorical(group, categories) if categories else group
    return pd.DataFrame({"id": range(400), "x": x, "g": group, "y": y})


@pytest.mark.parametrize(
    ("terms", "categories", "options"),
    [
        ("x * g", None, {}),
        ("x * g", None, {"standardize": False}),
        ("x * g", None, {"model": "linear"}),
        ("x * g", ["Huntington", "M", "K", "L"], {}),
        ("x * g", ["M", "Huntington", "L", "K"], {"model": "linear"}),
        ("x * C(g, Treatment(-1))", ["L", "M", "K", "Huntington"], {}),
    ],
)
def test_a_level_that_goes_and_returns_leaves_a_fresh_fit(terms, categories, options, tmp_path):
    def fit(rows):
        return avu.fit(rows, formula=f"y ~ {terms}", id="id", **options)

    table = table_with("Huntington", categories)
    model, whole = fit(table), fit(table)
    model.forget(table[:6])
    assert kl(model, fit(table[6:])) < 1e-3
    assert b"Huntington" not in stored(model, tmp_path / "m.avu")
    model = avu.load(tmp_path / "m.avu")
    model.learn(table[:6])
    assert kl(model, whole) < min(0.01, model.kl_estimate + 1e-9)
    assert (
        model._ledger.snapshot.preprocessor.product_sums
        == whole._ledger.snapshot.preprocessor.product_sums
    )
    model.refit(table)
    assert kl(model, whole) < 1e-9


@pytest.mark.parametrize("how", ["avu", "exact", "retrain", "changes"])
def test_a_named_reference_level_goes_with_its_rows(how, tmp_path):
    table, family = table_with("Huntington"), "linear" if how == "exact" else "logistic"
    table.loc[6:7, "g"] = "N"
    formula = "y ~ x * C(g, Treatment('Huntington'))"
    model = avu.fit(table, formula=formula, id="id", model=family)
    model.forget(table[6:8])
    if how == "changes":
        model.refit(table[8:], allow_changes=True)
    else:
        model.forget(table[:6], "retrain" if how == "retrain" else "avu", retained=table[8:])
    assert kl(model, avu.fit(table[8:], formula="y ~ x * C(g)", id="id", model=family)) < 1e-3
    assert b"Huntington" not in stored(model, tmp_path / "m.avu")
    assert avu.load(tmp_path / "m.avu").forget(table[8:10]).n_erased == 2


@pytest.mark.parametrize(
    ("id", "reference", "refused"),
    [
        ("8", "ticket 8841", False),
        ("41", "ticket 8841", False),
        ("8841", "ticket 88412", False),
        ("al", "a legal request", False),
        ("41", "customer 41.", True),
        ("8841", "user8841", True),
        ("ann@example.org", "from Ann@Example.org", True),
    ],
)
def test_a_reference_may_not_hold_an_id_of_its_request(id, reference, refused):
    table = table_with("K").assign(id=[id, *(f"c{i}" for i in range(399))])
    model = avu.fit(table, "y", "id", learner="mode")
    if not refused:
        assert model.forget(ids=id, source=table, reference=reference).reference == reference
        return
    for request in ({"ids": id, "source": table}, {"rows": table[:1]}):
        with pytest.raises(avu.InputError, match="reference holds the ID"):
            model.forget(**request, reference=reference)
    with pytest.raises(avu.InputError, match="reference holds the ID"):
        model.learn(table[:1].assign(x=0.0), reference=reference)
    assert id in model and len(model.receipts) == 1

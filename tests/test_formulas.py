"""A formula gives statsmodels' design matrix, from a frame and from that frame's CSV file."""

import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf

import avu
from avu.models.linear import Linear
from avu.tables.inference import Roles, infer_schema

pytestmark = pytest.mark.filterwarnings("ignore::avu.AvuWarning")

NUMBERS = [
    "x",
    "np.log(size)",
    "Q('net cost')",
    "I((x - 1) ** 2)",
    "I(flags & 5)",
    "I(flags | 2)",
    "I(flags ^ 3)",
    "I(~flags)",
    "I(flags // 3)",
    "I(member * x)",
    "np.where(plan == 'pro', x, 0)",
    "np.sin(np.pi * x)",
    "I((paid - day) / np.timedelta64(1, 'D'))",
]
CATEGORIES = [
    "plan",
    "risk",
    "member",
    "Q('price band')",
    "C(lag)",
    "C(lag, Treatment(-1))",
    "C(plan, Treatment('pro'))",
    "C(plan, Treatment(-1))",
    "C(risk, Treatment(reference='medium'))",
    "C(flags & 3)",
    "I(risk >= 'medium')",
    "I('high' > risk)",
    "I(grade < 2)",
    "I(day > '2021-03-02')",
    "I(day == '2021-03-02')",
    "I(paid <= '2021-03-09 12:00')",
    "I(seen >= '2021-03-28')",
    "I(wait > '2 days')",
    "I(paid - day > '9 days')",
    "I((x > 0) & (plan != 'pro'))",
    "I(~member | (size > 2))",
    "I(member == True)",
    "I(plan > 'basic')",
    "np.where(x > 0, 'up', 'down')",
]


def frame(rng, n=120):
    day = pd.Timestamp("2021-03-01") + pd.to_timedelta(rng.integers(0, 4, n), "D")
    hours = pd.to_timedelta(rng.integers(0, 96, n), "h")
    return pd.DataFrame(
        {
            "y": rng.normal(size=n),
            "x": rng.normal(size=n),
            "size": rng.lognormal(size=n),
            "net cost": rng.lognormal(size=n),
            "flags": rng.integers(0, 8, n),
            "lag": rng.integers(-2, 3, n),
            "member": rng.random(n) < 0.5,
            "plan": rng.choice(["basic", "plus", "pro"], n),
            "price band": rng.choice(["a", "b"], n),
            "risk": pd.Categorical.from_codes(
                rng.integers(0, 3, n), ["low", "medium", "high"], ordered=True
            ),
            "grade": pd.Categorical.from_codes(rng.integers(0, 4, n), [4, 3, 2, 1], ordered=True),
            "day": day,
            "paid": day + pd.to_timedelta(rng.integers(0, 400, n), "h"),
            "seen": pd.Timestamp("2021-03-26", tz="Europe/Berlin") + hours,
            "wait": pd.to_timedelta(rng.integers(0, 13, n), "D"),
        }
    )


def design(formula, table, later=None):
    schema, _ = infer_schema([avu.read_table(table)], Linear(), Roles("", formula=formula))
    rows = schema.encode(
        schema.with_factors(avu.read_table(table if later is None else later)), Linear()
    )
    return pd.DataFrame(schema.multiplied(rows).x, columns=list(schema.products.values()))


def names_in(truth):
    return [name.replace("( ~", "(~") for name in truth.exog_names]  # patsy adds that space


def assert_as_in_statsmodels(formula, table, path):
    truth = smf.ols(formula, table)
    names = names_in(truth)
    table.to_csv(path, index=False)
    for found in (design(formula, table), design(formula, table, path)):
        assert sorted(found) == sorted(names), formula
        np.testing.assert_allclose(found[names], truth.exog, 1e-12, err_msg=formula)


@pytest.mark.parametrize("factor", NUMBERS + CATEGORIES)
def test_each_factor_means_what_it_does_in_statsmodels(factor, tmp_path):
    table = frame(np.random.default_rng(0))
    assert_as_in_statsmodels(f"y ~ {factor}", table, tmp_path / "t.csv")
    assert list(design(f"y ~ {factor}", table)) == names_in(smf.ols(f"y ~ {factor}", table))


@pytest.mark.parametrize("seed", range(40))
def test_generated_formulas_give_statsmodels_design(seed, tmp_path):
    rng = np.random.default_rng(seed)
    factors = [*rng.choice(NUMBERS, 2, replace=False), *rng.choice(CATEGORIES, 3, replace=False)]
    terms = [
        rng.choice([":", " * "]).join(rng.choice(factors, rng.integers(1, 4), replace=False))
        for _ in range(rng.integers(1, 4))
    ]
    assert_as_in_statsmodels("y ~ " + " + ".join(terms), frame(rng), tmp_path / "t.csv")


@pytest.mark.parametrize(
    ("formula", "names"),
    [
        *[
            (f"{target} ~ .", ["x", "size"])
            for target in ("np.log(`Net Cost`)", "np.log(Q('net cost'))", "Q('net cost')")
        ],
        ("I(SIZE / 100) ~ .", ["x", "net cost"]),
        ("Size ~ . - X", ["net cost"]),
    ],
)
def test_a_dot_leaves_out_what_the_target_reads(formula, names):
    table = frame(np.random.default_rng(0))[["x", "size", "net cost"]]
    assert list(design(formula, table)) == ["Intercept", *names]


@pytest.mark.parametrize(
    ("factor", "message"),
    [
        ("I(x & 1)", "whole numbers"),
        ("I(plan * 2)", "needs numbers"),
        ("np.log(plan)", "needs numbers"),
        ("I(x > '3')", "needs numbers"),
        ("I(risk > 'extreme')", "'extreme' is not a category of 'risk'"),
        ("I(loose > 'low')", "have no order"),
        ("I(day > 'soon')", "'soon' is not a time"),
        ("I(paid - day)", "is a time, and not a number"),
        ("I(local > '02/03/2021')", "as 2021-03-02"),
    ],
)
def test_what_has_no_clear_meaning_is_refused(factor, message):
    table = frame(np.random.default_rng(0))
    table = table.assign(
        loose=table.risk.cat.as_unordered(), local=table.day.dt.strftime("%d/%m/%Y")
    )
    with pytest.raises(avu.InputError, match=message):
        design(f"y ~ {factor}", table)


@pytest.mark.parametrize(
    ("y", "degree", "scale", "message"),
    [
        (lambda x, noise: 32 + 1.8 * x, 1, 1, "give the target 'y' exactly"),
        (lambda x, noise: np.tanh(x + 6) + noise, 10, 1e8, r"x \*\* 5.* nearly collinear"),
    ],
)
def test_a_fit_that_the_table_rules_out_names_that_cause(y, degree, scale, message):
    rng = np.random.default_rng(0)
    x = rng.uniform(-9, -3, 82)
    table = pd.DataFrame({"x": x, "y": y(x, 0.06 * rng.normal(size=82))})
    formula = "y ~ " + " + ".join(f"I(x ** {i + 1})" for i in range(degree))
    with pytest.raises(avu.core.errors.ConvergenceError, match=message):
        avu.fit(table, formula=formula, model="linear", prior_scale=scale)

"""The quick ways that long and wide inputs take must give what the plain ways give."""

import warnings
from collections import Counter
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import avu
from avu.core.rows import Rows
from avu.learners import row_blocks
from avu.store import preprocessor, row_index
from avu.store.row_index import DIGEST, RowIndex, checksum
from avu.store.sums import ColumnSums
from avu.tables import reading
from avu.tables.table import LazyColumns
from avu.unlearners.policy import NEGLIGIBLE
from tests.problems import customers, textbook_kl, wide_table

pytestmark = pytest.mark.filterwarnings("ignore::avu.AvuWarning")

WITHOUT_COMPILING = """
import sys, jax, avu
compiled = []
jax.monitoring.register_event_duration_secs_listener(lambda name, *_, **__: compiled.append(name))
model = avu.load("m.avu")
methods = [model.forget(f"{name}.csv", name).method for name in ("avu", "newton")]
methods += [model.learn("avu.csv").method]
slow = {"scipy.special"} & set(sys.modules)  # only a request of thousands of rows repays its import
methods += [model.forget("large.csv").method]
model.save("m.avu")
slow |= {"flax", "numpyro", "optax", "pandas", "scipy.linalg"} & set(sys.modules)
print(*methods, *compiled, *slow)
"""


def test_requests_are_served_without_compiling_or_slow_imports(python, tmp_path):
    table = wide_table(30_000, 5)
    avu.fit(table, "y", "id").save(tmp_path / "m.avu")
    table[:1].to_csv(tmp_path / "avu.csv", index=False)
    table[1:30].to_csv(tmp_path / "newton.csv", index=False)
    table[30:3030].to_csv(tmp_path / "large.csv", index=False)
    done = python("-c", WITHOUT_COMPILING, cwd=tmp_path)
    assert done.stdout.split() == ["cubic", "newton", "cubic", "avu"], done.stderr


def test_the_estimate_and_not_the_length_decides_whether_the_network_runs():
    table = wide_table(20_000, 5)
    table.loc[0, ["x0", "x1", "y"]] = 40.0, 40.0, 0
    model = avu.fit(table, "y", "id")
    outlier, ordinary = (model.copy() for _ in range(2))
    assert outlier.forget(table[:1]).method == "avu"
    receipt = ordinary.forget(table[1:33])
    assert (receipt.method, receipt.notes) == ("cubic", ())
    assert (
        ordinary.certify(table.drop(index=range(1, 33))).kl < receipt.kl_estimate < 2 * NEGLIGIBLE
    )


def test_negligible_errors_do_not_build_up_without_limit():
    table = wide_table(4000, 5)
    model = avu.fit(table, "y", "id")
    receipts = [model.forget(table[start : start + 11]) for start in range(0, 1650, 11)]
    assert receipts[0].method == "cubic" and receipts[-1].method == "avu"
    assert model.certify(table[1650:]).kl < model.kl_estimate


@pytest.mark.parametrize(
    ("family", "statistic", "method"),
    [("logistic", "cubic", "cubic"), ("logistic", "gaussian", "avu"), ("poisson", "cubic", "avu")],
)
def test_numpy_and_compiled_code_give_the_same_fit_and_request(
    family, statistic, method, monkeypatch, unmasked
):
    table = customers(model=family)

    def served():
        model = avu.fit(table, "y", "customer", family, statistic=statistic)
        receipt = model.forget(table[:20], method)
        assert receipt.method == method
        return receipt.kl_estimate, model.posterior

    estimate, in_numpy = served()
    monkeypatch.setattr(type(preprocessor.built_in(family)), "in_numpy", False)
    assert served()[0] == pytest.approx(estimate, rel=1e-4)
    assert textbook_kl(served()[1], in_numpy) < (1e-16 if method == "cubic" else 1e-12)


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("logistic", {"target": "y"}),
        ("poisson", {"formula": "y ~ age + plan + shop + age:shop"}),
        ("linear", {"target": "y", "weights": "spend"}),
        ("softmax", {"target": "y"}),
    ],
)
def test_a_fit_that_leaves_out_the_zeros_of_many_levels_is_the_dense_one(
    family, options, monkeypatch
):
    table = customers(400, model=family)
    table["shop"] = [f"s{code}" for code in np.random.default_rng(1).integers(12, size=400)]
    dense = avu.fit(table, id="customer", model=family, **options)
    monkeypatch.setattr(preprocessor, "_SPARSE_FROM", 0)
    monkeypatch.setattr(row_blocks, "_SPARSE_ROWS", 64)
    # Only the fit must do without dense rows. An exact update makes a few of its own.
    with monkeypatch.context() as fitting:
        fitting.delattr(row_blocks.Blocks, "moments")
        sparse = avu.fit(table, id="customer", model=family, **options)
    # A softmax's cubature depends a little on how many parameters it is given.
    assert textbook_kl(sparse.posterior, dense.posterior) < (1e-9 if family == "softmax" else 1e-14)
    assert sparse.forget(table[:5]).kl_estimate > sparse.certify(table[5:]).kl


@pytest.mark.parametrize("weighted", [False, True])
def test_indicators_that_are_counted_have_the_sums_of_any_other_column(weighted):
    rng = np.random.default_rng(0)
    x = np.c_[np.ones(500), rng.normal(size=500), rng.random((500, 50)) < 0.1, rng.random(500)]
    rows = Rows.of(x, rng.normal(size=500))
    rows = rows._replace(weight=rng.lognormal(0, 20, 500)) if weighted else rows
    assert ColumnSums.of(rows, np.isin(x, (0, 1)).all(0)) == ColumnSums.of(rows)


@pytest.mark.parametrize("seed", range(5))
def test_the_index_holds_the_rows_that_a_list_would(seed, monkeypatch):
    monkeypatch.setattr(row_index, "_FEW_LATER", 12)
    monkeypatch.setattr(row_index, "_PIECE", 7)
    rng = np.random.default_rng(seed)
    owners = [
        rng.bytes(7) + bytes([i % 3]) for i in range(15)
    ]  # some end in a zero, and some twins
    pool = np.array([owner + rng.bytes(15) + b"." for owner in owners * 3], DIGEST)
    held = rng.choice(pool, 40).tolist()
    index = RowIndex(np.array(held, DIGEST))
    for _ in range(60):
        rows = rng.choice(pool, rng.integers(1, 5))
        if rng.random() < 0.45:
            index, held = index.including(rows), held + rows.tolist()
        else:
            positions = index.locate(rows)
            found = rows[positions >= 0].tolist()
            assert Counter(found) == Counter(rows.tolist()) & Counter(held)
            held = list((Counter(held) - Counter(found)).elements())
            others = sum(row[:8] in {own[:8] for own in found} for row in held)
            assert index.others_with_same_id(positions[positions >= 0]) == others
            index.remove(positions[positions >= 0])
        expected, written = np.array(sorted(held), DIGEST), index.in_pieces()
        assert index.digests.tolist() == np.concatenate([*written.pieces]).tolist() == sorted(held)
        assert written.length == len(held) and (index.checksum == checksum(expected)).all()
        counts = [sum(row[:8] == owner for row in held) for owner in owners]
        assert index.counts_under(np.array(owners)).tolist() == counts


def both_ways(monkeypatch, read):
    """Gives what `read` returns or raises, when no file counts as long and when all do."""
    monkeypatch.setattr(reading, "SAMPLE", 4)
    outcomes = []
    for size in (2**30, 0):
        monkeypatch.setattr(reading, "_LONG_TEXT", size)
        with warnings.catch_warnings(record=True) as said:
            warnings.simplefilter("always")
            try:
                outcome = read()
            except avu.InputError as error:
                outcome, said = str(error), []
        outcomes.append((outcome, {str(each.message) for each in said}))
    return outcomes


_CELLS = ["1", "-2,5", "", " ", " x ", '"a;b,c"', '"say ""no"""', "e\u0301", "\u00a0", "NA", "ID"]
_FAULTS = [' "a;b,c"', '"two\nlines"', '"open', 'in"side', '"a"b', "\0", "\r", "\ufeff", "\udce9"]
_LINES = st.lists(st.sampled_from(_CELLS * 12 + _FAULTS), min_size=3, max_size=3) | st.sampled_from(
    [["1", "2", "3"]] * 20 + [["id", "size", "Note"], ["", " ", ""], [], ["1", "2"], [*"1234"]]
)


@settings(
    max_examples=400, derandomize=True, deadline=None, suppress_health_check=list(HealthCheck)
)
@given(
    lines=st.lists(_LINES, min_size=3, max_size=6),
    top=st.sampled_from(["", "\ufeff", "A title\n\n"]),
    mark=st.sampled_from(";\t|"),
    ends=st.sampled_from([("\n", "\n"), ("\n", ""), ("\r\n", "\r\n"), ("\n", "\n\n")]),
)
def test_arrow_reads_a_long_file_as_python_does(lines, top, mark, ends, tmp_path, monkeypatch):
    rows = [["id", "size", "note"], *[["7", "1.5", "a"]] * 8, *lines]
    text = top.replace("\n", ends[0]) + ends[0].join(map(mark.join, rows)) + ends[1]
    (path := tmp_path / "t.csv").write_bytes(text.encode(errors="surrogateescape"))

    def read():
        table = reading.read_as_it_is(path)
        some = table.take(np.array([len(table) - 1, 0, 0]))
        cells = [{name: list(own) for name, own in t.columns.items()} for t in (some, table)]
        return cells, [*map(table.where, range(len(table)))], table.flaw, table.encoding_is_guessed

    plain, long = both_ways(monkeypatch, read)
    assert long == plain


@pytest.mark.parametrize(
    ("written", "asked"),
    [
        ([f"{i}.0" for i in range(300)], [10, 100, "0"]),
        ([f" E\u0301{i} " for i in range(300)], ["É10", "É200"]),
        (
            [f"{day} 00:00:00" for day in pd.date_range("2020-01-01", periods=300).date],
            ["2020-01-10"],
        ),
    ],
)
def test_ids_are_found_in_a_long_file_however_they_are_written(
    written, asked, tmp_path, monkeypatch
):
    customers().assign(customer=written).to_csv(path := Path(tmp_path, "t.csv"), index=False)
    model = avu.fit(path, "y", "customer")
    plain, long = both_ways(
        monkeypatch, lambda: model.copy().forget(ids=asked, source=path).n_erased
    )
    assert long == plain == (len(asked), set())
    assert isinstance(avu.read_table(path).columns, LazyColumns)

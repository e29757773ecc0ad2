import gzip
import json
import warnings
from decimal import Decimal

import numpy as np
import openpyxl
import pandas as pd
import polars as pl
import pytest
import scipy.sparse
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import avu
from avu.models.glm import Logistic, Poisson
from avu.tables import reading
from avu.tables.inference import Roles, infer_schema

CLEAN = (
    "id,size,town,y\n007,1.5,Zürich,yes\n7,-2.25,Köln,no\nNA,1234.5,Zürich,no\n"
    "9007199254740993,4,Köln,yes\n"
)
IDS = ["007", "7", "NA", "9007199254740993"]
EXPECTED = (
    IDS,
    ["intercept", "size", "town=Köln", "town=Zürich"],
    [[1, 1.5, 0, 1], [1, -2.25, 1, 0], [1, 1234.5, 0, 1], [1, 4, 1, 0]],
    [1, 0, 0, 1],
)
FRAME = pd.DataFrame(
    {
        "id": IDS,
        "size": [1.5, -2.25, 1234.5, 4],
        "town": ["Zürich", "Köln"] * 2,
        "y": ["yes", "no", "no", "yes"],
    }
)
pytestmark = pytest.mark.filterwarnings("ignore::avu.AvuWarning")


def encoded(source, model=None, **options):
    model = model or Logistic()
    schema, (table,) = infer_schema([avu.read_table(source)], model, Roles("y", "id", **options))
    rows = schema.encode(table, model)
    return list(schema.ids(table)), schema.parameter_names(model), rows.x.tolist(), rows.y.tolist()


@pytest.fixture
def saved(tmp_path):
    def save(text, encoding="utf-8"):
        (tmp_path / "t.csv").write_bytes(text.encode(encoding))
        return tmp_path / "t.csv"

    return save


VARIANTS = {
    "clean": CLEAN,
    "header case": CLEAN.replace("id,", "ID,").replace(",y\n", ",Y\n"),
    "tabs": CLEAN.replace(",", "\t"),
    "pipes": CLEAN.replace(",", "|"),
    "spaces": CLEAN.replace(",", "   "),
    "decimal comma": CLEAN.replace(",", ";").replace(".", ","),
    "grouped": CLEAN.replace("1234.5", '"1,234.5"'),
    "grouped with dots": CLEAN.replace(",", ";").replace(".", ",").replace("1234", "1.234"),
    "windows lines": CLEAN.replace("\n", "\r\n"),
    "old mac lines": CLEAN.replace("\n", "\r"),
    "title": "Customer export\n\n" + CLEAN,
    "padded title": "Customer export,,,\nCreated,2026-01-02,,\n,,,\n" + CLEAN,
    "blank rows": CLEAN.replace("\n", "\n\n,,,\n"),
    "stray spaces": CLEAN.replace(",", " , "),
    "empty columns": "," + CLEAN.replace("\n", ",,\n,"),
    "all quoted": "".join(f'"{line}"\n'.replace(",", '" ,"') for line in CLEAN.splitlines()),
    **{f"minus as {ord(dash):x}": CLEAN.replace("-", dash) for dash in "−–—‐－"},
    "decomposed accents": CLEAN.replace("ü", "u\u0308", 1),
}


@pytest.mark.parametrize("name", VARIANTS)
def test_a_variant_reads_like_the_clean_file(saved, name):
    assert encoded(saved(VARIANTS[name])) == EXPECTED


@pytest.mark.parametrize("named", [False, True])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32", "cp1252"])
def test_usual_encodings(saved, encoding, named):
    path = saved(CLEAN, encoding)
    assert encoded(avu.read_table(path, encoding=encoding if named else None)) == EXPECTED


@pytest.mark.parametrize(
    ("cell", "written", "named", "read"),
    [
        ("≥65", "utf-8", None, "≥65"),
        ("€", "utf-8", None, "€"),
        ("€", "cp1252", None, "€"),
        ("é", "utf-8", "cp1252", "Ã©"),
        ("Łódź", "cp1250", "cp1250", "Łódź"),
        ("é", "utf-16-le", "utf-16-le", "é"),
        ("é", "utf-16-be", "utf-16", "é"),
    ],
)
def test_utf8_is_utf8_unless_another_encoding_is_named(saved, cell, written, named, read):
    path = saved("\ufeff" * (named == "utf-16") + f"id,a\n1,{cell}\n", written)
    assert list(avu.read_table(path, encoding=named).columns["a"]) == [read]


@pytest.mark.parametrize(
    ("written", "named"), [("cp1252", "utf-8"), ("utf-8", "klingon"), ("utf-16-le", None)]
)
def test_text_that_is_not_in_its_encoding_is_refused(saved, written, named):
    with pytest.raises(avu.InputError, match="is not text in .*encoding="):
        avu.read_table(saved(CLEAN, written), encoding=named)


def test_gzipped_text_reads_within_the_limit(tmp_path, monkeypatch):
    path, packed = tmp_path / "t.csv.gz", gzip.compress((CLEAN + "\n" * 1000).encode())
    path.write_bytes(packed)
    assert encoded(path) == EXPECTED
    monkeypatch.setattr(reading, "MAX_FILE_BYTES", 500)
    with pytest.raises(avu.InputError, match="501 bytes or more .*past the limit"):
        encoded(path)
    path.write_bytes(packed[:40])
    with pytest.raises(avu.InputError, match="truncated or damaged gzip"):
        encoded(path)


@pytest.mark.parametrize("separator", ",;\t")
@pytest.mark.parametrize(
    ("towns", "line"),
    [
        (["a", '"b', "a", "b"], 3),
        (["a", "b", "a", '"b'], 5),
        (['"a', "b", '"a"', "b"], 2),
        (['"a', "b", '"a', "b"], 2),
        (["a", '"b', 'a"', "b"], 3),
        (['"a,c', 'b"', "a", "b"], 2),
        (['"a', *"ab" * 20_000], 2),
    ],
)
def test_a_stray_quote_is_refused_by_line(saved, towns, line, separator):
    rows = [f"c{i},{i % 2},{town}".replace(",", separator) for i, town in enumerate(towns)]
    with pytest.raises(avu.InputError, match=f"line {line} .*quote that is not closed"):
        avu.read_table(saved("\n".join([separator.join(["id", "y", "town"]), *rows])))


@pytest.mark.parametrize("separator", ",;")
@pytest.mark.parametrize("place", range(3))
def test_a_quoted_cell_may_hold_lines_separators_and_quotes(saved, place, separator):
    notes = ["12 Main St\nSpringfield, IL, USA", 'a, b\n\nc, d\n5" nail', "one\ntwo"]
    frame = pd.DataFrame({"id": list("abc"), "y": [0, 1, 0]})
    frame.insert(place, "long\nnote", notes)
    table = avu.read_table(saved(frame.to_csv(index=False, sep=separator)))
    assert (list(table.columns["long\nnote"]), list(table.places)) == (notes, [3, 5, 9])


def test_a_typed_number_is_not_parsed_again(tmp_path):
    sizes = [1.234, -2.125, 3.0, 4.567]
    frame = FRAME.assign(size=sizes, town=["0,5", "1,25"] * 2)
    frame.to_excel(tmp_path / "t.xlsx", index=False)
    decimals = frame.assign(size=[Decimal(f"{size:.3f}") for size in sizes])
    decimals.to_parquet(tmp_path / "t.parquet")
    mixed = frame.assign(size=[1.234, "-2,125", 3, np.float64(4.567)])
    for source in (*tmp_path.iterdir(), decimals, pl.from_pandas(decimals), mixed):
        for mark in (None, ","):
            x = np.array(encoded(avu.read_table(source, decimal=mark))[2])
            assert x[:, 1:].T.tolist() == [sizes, [0.5, 1.25] * 2]


def test_typed_ids_and_levels_are_spelt_as_released_models_hashed_them():
    cells = [Decimal("1.50"), 7.0, 2**53 + 1, 0.25]
    ids, names, *_ = encoded(FRAME.assign(id=cells, town=cells), categorical=["town"])
    assert ids == ["1.50", "7", "9007199254740993", "0.25"]
    assert names[2:] == [f"town={level}" for level in sorted(ids)]


def doubts(source, model=None, **options):
    with warnings.catch_warnings(record=True, action="always") as caught:
        encoded(source, model, **options)
    return " ".join(str(warning.message) for warning in caught)


def test_codes_stored_as_text_are_not_fitted_as_a_slope_in_silence(saved):
    frame = FRAME.assign(town=list("1234"))
    for source in (frame, pl.from_pandas(frame)):
        assert "'town' holds whole numbers as text" in doubts(source)
        assert "name it in categorical" in doubts(source)
    assert not doubts(frame, categorical=["town"])
    assert not doubts(saved(frame.to_csv(index=False)))
    assert not doubts(FRAME.assign(town=pd.Series([1, 2, 3, 4], dtype=object)))


def test_a_dash_is_a_minus_wherever_a_minus_can_be():
    frame = FRAME.assign(size=["−.5", "–1", "1e−2", "\u200e−3"], town=["18–25", "26–40"] * 2)
    _, names, x, _ = encoded(frame)
    assert ([row[1] for row in x], names[2]) == ([-0.5, -1, 0.01, -3], "town=18–25")


def test_a_totals_row_is_named(saved):
    rows = [f"c{i},{20 + 3 * i},{i % 4}\n" for i in range(12)]

    def table(*lines):
        return saved("".join(["id,age,y\n", *lines]))

    assert not doubts(table(*rows), Poisson())
    with pytest.raises(avu.InputError, match="line 14 .*'Grand Total' and .*sum of column 'age'"):
        encoded(table(*rows, "Grand Total,438,18\n"), Poisson())
    with pytest.raises(avu.InputError, match="line 2 .*totals row"):
        encoded(table("Summe,438,18\n", *rows), Poisson())
    assert "line 14 " in doubts(table(*rows, "c12,438,18\n"), Poisson())
    assert "labelled 'Average'" in doubts(table(*rows, "Average,36.5,2\n"), Poisson())
    assert not doubts(FRAME.assign(town=["Good", "Average"] * 2))


@pytest.mark.parametrize(("low", "high"), [(0.05, 1), (1, 6), (100, 900)])
def test_an_offset_that_was_not_logged_is_named(low, high):
    exposure = np.linspace(low, high, 400)
    frame = pd.DataFrame({"id": range(400), "y": np.rint(20 * exposure / high)})
    assert "not logged" in doubts(frame.assign(t=exposure), Poisson(), offset="t")
    assert not doubts(frame.assign(t=np.log(exposure)), Poisson(), offset="t")


def test_classes_follow_a_declared_order_and_otherwise_ignore_case(tmp_path):
    labels, order = ["high", "low", "low", "high"], ["low", "unused", "high"]
    ordered = FRAME.assign(y=pd.Categorical(labels, order, ordered=True))
    ordered.to_parquet(tmp_path / "t.parquet")
    for source in (
        ordered,
        tmp_path / "t.parquet",
        pl.from_pandas(FRAME).with_columns(y=pl.Series(labels, dtype=pl.Enum(order))),
        FRAME.assign(y=pd.Categorical([1, 2, 2, 1], [2, 1], ordered=True)),
        FRAME.assign(y=["Yes", "no", "no", "Yes"]),
    ):
        assert encoded(source) == EXPECTED
    assert encoded(FRAME.assign(y=pd.Categorical(labels, order)))[3] == [0, 1, 1, 0]


@pytest.fixture(scope="module")
def graded():
    """IDs named like an output, float32 values, and a class that is modelled by declaration."""
    x = np.linspace(-2, 2, 60, dtype=np.float32)
    y = pd.Categorical.from_codes((x > 0) ^ (np.arange(60) % 7 == 0) * 1, ["low", "high"], True)
    frame = pd.DataFrame({"lower": [f"c{i}" for i in range(60)], "x": x, "y": y})
    return frame, avu.fit(frame, "y", "lower")


def test_predict_and_show_name_the_class_and_a_refit_keeps_it(graded, cli, tmp_path):
    frame, model = graded[0], graded[1].copy()
    model.refit(frame.astype({"y": str}))
    result = model.predict(frame[-1:])
    assert result["probability"][59] > 0.8
    assert (result.attrs, result.columns.name) == ({"modelled_class": "high"}, "P(y = high)")
    model.save(path := tmp_path / "m.avu")
    frame.to_csv(rows := tmp_path / "t.csv", index=False)
    _, out, err = cli("predict", path, rows, "--json")
    assert json.loads(out)[0]["modelled_class"] == "high" and "P(y = high)" in err
    assert json.loads(cli("show", path, "--json")[1])["modelled_class"] == "high"
    assert "P(y = high)" in cli("show", path)[1]


def test_predict_keeps_an_id_that_is_named_like_an_output(graded):
    frame, model = graded
    with pytest.warns(avu.AvuWarning, match="IDs are in 'lower_id'"):
        result = model.predict(frame[:2])
    assert list(result) == ["lower_id", "probability", "lower", "upper"]
    assert list(result["lower_id"]) == ["c0", "c1"] and all(result["lower"] < result["upper"])


def test_float32_rows_that_went_through_text_are_refused_with_that_cause(graded, saved):
    frame, model = graded
    path = saved(frame[1:3].to_csv(index=False))
    with pytest.raises(avu.InputError, match="not in the model.*float32"):
        model.preview(path)
    assert len(model.preview(pd.read_csv(path, dtype={"x": "float32"})).influence) == 2
    with pytest.raises(avu.InputError, match="not in the model(?!.*float32)"):
        model.preview(frame[:1].assign(lower="stranger"))


def test_frames_parquet_and_excel_read_alike(tmp_path):
    FRAME.set_index("id").to_parquet(tmp_path / "t.parquet")
    FRAME.to_excel(tmp_path / "t.xlsx", index=False, startrow=2, startcol=1)
    for source in (
        FRAME,
        pl.from_pandas(FRAME),
        FRAME.astype({"town": "category"}),
        *tmp_path.iterdir(),
    ):
        assert encoded(source) == EXPECTED


def test_a_workbook_with_two_sheets_needs_one_named(tmp_path):
    FRAME.to_excel(tmp_path / "t.xlsx", index=False, sheet_name="data")
    book = openpyxl.load_workbook(tmp_path / "t.xlsx")
    book.create_sheet("notes").append(["read me"])
    book.save(tmp_path / "t.xlsx")
    with pytest.raises(avu.InputError, match=r"read_table\(..., sheet="):
        encoded(tmp_path / "t.xlsx")
    assert encoded(avu.read_table(tmp_path / "t.xlsx", sheet="data")) == EXPECTED


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        *[("-2.25", gap, "line 3 .*'size'.*missing") for gap in ("", "?", "NA", "nan")],
        ("Köln,no", "?,no", "line 3 .*'town'.*missing"),
        *[
            ("-2.25", bad, "line 3 .*'size'.*not a")
            for bad in ("2.2x", "5%", "1_0", "inf", "1e300")
        ],
        ("Köln,no", "KÖLN,no", "line 5 .*'town'.*nearly 'KÖLN'"),
        ("-2.25,", "", "line 3 .* 3 cells"),
        ("-2.25", "-2,25", "line 3 .* 5 cells"),
        ("\n7,", "\n,", "line 3 .*ID is empty"),
        ("town", "size", "two columns are named 'size'"),
        (",y\n", ",Y2\n", "no column 'y'"),
        ("Köln,no", "Köln,maybe", "3 values"),
        (",no", ",yes", "only the class 'yes'"),
    ],
)
def test_a_bad_table_is_refused_by_place(saved, old, new, message):
    with pytest.raises(avu.InputError, match=message):
        encoded(saved(CLEAN.replace(old, new)))


def test_an_ambiguous_number_needs_evidence_or_an_option(saved):
    path = saved("id;size;y\na;1,234;0\nb;5,678;1\n")
    with pytest.raises(avu.InputError, match="line 2 .*1234 or 1.234.*decimal="):
        encoded(path)
    assert encoded(avu.read_table(path, decimal=","))[2] == [[1, 1.234], [1, 5.678]]
    assert encoded(saved("id;size;rate;y\na;1.234;0,5;0\nb;5.678;2,25;1\n"))[2] == [
        [1, 1234, 0.5],
        [1, 5678, 2.25],
    ]


def test_missing_cells_are_dropped_or_kept_only_on_request(saved):
    path = saved(CLEAN.replace("Köln,no", "?,no"))
    with pytest.warns(avu.AvuWarning, match="left out 1 rows.*line 3"):
        assert encoded(path, missing="drop")[0] == ["007", "NA", "9007199254740993"]
    assert "town=(missing)" in encoded(path, missing="level")[1]


def test_numbers_with_a_unit_do_not_become_categories_in_silence():
    frame = pd.DataFrame({"id": range(8), "y": [0, 1] * 4, "size": [f"{i}.5 mm" for i in range(8)]})
    with pytest.warns(avu.AvuWarning, match="'size' holds numbers with a unit"):
        encoded(frame)


def test_labels_sort_as_numbers_and_codes_can_be_categories():
    frame = FRAME.assign(y=[10, 9, 9, 10], town=[2, 10, 2, 10])
    _, names, _, y = encoded(frame, categorical=["town"])
    assert (names[2:], y) == (["town=10", "town=2"], [1, 0, 0, 1])
    with pytest.raises(avu.InputError, match="row 1 .*not a count"):
        encoded(FRAME.assign(y=[1, 0.5, 2, 3]), Poisson())
    with pytest.raises(avu.InputError, match="rounded to a float"):
        encoded(FRAME.assign(id=[1.0, 2.0, 3.0, 2.0**53]))


@pytest.mark.parametrize(
    ("extra", "message"),
    [
        (
            lambda n: {"name": [f"n{i}" for i in range(n)]},
            "levels in column 'name' is past the limit",
        ),
        (lambda n: {"name": [f"n{i % 900}" for i in range(n)]}, "like an ID"),
        (lambda n: {f"x{i}": np.zeros(n) for i in range(5000)}, "parameters is past the limit"),
    ],
)
def test_limits(extra, message):
    with pytest.raises(avu.InputError, match=message):
        avu.fit(pd.DataFrame({"id": range(1200), "y": [0, 1] * 600, **extra(1200)}), "y", "id")


def mutations(content):
    edit = st.tuples(
        st.integers(0, len(content)),
        st.integers(0, 8),
        st.binary(max_size=4) | st.sampled_from([b'"', b",", b"\n", b";", b" "]),
    )

    def apply(edits):
        result = content
        for at, cut, insert in edits:
            result = result[:at] + insert + result[at + cut :]
        return result

    return st.lists(edit, min_size=1, max_size=5).map(apply) | st.integers(0, len(content)).map(
        lambda n: content[:n]
    )


FUZZ = settings(
    max_examples=300,
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)


@pytest.mark.parametrize("kind", ["csv", "parquet", "excel"])
def test_a_damaged_file_is_read_or_refused(tmp_path, kind):
    path, outcomes = tmp_path / ("t.xlsx" if kind == "excel" else "t"), set()
    getattr(FRAME, f"to_{kind}")(path, index=False)

    @FUZZ
    @given(mutations(path.read_bytes()) | st.text(',;"\n\r 1.-ayid', max_size=40).map(str.encode))
    def attempt(content):
        path.write_bytes(content)
        try:
            with warnings.catch_warnings(action="ignore"):
                outcomes.add(bool(np.isfinite(encoded(path)[2]).all()))
        except avu.InputError:
            outcomes.add("refused")

    attempt()
    assert "refused" in outcomes and False not in outcomes


def test_a_column_vector_is_a_column_and_a_sparse_matrix_names_its_remedy():
    x = np.eye(3)
    assert avu.read_table((x, np.arange(3)[:, None])).column("y").tolist() == [0, 1, 2]
    with pytest.raises(avu.InputError, match="toarray"):
        avu.read_table(scipy.sparse.csr_array(x))

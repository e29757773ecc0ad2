import warnings

import numpy as np
import openpyxl
import pandas as pd
import polars as pl
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import avu
from avu.models.glm import Logistic, Poisson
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
    "decomposed accents": CLEAN.replace("ü", "u\u0308", 1),
}


@pytest.mark.parametrize("name", VARIANTS)
def test_a_variant_reads_like_the_clean_file(saved, name):
    assert encoded(saved(VARIANTS[name])) == EXPECTED


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-le", "utf-32", "cp1252"])
def test_usual_encodings(saved, encoding):
    if encoding == "utf-16-le":
        assert encoded(avu.read_table(saved(CLEAN, encoding), encoding=encoding)) == EXPECTED
    else:
        assert encoded(saved(CLEAN, encoding)) == EXPECTED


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
    with pytest.raises(avu.InputError, match="--sheet"):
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
    with pytest.raises(avu.InputError, match="line 2 .*1234 or 1.234.*--decimal"):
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
        encoded(pd.DataFrame({"id": range(1200), "y": [0, 1] * 600, **extra(1200)}))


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

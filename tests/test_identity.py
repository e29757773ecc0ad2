"""A request erases the people that it names, however their IDs and rows were saved."""

import warnings
from decimal import Decimal

import numpy as np
import openpyxl
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

import avu
from avu.store.sums import canonical
from avu.tables import reading
from tests import misread
from tests.misread import PLAIN, RIDGE

pytestmark = pytest.mark.filterwarnings("ignore::avu.AvuWarning")


def fit(table=PLAIN, **options):
    return avu.fit(table, id="id", **RIDGE | options)


def gone(model, ids=PLAIN.id):
    return [id for id in ids if id not in model]


@pytest.mark.parametrize(
    "ids",
    [7.0, "7.0", Decimal("7.00"), b"7", np.float32(7), pl.Series([7.0]), pa.array([7])],
    ids=lambda given: type(given).__name__,
)
def test_a_whole_number_is_one_id_in_any_type(ids, tmp_path):
    for write in (lambda _: PLAIN, misread.with_decimals, misread.with_float_text):
        for source in (PLAIN, write(tmp_path)):
            model = fit(write(tmp_path))
            model.forget(ids=ids, source=source)
            assert gone(model) == [7]


@pytest.mark.parametrize(
    ("write", "id"),
    [
        (misread.with_bytes, "007"),
        (misread.with_uuids, str(misread.UUIDS[7])),
        (misread.with_uuids, misread.UUIDS[7]),
        (misread.with_padded_ids, "00007"),
        (misread.with_padded_keys, "001"),
    ],
)
def test_an_id_is_what_its_file_shows(write, id, tmp_path):
    model = fit(source := write(tmp_path))
    assert id in model and model.forget(ids=id, source=source).n_erased and id not in model


def test_text_stays_text_and_a_replay_erases_nobody_else():
    names = ["7", "007", "7.0", "1.1", "1.10"]
    table = PLAIN.assign(id=[*names, *(f"c{i}" for i in range(19))])
    for name in names:
        model = fit(table)
        model.forget(ids=name, source=table)
        model.refit(table[table.id != name])
        with pytest.warns(avu.AvuWarning, match="nobody was erased.*The model has the ID"):
            model.forget(ids=name, source=table, unknown="skip")
        assert gone(model, names) == [name]


def test_a_refusal_names_the_spelling_that_the_model_or_the_source_has():
    padded = PLAIN.assign(id=PLAIN.id.map("{:03}".format))
    for request in ({"ids": 7, "source": padded}, {"rows": PLAIN[7:8]}):
        with pytest.raises(avu.InputError, match="has the ID '007', but not '7'"):
            fit(padded).forget(**request)
    with pytest.raises(avu.InputError, match="The source has '7'"):
        fit(padded).forget(ids="007", source=PLAIN)


@pytest.mark.parametrize(("start", "kind"), [(2**60, "float64"), (2**24, "float32")])
def test_a_rounded_id_erases_nobody(start, kind):
    table = PLAIN.assign(id=start + PLAIN.id)
    model, rounded = fit(table), table.astype({"id": kind})
    for ids in (rounded.id[1:2], rounded.id.to_numpy()[1], rounded[1:2], pl.Series(rounded.id)):
        with pytest.raises(avu.InputError, match="rounded to a float"):
            model.forget(ids=ids, source=table, unknown="skip")
    for call in (
        lambda: model.forget(ids=start, source=rounded),
        lambda: model.forget(rounded[1:2], unknown="skip"),
        lambda: rounded.id.to_numpy()[1] in model,
        lambda: fit(table.assign(id=["a", *rounded.id.to_numpy()[1:]])),
    ):
        with pytest.raises(avu.InputError, match="rounded to a float"):
            call()
    assert model.n_rows == 24


def test_a_gap_among_long_ids_does_not_round_them(tmp_path):
    table = PLAIN.assign(id=2**60 + PLAIN.id)
    later = pl.concat([pl.from_pandas(table), pl.DataFrame({"x": [0.0]})], how="diagonal")
    later.write_parquet(tmp_path / "t.parquet")
    for source in (
        later,
        later.to_pandas(use_pyarrow_extension_array=True),
        tmp_path / "t.parquet",
    ):
        model = fit(table)
        model.forget(ids=2**60 + 3, source=source)
        assert gone(model, table.id) == [2**60 + 3]


@pytest.mark.parametrize(
    "text",
    [
        "1\n2\n",
        "ID\r\n1.0\r\n2\r\n",
        "Requests in May\nid\n1\n2\n",
        "id\n1\nid\n2\n",
        "n;id\na;1\nb;2",
    ],
)
def test_a_list_of_ids_is_read_whole(text, tmp_path):
    (path := tmp_path / "ids.txt").write_text(text)
    (model := fit()).forget(ids=path, source=PLAIN)
    assert gone(model) == [1, 2]


def test_what_is_not_a_list_of_ids_is_refused_even_under_skip(tmp_path):
    (path := tmp_path / "ids").write_text("1\n2\nid\n3\n")
    (wide := tmp_path / "wide.csv").write_text("1\nid,note\n3,a\n")
    for ids, message in [
        (path, "line 1 .*ID '1', but is above the header on line 3"),
        (wide, "line 1 .*above the header on line 2"),
        (str(path), "name of a file"),
        ("absent.txt", "name of a file"),
        ([path], "a path among the IDs"),
        (PLAIN.id < 3, "like a mask"),
        (np.ma.masked_equal([1, 2], 2), "is empty"),
        (pd.array([1, None]), "is empty"),
    ]:
        with pytest.raises(avu.InputError, match=message):
            fit().forget(ids=ids, source=PLAIN, unknown="skip")


def test_a_sheet_is_named_for_the_workbooks_that_have_it(cli, tmp_path):
    fit().save(path := tmp_path / "m.avu")
    PLAIN.to_excel(source := tmp_path / "t.xlsx", index=False)
    with pd.ExcelWriter(ids := tmp_path / "ids.xlsx") as book:
        PLAIN[["id"]][:2].to_excel(book, sheet_name="May", index=False)
        PLAIN[["id"]][2:4].to_excel(book, sheet_name="June", index=False)
    assert cli("forget", path, "--ids", ids, "--source", source, "--sheet", "June")[0] == 0
    assert gone(avu.load(path)) == [2, 3]


def test_an_id_outside_ascii_needs_unicode_or_a_named_encoding(tmp_path):
    path = misread.in_cyrillic(tmp_path)
    model = fit(named := avu.read_table(path, encoding="cp1251"))
    (ids := tmp_path / "ids.txt").write_bytes("Иванов3\n".encode("cp1251"))
    for call in (
        lambda: fit(path),
        lambda: model.forget(path, unknown="skip"),
        lambda: model.forget(ids="Иванов3", source=path, unknown="skip"),
        lambda: model.forget(ids=ids, source=named, unknown="skip"),
    ):
        with pytest.raises(avu.InputError, match="not Unicode.*encoding="):
            call()
    assert model.forget(ids="Иванов3", source=named).n_erased == 1


@pytest.mark.parametrize(
    "values",
    [
        pd.date_range("2024-01-01", periods=3),
        pd.date_range("2024-01-01 08:30", periods=3, tz="UTC"),
        pd.to_timedelta([1, 2, 30], "D"),
        pd.array([1, 2, None]),
        pd.Categorical(["NA", "EU", None]),
        pd.array([True, False, None]),
    ],
    ids=lambda values: str(values.dtype),
)
def test_a_category_is_the_same_after_a_csv_file(values, tmp_path):
    table = PLAIN.assign(kind=values[PLAIN.id.to_numpy() % 3])
    options, path = {"categorical": ["kind"], "missing": "level"}, tmp_path / "t.csv"
    written = table.astype({"kind": float}) if values.dtype == "Int64" else table
    for save in (
        lambda: written.to_csv(path, index=False),
        lambda: pl.from_pandas(written).write_csv(path),
    ):
        model = fit(table, **options)
        assert len(model.posterior.names) == 5
        if values.dtype.kind != "m" or not path.exists():  # polars writes no durations
            save()
        assert model.forget(ids=[0, 1, 2], source=path).n_erased == 3


def test_the_last_digits_of_a_float_do_not_hide_its_row():
    ties = (2**35 + 977 * PLAIN.id.to_numpy() + 0.5) / 2**35
    below, above = np.nextafter(ties, 0), np.nextafter(ties, 2)
    assert (canonical(below) != canonical(above)).all()
    table, read_back = PLAIN.assign(a=below, b=above / 64), PLAIN.assign(a=above, b=below / 64)
    model = fit(table)
    model.forget(read_back[:3])
    model.forget(ids=3, source=read_back)
    assert model.certify(read_back[4:]).kl < 1e-6 and model.refit(read_back[4:]).n_rows == 20
    with pytest.raises(avu.InputError, match="edited"):
        model.forget(read_back[5:6].assign(a=lambda row: row.a + 1e-9))


def test_a_row_that_was_never_learnt_may_hold_anything():
    later = pd.concat([PLAIN.astype({"x": object}), PLAIN[3:4].assign(x="tbc")])
    assert fit().forget(ids=3, source=later).n_erased == 1
    with pytest.raises(avu.InputError, match="'tbc' is not a plain number"):
        fit().forget(ids=3, source=later[4:])


def test_indexes_and_masks_are_not_ignored():
    columns = dict(PLAIN)
    with pytest.raises(avu.InputError, match="different indexes"):
        fit(columns | {"y": PLAIN.y[::-1]})
    with pytest.raises(avu.InputError, match="different indexes"):
        avu.read_table((PLAIN[["x"]], PLAIN.y[::-1]))
    for values in (PLAIN.x, PLAIN.id, PLAIN.id.astype(str), PLAIN[["x", "id"]]):
        masked = np.ma.array(values.to_numpy())
        masked[5] = np.ma.masked
        with pytest.raises(avu.InputError, match="row 5 .*'x'.*missing"):
            fit(columns | {"x": masked})


def hidden(folder):
    return misread.workbook(
        folder, PLAIN, lambda sheet: sheet.row_dimensions.group(4, 9, hidden=True)
    )


def joined_twice(folder):
    text = PLAIN.to_csv(index=False, lineterminator="\n")
    (folder / "t.csv").write_text(text + "\ufeff" + text.replace("id,x,y", "ID,y,x"), "utf-8")
    return folder / "t.csv"


@pytest.mark.parametrize(
    ("write", "message"),
    [
        (hidden, "row 4 .*hidden"),
        (misread.with_merged_cells, "D2:D13 .*merged"),
        (misread.with_formulas, "cell D2 .*no stored result"),
        (lambda folder: misread.with_formulas(folder, "", True), "cell D2 .*no stored result"),
        (joined_twice, "line 26 .*repeats the header"),
        (misread.in_a_delta_lake, "Delta Lake"),
    ],
)
def test_a_file_that_is_not_what_it_shows_is_refused(write, message, tmp_path):
    path, model = write(tmp_path), fit()
    for call in (
        lambda: avu.read_table(path),
        lambda: fit(path, missing="indicator"),
        lambda: model.forget(path, unknown="skip"),
        lambda: model.forget(ids=3, source=path),
        lambda: model.forget(ids=path, source=PLAIN),
        lambda: model.refit(path, allow_changes=True),
    ):
        with pytest.raises(avu.InputError, match=message):
            call()


def test_stored_results_and_a_merged_title_are_read(tmp_path):
    assert set(avu.read_table(misread.with_formulas(tmp_path, "0", True)).text("square")) == {"0"}
    assert set(avu.read_table(misread.with_formulas(tmp_path, "4")).text("square")) == {"4"}

    def entitle(sheet):
        sheet.insert_rows(1)
        sheet["A1"] = "Customers"
        sheet.merge_cells("A1:C1")

    assert fit(misread.workbook(tmp_path, PLAIN, entitle)).n_rows == 24


def test_a_folder_keeps_every_column_and_key(tmp_path):
    table = PLAIN.assign(_zone=["01", "a b"] * 12)
    table.to_parquet(tmp_path, partition_cols=["_zone"])
    (tmp_path / "_SUCCESS").touch()
    (tmp_path / "_zone=c").mkdir()
    PLAIN[:2].assign(id=[24, 25], z=[5.0, 6.0]).to_parquet(tmp_path / "_zone=c" / "later.parquet")
    read = avu.read_table(tmp_path)
    assert list(read.text("_zone")) == ["01"] * 12 + ["a b"] * 12 + ["c"] * 2
    assert list(read.text("z")) == [""] * 24 + ["5", "6"]


@pytest.mark.parametrize("end", ["\n", "\r\n", "\r", "\n\n"])
def test_one_row_past_the_limit_is_refused_before_any_is_split(end, tmp_path, monkeypatch):
    (path := tmp_path / "t.csv").write_text(
        PLAIN.to_csv(index=False, lineterminator=end), newline=""
    )
    monkeypatch.setattr(reading, "MAX_ROWS", 25 if end == "\n\n" else 24)
    with warnings.catch_warnings(action="error"):
        assert len(avu.read_table(path)) == 24
    monkeypatch.setattr(reading, "MAX_ROWS", 23)
    monkeypatch.delattr(reading, "_split")
    with pytest.raises(avu.InputError, match="past the limit"):
        avu.read_table(path)


@pytest.mark.parametrize(
    ("number_format", "shown"),
    [('"C"00000', "C00007"), ("000-000", "000-007"), ("00000;@", "00007"), ('0" kg"', "7")],
)
def test_an_id_is_as_excels_format_for_codes_shows_it(number_format, shown, tmp_path):
    book = openpyxl.Workbook()
    book.active.append(["id", "x", "y"])
    for row in range(20):
        book.active.append([row, row % 7, row % 2])
        book.active.cell(row + 2, 1).number_format = number_format
    book.save(tmp_path / "rows.xlsx")
    assert shown in avu.fit(tmp_path / "rows.xlsx", "y", "id", learner="mode")

"""Tables that the first rules read in another way. Each function writes one, or returns a frame."""

import re
import uuid
import zipfile
from decimal import Decimal

import numpy as np
import openpyxl
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq

ROWS = np.arange(24)
PLAIN = pd.DataFrame({"id": ROWS, "x": ROWS % 7 / 4, "y": (ROWS * 5 % 11) / 8 + ROWS % 3})
RIDGE = {"target": "y", "model": "ridge", "learner": "mode"}
UUIDS = [uuid.UUID(int=2**127 + 977 * i) for i in range(24)]


def with_bytes(folder):
    return PLAIN.assign(id=[b"%03d" % i for i in ROWS], kind=[b"a", b"b"] * 12)


def with_uuids(folder):
    ids = pa.array([own.bytes for own in UUIDS], pa.uuid())
    pq.write_table(pa.table({"id": ids, "x": PLAIN.x, "y": PLAIN.y}), folder / "t.parquet")
    return folder / "t.parquet"


def with_decimals(folder):
    return PLAIN.assign(id=[Decimal(f"{i}.00") for i in ROWS])


def with_float_text(folder):
    PLAIN.astype({"id": float}).to_csv(folder / "t.csv", index=False)
    return folder / "t.csv"


def with_narrow_floats(folder):
    return PLAIN.assign(id=(2**25 + 8 * ROWS).astype(np.float32))


def in_cyrillic(folder):
    PLAIN.assign(id=[f"Иванов{i}" for i in ROWS]).to_csv(
        folder / "t.csv", index=False, encoding="cp1251"
    )
    return folder / "t.csv"


def with_a_region_called_na(folder):
    return PLAIN.assign(region=pd.Categorical(["NA", "EU", None] * 8))


def workbook(folder, table, edit):
    table.to_excel(path := folder / "t.xlsx", index=False, engine="openpyxl")
    book = openpyxl.load_workbook(path)
    edit(book.active)
    book.save(path)
    return path


def with_padded_ids(folder):
    def pad(sheet):
        for cell in sheet["A"][1:]:
            cell.number_format = "00000"

    return workbook(folder, PLAIN, pad)


def with_merged_cells(folder):
    table = PLAIN.assign(region=np.repeat(["north", "south"], 12))
    return workbook(folder, table, lambda sheet: sheet.merge_cells("D2:D13"))


def with_formulas(folder, result="0", calculated=False):
    """As XlsxWriter saves them, unless the arguments say otherwise."""

    def settle(sheet):
        sheet.parent.calculation.fullCalcOnLoad = not calculated

    path = workbook(folder, PLAIN.assign(square=[f"=B{i + 2}^2" for i in ROWS]), settle)
    with zipfile.ZipFile(path) as archive:
        members = {name: archive.read(name).decode() for name in archive.namelist()}
    with zipfile.ZipFile(path, "w") as archive:
        for name, text in members.items():
            archive.writestr(name, re.sub(r"</f><v ?(/>|></v>)", f"</f><v>{result}</v>", text))
    return path


def with_padded_keys(folder):
    PLAIN.assign(id=[f"{i // 4:03}" for i in ROWS]).to_parquet(folder / "t", partition_cols=["id"])
    return folder / "t"


def in_a_delta_lake(folder):
    (folder / "t" / "_delta_log").mkdir(parents=True)
    (folder / "t" / "_delta_log" / "00000000000000000000.json").write_text("{}")
    PLAIN.to_parquet(folder / "t" / "part-0.parquet")
    return folder / "t"


def for_a_formula(folder):
    return PLAIN.assign(
        flags=ROWS * 3 % 8,
        day=pd.Timestamp("2021-03-01") + pd.to_timedelta(ROWS % 5, "D"),
        risk=pd.Categorical.from_codes(ROWS // 2 % 3, ["low", "medium", "high"], ordered=True),
    )


FORMULA = "y ~ I(flags & 1) + I(day > '2021-03-02') + I(risk >= 'medium')"
CASES = {
    "bytes": (with_bytes, RIDGE),
    "uuids": (with_uuids, RIDGE),
    "decimals": (with_decimals, RIDGE),
    "float-text": (with_float_text, RIDGE),
    "narrow-floats": (with_narrow_floats, RIDGE),
    "cyrillic": (in_cyrillic, RIDGE),
    "region-na": (with_a_region_called_na, {**RIDGE, "missing": "level"}),
    "padded-ids": (with_padded_ids, RIDGE),
    "merged": (with_merged_cells, {**RIDGE, "missing": "level"}),
    "uncalculated": (with_formulas, RIDGE),
    "padded-keys": (with_padded_keys, RIDGE),
    "delta-lake": (in_a_delta_lake, RIDGE),
    "formula": (for_a_formula, {"formula": FORMULA, "model": "linear"}),
}

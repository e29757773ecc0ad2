"""A released model reads requests as it read its rows, until it is refitted."""

import pytest

import avu
from avu.tables.reading import read_as_it_is
from tests import misread
from tests.conftest import ROOT

pytestmark = pytest.mark.filterwarnings("ignore::avu.AvuWarning")
REFUSED = {
    "narrow-floats": "rounded to a float",
    "cyrillic": "encoding=",
    "merged": "are merged",
    "uncalculated": "no stored result",
    "delta-lake": "Delta Lake",
}


def released(name, folder):
    write, options = misread.CASES[name]
    return avu.load(ROOT / "tests/fixtures/first_rules" / f"{name}.avu"), write(folder), options


@pytest.mark.parametrize("name", misread.CASES)
def test_every_row_can_still_be_erased(name, tmp_path):
    model, source, _ = released(name, tmp_path)
    table = read_as_it_is(source)
    model.forget(table.take(slice(4)), "none")
    model.save(tmp_path / "m.avu")
    for half in (slice(4, 14), slice(14, None)):
        receipt = avu.load(tmp_path / "m.avu").forget(table.take(half), "none")
        assert receipt.n_erased == 10


@pytest.mark.parametrize(
    ("name", "id"),
    [
        ("bytes", b"003"),
        ("uuids", misread.UUIDS[3]),
        ("decimals", "3.00"),
        ("float-text", "3.0"),
        ("narrow-floats", 2**25 + 8),
        ("cyrillic", "Иванов3".encode("cp1251").decode("cp1252")),
        ("padded-ids", 3),
        ("uncalculated", 3),
        ("padded-keys", 3),
        ("delta-lake", 3),
    ],
)
def test_an_id_is_found_as_it_was_read(name, id, tmp_path):
    model, source, _ = released(name, tmp_path)
    id = id.bytes if name == "uuids" and id not in model else id
    assert id in model and model.forget(ids=[id], source=source).n_erased and id not in model


def test_a_refusal_names_the_spelling_that_was_hashed(tmp_path):
    model, source, _ = released("float-text", tmp_path)
    with pytest.raises(avu.InputError, match="has the ID '3.0', but not '3'"):
        model.forget(ids=3, source=source)


@pytest.mark.parametrize("allow_changes", [False, True])
@pytest.mark.parametrize("name", misread.CASES)
def test_a_refit_takes_the_present_rules(name, allow_changes, tmp_path):
    model, source, options = released(name, tmp_path)
    if name in REFUSED:
        with pytest.raises(avu.InputError, match=REFUSED[name]):
            model.refit(source, allow_changes=allow_changes)
        return
    receipt = model.refit(source, allow_changes=allow_changes)
    assert (receipt.n_added, receipt.n_changed, receipt.n_erased) == (0, 0, 0)
    fresh = avu.fit(source, id="id", **options)
    assert model.posterior.names == fresh.posterior.names
    assert model._ledger.snapshot.preprocessor.sums == fresh._ledger.snapshot.preprocessor.sums
    ids = fresh._ledger.snapshot.preprocessor.schema.ids(avu.read_table(source))
    assert all(id in model for id in ids)

"""A table has integer ids or string ids, and the other kind would name the wrong rows."""

import uuid
from dataclasses import replace

import numpy as np
import pytest

from embank import Hashed, hash_id
from embank_server import StoreError, Table, erase, publish, upsert
from embank_server.store.log.publishing import publish_rows
from embank_server.store.reader import Store
from embank_server.store.tables.table import to_source
from tests.server.store.contents import contents, run, vectors

pytestmark = pytest.mark.backend("folder")


@pytest.fixture
def store(store):
    publish(store.path, {"named": Table(vectors(1, 2), keys=["42", "43"])})
    return store


@pytest.mark.parametrize(
    ("table", "ids", "cause"),
    [
        ("keyed", ["10"], "'keyed' has integer ids, and these are strings"),
        ("keyed", np.array([b"10"]), "'keyed' has integer ids"),
        ("keyed", Hashed([10]), "'keyed' has integer ids"),
        ("dense", ["1"], "'dense' has integer ids"),
        ("named", [42], "'named' has string ids, and these are integers"),
        ("named", ["42", 43], r"mix strings \(first at position 0\) and integers"),
    ],
)
def test_the_wrong_kind_is_refused_in_every_write(store, table, ids, cause):
    for write in (
        lambda: upsert(store.path, {table: (ids, vectors(7))}),
        lambda: upsert(store.path, delete={table: ids}),
    ):
        with pytest.raises(StoreError, match=cause):
            write()
    assert store.head() == 2


def test_a_caller_can_hash_for_itself_and_a_uuid_is_its_text(store):
    id = uuid.UUID(int=5)
    publish(store.path, {"own": Table(vectors(1), keys=Hashed([hash_id("a")]))})
    upsert(
        store.path, {"own": (["a", id], vectors(2, 3))}, delete={"named": Hashed([hash_id("42")])}
    )
    assert contents(store)["own"] == {hash_id("a"): 2, hash_id(str(id)): 3}
    assert contents(store)["named"] == {hash_id("43"): 2}


def test_a_table_is_published_with_one_kind(store):
    with pytest.raises(StoreError, match="keys mix strings"):
        publish(store.path, {"both": Table(vectors(1, 2), keys=[1, "a"])})
    publish(store.path, {"empty": Table(vectors(), keys=Hashed([]))})
    with pytest.raises(StoreError, match="has string ids"):
        upsert(store.path, {"empty": ([1], vectors(1))})


def test_an_export_of_string_ids_comes_back_as_such(store, tmp_path):
    assert "has integer ids" in run("rows", store, "keyed", "10", "--strings").output
    run("export", store, "named", file := tmp_path / "again.parquet")
    assert run("import", store, file, "--hashed").exit_code == 0
    assert run("rows", store, "again", "43", "--strings").output.startswith("43: 2")
    assert Store(store.path).state(store.head()).table("again").string_ids


@pytest.mark.parametrize(
    ("keys", "first", "wrong", "cause"),
    [
        (Hashed([]), [], [42], "has string ids"),
        (np.empty(0, np.int64), ["42"], [42], "has string ids"),
        ([], [2**63 - 1], ["42"], "has integer ids"),
        ([], ["42"], [42], "has string ids"),
    ],
)
def test_a_table_that_began_empty_has_one_kind_too(place, keys, first, wrong, cause):
    publish(place, {"users": Table(np.empty((0, 4)), keys=keys)})
    for _ in range(2):
        upsert(place, {"users": (first, vectors(*range(len(first))))})
    for write in (
        lambda: erase(place, "users", wrong),
        lambda: upsert(place, {"users": (wrong, vectors(1))}),
        lambda: upsert(place, delete={"users": wrong}),
    ):
        with pytest.raises(StoreError, match=f"'users' {cause}"):
            write()


@pytest.mark.parametrize(
    ("keys", "wrong", "cause"),
    [
        ([42, 43], ["42"], "integer"),
        (["42", "43"], [42], "string"),
    ],
)
def test_the_keys_tell_the_kind_that_an_earlier_release_did_not_record(place, keys, wrong, cause):
    source = to_source("users", Table(vectors(*range(len(keys))), keys=keys))
    publish_rows(place, {"users": replace(source, string_ids=None)})
    with pytest.raises(StoreError, match=f"'users' seems to have {cause} ids"):
        erase(place, "users", wrong)
    assert erase(place, "users", keys[:1]).rows == 1


def test_an_erasure_that_misses_a_table_of_unrecorded_kind_is_refused(place):
    source = to_source("users", Table(vectors(1, 2), keys=[2**60, 2**61]))
    publish_rows(place, {"users": replace(source, string_ids=None)})
    with pytest.raises(StoreError, match="no row has these ids, and table 'users' does not record"):
        erase(place, "users", [str(2**60)])
    assert [erase(place, "users", [2**60]).rows for _ in range(2)] == [1, 0]
    assert erase(place, "users", [2**62], ahead=True).rows == 0

"""No table gets past an erasure by having the other kind of ids."""

import pytest

from embank_server import StoreError, Table, erase, publish
from embank_server.store.log.publishing import drop
from embank_server.store.log.rollback import rollback
from tests.server.store.contents import contents, put, run, vectors

MISSES = "has erased only integer ids, so it would miss their rows"


@pytest.mark.parametrize("name", ["mon/users", "tue/users"])
def test_an_import_that_turns_the_ids_into_strings(store, name):
    def import_strings():
        users = Table(vectors(7, 8), keys=["7", "8"])
        publish(store.path, {name: users}, replace=True, strict=False)

    publish(store.path, {"mon/users": Table(vectors(7, 8), keys=[7, 8])})
    erase(store.path, "*/users", [7])
    with pytest.raises(StoreError, match=MISSES) as refusal:
        import_strings()
    if "first drop the table" in str(refusal.value):
        drop(store, [name])
    erase(store.path, "*/users" if name == "mon/users" else "tue/*", ["7"], ahead=True)
    for _ in range(2):
        import_strings()
        assert list(contents(store)[name].values()) == [8]


def test_a_rollback_to_a_table_that_was_dropped_when_the_ids_were_erased(store):
    version = publish(store.path, {"users": Table(vectors(7, 8), keys=["7", "8"])})
    drop(store, ["users"])
    erase(store.path, "users", [7], ahead=True)
    with pytest.raises(StoreError, match=MISSES):
        rollback(store, version)
    assert (
        "cannot be read" in run("rows", store, "users", 7, "--strings", "--version", version).stderr
    )
    erase(store.path, "users", ["7"], ahead=True)
    rollback(store, version)
    assert list(contents(store)["users"].values()) == [8]


def test_the_first_write_to_a_table_that_was_published_empty(store):
    erase(store.path, "*/users", [7], ahead=True)
    publish(store.path, {"tue/users": Table(vectors(), keys=[])})
    with pytest.raises(StoreError, match=f"{MISSES}; first erase"):
        put(store, "tue/users", {"7": 7, "8": 8})
    erase(store.path, "*/users", ["7"])
    put(store, "tue/users", {"7": 7, "8": 8})
    assert list(contents(store)["tue/users"].values()) == [8]

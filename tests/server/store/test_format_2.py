"""format_2/ was written by Embank 0.2.0. Every release must open it, so it is never remade.

Its versions: 1 imports `users` (string ids), `items` and `dense` (two partitions each) and `uint2`;
2 and 3 upsert; 4 compacts, to patches; 5 drops `uint2`; 6 rolls it back to 1; 7 upserts `items`;
8 compacts, to patches; 9 erases bob and cy; 10 erases row 2 of `dense`; 11 lifts cy; 12 upserts
bob, cy and an item. Pruning then kept everything from 8 on, and what is next to 1, 5 and 6.
"""

import shutil
from pathlib import Path

import numpy as np
import pytest

from embank import hash_id
from embank_server import upsert
from embank_server.store.layout import FORMAT
from embank_server.store.listing import kept_versions, read_values
from embank_server.store.log.history import Retention, read_retention
from embank_server.store.log.rollback import rollback
from embank_server.store.reader import Store
from embank_server.store.upkeep.compaction import compact
from embank_server.store.upkeep.pruning import prune
from embank_server.store.upkeep.verification import verify

FIXTURE = Path(__file__).parent / "format_2"
USERS = [hash_id(name) for name in ("ann", "bob", "cy", "di", "eve")]
ITEMS = [0, -1, 2**32, 2**63 - 1, 7, 8]


def values(store, version, table, ids):
    rows = read_values(store.state(version), table, np.array(ids))
    return [None if row is None else row.tolist() for row in rows]


@pytest.fixture
def copy(tmp_path):
    return Store(shutil.copytree(FIXTURE, tmp_path / "copy"))


def test_partitions_patches_and_upserts_read_as_they_were_written():
    store = Store(FIXTURE)
    assert values(store, 1, "items", ITEMS) == [[1], [2], [3], [4], [5], None]
    assert values(store, 4, "items", ITEMS) == [[1], None, [3], [4], [5], [6]]
    assert values(store, 12, "items", ITEMS) == [[9], None, [3], [4], [50], [6]]
    assert values(store, 12, "dense", [0, 1, 3, 4]) == [[10], [21], [13], [14]]
    assert values(store, 12, "uint2", [0, 1]) == [[0, 1, 3], [0.5, -1, 3.5]]
    tables = store.state(12).tables
    assert (tables["users"].string_ids, tables["items"].string_ids) == (True, False)


def test_its_erasures_hold_in_every_version():
    store = Store(FIXTURE)
    assert values(store, 1, "users", USERS) == [[1], None, None, [4], None]
    assert values(store, 12, "users", USERS) == [[1], None, [30], [4], [5]]
    assert values(store, 1, "dense", [2]) == values(store, 12, "dense", [2]) == [None]


def test_the_history_is_whole():
    store = Store(FIXTURE)
    assert {each["version"]: each["action"] for each in kept_versions(store)} == {
        1: "import",
        4: "compact",
        5: "drop",
        6: "rollback",
        8: "compact",
        9: "erase",
        10: "erase",
        11: "lift",
        12: "upsert",
    }
    assert read_retention(store.backend) == Retention(days=30, compactions=1, imports=5)
    assert not verify(store).damage


def test_it_moves_up_with_its_first_write_and_loses_nothing(copy):
    assert copy.backend.read_identity().format == 2
    upsert(copy.path, {"users": (["ann", "bob"], [[7.0], [8.0]])})
    assert copy.backend.read_identity().format == FORMAT
    rollback(copy, 4, ["items"])
    compact(copy)
    prune(copy, Retention(days=0))
    assert values(copy, copy.head(), "users", USERS) == [[7], None, [30], [4], [5]]
    assert values(copy, copy.head(), "items", ITEMS) == [[1], None, [3], [4], [5], [6]]
    assert not verify(copy).damage

"""format_1/ was written by Embank 0.1.0. Every release must open it, so it is never remade.

Its versions: 1 imports the seven formats and `keyed`; 2 and 3 upsert `keyed`; 4 compacts, to a
patch; 5 drops `fp32`; 6 rolls `fp32` back to 1; 7 upserts `keyed` and `uint8`; 8 compacts in full;
9 upserts `keyed`. Pruning then kept everything from 8 on, and what is next to 1, 5 and 6.
"""

import shutil
from pathlib import Path

import pytest

from embank import hash_id
from embank.inputs.ids import as_ids
from embank_server import upsert
from embank_server.store.layout import FORMAT
from embank_server.store.listing import kept_versions, read_values
from embank_server.store.log.history import Retention, read_retention
from embank_server.store.log.rollback import rollback
from embank_server.store.reader import Store
from embank_server.store.upkeep.compaction import compact
from embank_server.store.upkeep.verification import verify

FIXTURE = Path(__file__).parent / "format_1"
ROWS = {
    "fp32": [0.5, -3.0, 2.0**100],
    "fp16": [0.5, -3.0, 65504.0],
    "bf16": [0.5, -3.0, 2.0**100],
    "fp8_e4m3": [0.5, -3.0, 224.0],
    "fp8_e5m2": [0.5, -3.0, 28672.0],
    "uint8": [0.5, -3.0, 124.5],
    "uint4": [0.5, -3.0, 4.5],
}
IDS = [0, -1, 2**32, 2**63 - 1, hash_id("toy story"), 77]


def values(store, version, table, ids):
    rows = read_values(store.state(version), table, as_ids(ids))
    return [None if row is None else row.tolist() for row in rows]


@pytest.mark.parametrize("format", ROWS)
def test_every_format_reads_as_it_was_written(format):
    assert values(Store(FIXTURE), 9, format, [1]) == [ROWS[format]]


def test_keys_patches_and_upserts_read_as_they_were_written():
    store = Store(FIXTURE)
    assert values(store, 1, "keyed", IDS) == [[1], [2], [3], [4], [5], None]
    assert values(store, 4, "keyed", IDS) == [[1], None, [3], [40], [5], [6]]
    assert values(store, 9, "keyed", IDS) == [None, [20], [30], [40], [5], [6]]
    assert values(store, 9, "uint8", [0]) == [[7, 7, 7]]


def test_the_history_is_whole():
    store = Store(FIXTURE)
    assert [
        (each["version"], each["action"], each["metadata"]) for each in kept_versions(store)
    ] == [
        (1, "import", [{"run": "7"}]),
        (4, "compact", []),
        (5, "drop", []),
        (6, "rollback", []),
        (8, "compact", []),
        (9, "upsert", [{"step": "é"}]),
    ]
    assert read_retention(store.backend) == Retention(days=30, compactions=1)
    assert not verify(store).damage


def test_it_moves_up_and_takes_new_commits(tmp_path):
    store = Store(shutil.copytree(FIXTURE, tmp_path / "copy"))
    rollback(store, 4, ["keyed"])
    upsert(store.path, {"keyed": ([0], [[9]])})
    assert store.backend.read_identity().format == FORMAT
    assert values(store, compact(store), "keyed", IDS) == [[9], None, [3], [40], [5], [6]]

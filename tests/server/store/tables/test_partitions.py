"""A partitioned table holds what the same table does in one piece, whatever happens to both."""

import ctypes
import tracemalloc

import numpy as np
import pytest
from click.testing import CliRunner

from embank_server import Table, erase, publish, upsert
from embank_server.cli import main
from embank_server.engine.devices.cpu import CpuDevice
from embank_server.engine.following.loader import Loader
from embank_server.engine.tables import addressing
from embank_server.store.erasure.pending import waiting_since
from embank_server.store.errors import DuplicateKey, InvalidInput
from embank_server.store.listing import read_values
from embank_server.store.log.history import Retention
from embank_server.store.log.rollback import rollback
from embank_server.store.reader import Store
from embank_server.store.tables import partitioning
from embank_server.store.tables.partitions import partitions_of
from embank_server.store.upkeep.compaction import compact, compact_locked
from embank_server.store.upkeep.pruning import prune
from embank_server.store.upkeep.repairing import repair
from embank_server.store.upkeep.verification import verify
from tests.server.store.contents import contents, files, overwrite, put, vectors

ROWS = 61
KEYS = np.random.default_rng(0).integers(-(2**63), 2**63 - 1, 2 * ROWS)
IDS = {"dense": np.array([*range(ROWS + 9), -1, -7, 2**63 - 1]), "keyed": KEYS}


def new_store(path, partitions):
    rows = vectors(*range(1, ROWS + 1))
    tables = {"dense": {}, "keyed": {"keys": KEYS[:ROWS]}}
    publish(path, {n: Table(rows, partitions=partitions, **each) for n, each in tables.items()})
    return Store(path)


class CopyingDevice(CpuDevice):
    """Is given its rows as a GPU is."""

    name = "other"


def held(loader, state, current):
    """{table: {id: number}} as the kernels find it, and the tables."""
    tables, found = loader.load(state, state.tables, current), {}
    for name, table in tables.items():
        addresses = addressing.find_ids(table.descriptor(), state.version, IDS[name])
        pairs = zip(IDS[name].tolist(), addresses.tolist(), strict=True)
        found[name] = {id: ctypes.c_float.from_address(at).value for id, at in pairs if at != -1}
        assert table.rows == (len(found[name]) if table.entry.keyed else table.base_rows)
    return found, tables


def random_change(rng, number, head):
    """Something to do to a store."""
    name = str(rng.choice(["dense", "keyed"]))
    ids = rng.choice(np.arange(ROWS) if name == "dense" else KEYS, rng.integers(1, 12)).tolist()
    version, share = int(rng.integers(1, head + 1)), rng.choice([0, 0.5, np.inf])

    def fold(store):
        with store.backend.maintenance_lock():
            compact_locked(store, largest_patch=share)

    def erase_and_lift(store):
        erase(store.path, name, ids)
        erase(store.path, name, ids[::2], lift=True)

    changes = [
        *[lambda store: put(store, name, dict.fromkeys(ids, 100 + number))] * 3,
        lambda store: upsert(store.path, delete={"keyed": ids}),
        lambda store: rollback(store, version),
        *(fold, fold, erase_and_lift),
    ]
    return changes[rng.integers(len(changes))]


@pytest.mark.parametrize(("partitions", "shards"), [(5, 2), (2, 3), (70, 4)])
def test_every_change_has_the_effect_that_it_has_on_one_piece(
    tmp_path, monkeypatch, partitions, shards
):
    monkeypatch.setattr(partitioning, "BUFFER_BYTES", 500)
    monkeypatch.setattr("embank_server.store.tables.contents.BUFFER_BYTES", 200)
    rng = np.random.default_rng(partitions)
    plain, split = new_store(tmp_path / "plain", 1), new_store(tmp_path / "split", partitions)
    places = [(0, 1), *((shard, shards) for shard in range(shards))]
    loaders = [Loader(d, (), None, at) for d in (CpuDevice(), CopyingDevice()) for at in places]
    loaded = [{} for _ in loaders]
    for number in range(30 if partitions < 10 else 6):
        change = random_change(rng, number, min(plain.head(), split.head()))
        change(plain), change(split)
        expected, state = contents(plain), split.state(split.head())
        assert contents(split) == expected
        for name, ids in IDS.items():
            values = [row if row is None else row[0] for row in read_values(state, name, ids)]
            assert values == [expected[name].get(id) for id in ids.tolist()]
        for at, loader in enumerate(loaders):
            found, loaded[at] = held(loader, state, loaded[at])
            for name, rows in expected.items():
                numbers = partitions_of(np.array([*rows]), partitions, name == "keyed")
                own = [
                    id for id, n in zip(rows, numbers, strict=True) if n in loaded[at][name].share
                ]
                assert found[name] == {id: rows[id] for id in own}
    shares = [tables["keyed"].share for tables in loaded[1 : 1 + shards]]
    assert [number for share in shares for number in share] == list(range(partitions))
    compact(split)
    assert contents(split) == expected
    assert waiting_since(split.state(split.head())) is None
    assert not verify(split).damage


def test_the_partition_of_an_id_is_as_the_manual_says():
    def of_key(key, count):
        x = (~key + count * 0x9E3779B97F4A7C15) % 2**64
        x = (x ^ x >> 30) * 0xBF58476D1CE4E5B9 % 2**64
        x = (x ^ x >> 27) * 0x94D049BB133111EB % 2**64
        return (x ^ x >> 31) * count >> 64

    assert partitions_of(KEYS, 12, True).tolist() == [of_key(key, 12) for key in KEYS.tolist()]
    assert partitions_of(np.array([0, 13, 23]), 12, False).tolist() == [0, 1, 11]
    even = np.bincount(partitions_of(np.arange(0, 16 * 64_000, 16), 16, True))
    assert even.max() < 1.1 * even.min()


def test_an_erasure_rewrites_one_partition_and_its_bytes_go(tmp_path):
    store = new_store(tmp_path / "store", 5)
    erase(store.path, "keyed", KEYS[6:7])
    before, after = (store.state(v).table("keyed").files for v in (1, compact(store)))
    assert len(set(after) - set(before)) == 1
    prune(store, Retention(days=0))
    tables = files(store.layout.tables)
    assert sum(vectors(7).tobytes() in data for data in tables.values()) == 1  # The dense table's.


def test_copy_repair_and_restore(tmp_path):
    store = new_store(tmp_path / "store", 3)
    put(store, "keyed", {5: 5})
    copied = CliRunner().invoke(main, ["copy", str(store.path), str(tmp_path / "backup")])
    assert copied.exit_code == 0, copied.output
    backup = Store(tmp_path / "backup")
    expected = contents(store)
    path = store.layout.tables / store.state(1).table("dense").partitions[2].base.name
    overwrite(path, b"x")
    assert [each.path for each in verify(store).damage] == [path]
    assert repair(store.path, backup)[0] == [path]

    put(store, "dense", {4: 99})
    erase(store.path, "keyed", KEYS[:1])  # So this table is filtered, and the other one is copied.
    del expected["keyed"][int(KEYS[0])]
    version = rollback(store, 2, backup=backup)
    assert contents(store) == expected
    assert [len(each.partitions) for each in store.state(version).tables.values()] == [3, 3]


def test_import_and_export(tmp_path):
    np.save(tmp_path / "t.npy", np.random.default_rng(1).standard_normal((1001, 5), np.float32))
    exported = []
    for name, flags in ("plain", []), ("split", ["--partitions", "7"]):
        store, file = str(tmp_path / name), tmp_path / f"{name}.safetensors"
        options = "--format", "uint4", "--rounding", "stochastic", "--seed", "3", *flags
        for command in (
            ["import", store, tmp_path / "t.npy", *options],
            ["export", store, "t", file],
        ):
            result = CliRunner().invoke(main, list(map(str, command)))
            assert result.exit_code == 0, result.output
        exported.append(file.read_bytes())
    assert exported[0] == exported[1]
    assert len(files(tmp_path / "split" / "tables")) == 7


def test_bad_input(tmp_path):
    store, rows = new_store(tmp_path / "store", 4), vectors(*range(50))
    for count in 0, 4097, 2.0, "4", True:
        with pytest.raises(InvalidInput, match="partitions must be an integer from 1 to 4,096"):
            publish(store.path, {"t": Table(rows, partitions=count)})
    erase(store.path, "t", [3], ahead=True)
    with pytest.raises(DuplicateKey) as raised:
        publish(store.path, {"t": Table(rows, keys=[*range(49), 20], partitions=4)})
    assert (raised.value.id, raised.value.first_row, raised.value.second_row) == (20, 20, 49)
    with pytest.raises(InvalidInput, match="no partitions instead of 4"):
        publish(store.path, {"dense": Table(rows, partitions=1)}, replace=True)
    assert not list(store.path.rglob("*.rows"))


def test_an_import_holds_the_keys_of_one_partition(tmp_path, monkeypatch):
    monkeypatch.setattr(partitioning, "BUFFER_BYTES", 1 << 20)
    keys = np.arange(2_000_000)
    chunk = np.zeros((20_000, 1), np.float32)
    peaks = []
    for partitions in 1, 20:
        tracemalloc.start()
        publish(
            tmp_path / str(partitions), {"t": Table([chunk] * 100, keys, partitions=partitions)}
        )
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[0] > 32 * len(keys) > 3 * peaks[1]

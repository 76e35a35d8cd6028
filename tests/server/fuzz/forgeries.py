"""Changed store files whose checksums are right again, and a reading of all that a store has."""

import functools
import json
import re

import numpy as np

from embank_server import StoreError, Table, publish
from embank_server.engine.devices.cpu import CpuDevice
from embank_server.engine.following.loader import Loader
from embank_server.engine.tables.snapshot import Snapshot
from embank_server.limits import Limits
from embank_server.store.files import checksum
from embank_server.store.log.commits import Upsert
from embank_server.store.log.history import Retention, read_retention
from embank_server.store.reader import Store
from embank_server.store.tables.files import HEADER_BYTES
from embank_server.store.upkeep.pruning import save_retention
from harness.raw import lookup_request
from harness.stepping import Stepper
from tests.server.fuzz.mutants import INTEGERS, mutate_bytes
from tests.server.store.contents import compact_to_patches, overwrite, put, vectors

_JSON_VALUE = re.compile(rb'"[^"]*"|-?[0-9][0-9.]*|true|false|null|\[[^][{}]*\]')
_ODD_VALUES = [None, True, False, [], {}, "", "..", "\0", "\ud800", 0.5, 1e400, [1, 1, 1], "uint4"]
_IDS = np.array([*range(-1, 5), *range(10, 70, 10), 2**62])


class Forger:
    """Owns a small store that has every kind of file.

    A file's content is what its checksums cover: a line of JSON, then the payload.
    """

    def __init__(self, path):
        keyed = Table(vectors(10, 20, 30), keys=[10, 20, 30], format="uint8")
        publish(path, {"dense": Table(vectors(0, 1, 2)), "keyed": keyed})
        self.store = store = Store(path)
        put(store, "keyed", {40: 4}, delete={"keyed": [20]})
        compact_to_patches(store)
        put(store, "keyed", {50: 5}, delete={"keyed": [10]})
        put(store, "dense", {0: 6}, metadata={"step": "1"})
        save_retention(store, Retention(days=30))
        dense, keyed = store.state(5).tables.values()
        self.paths = {
            "import": store.layout.commit(1),
            "compaction": store.layout.commit(3),
            "keyed upsert": store.layout.commit(4),
            "dense upsert": store.layout.commit(5),
            "dense base": store.layout.tables / dense.base.name,
            "keyed base": store.layout.tables / keyed.base.name,
            "patch": store.layout.tables / keyed.patch.name,
            "retention": store.layout.retention,
        }
        self._saved = {kind: path.read_bytes() for kind, path in self.paths.items()}
        self._changed = []

    def content(self, kind):
        saved = self._saved[kind]
        if self.paths[kind].suffix == ".safetensors":
            return saved[8:HEADER_BYTES].rstrip() + b"\n" + saved[HEADER_BYTES:]
        return saved.partition(b"\n")[2]

    def forge(self, kind, content, sealed=True):
        """Undoes the last forgery first. Without `sealed`, the checksums stay as they were."""
        while self._changed:
            restored = self._changed.pop()
            overwrite(self.paths[restored], self._saved[restored])
        line, _, payload = content.partition(b"\n")
        if self.paths[kind].suffix == ".safetensors":
            self._forge_table_file(kind, line, payload, sealed)
        elif sealed:
            field = b'"payload_checksum":"%b"'
            self._seal(kind, re.sub(field % rb"\w*", field % _checksum(payload), line), payload)
        else:
            self._write(kind, self._saved[kind].partition(b"\n")[0] + b"\n" + content)

    def _forge_table_file(self, kind, line, body, sealed):
        saved = self._saved[kind]
        header = (saved[:8] + line).ljust(HEADER_BYTES)[:HEADER_BYTES]
        self._write(kind, header + body)
        if sealed:
            fields = b'"size_bytes":%d,"checksum":"%b"'
            old = fields % (len(saved), _checksum(saved[HEADER_BYTES:], saved[:HEADER_BYTES]))
            new = fields % (HEADER_BYTES + len(body), _checksum(body, header))
            for manifest in "import", "compaction":
                self._seal(manifest, self.content(manifest).rstrip().replace(old, new), b"")

    def _seal(self, kind, line, payload):
        self._write(kind, b'{"checksum":"%b"}\n%b\n%b' % (_checksum(line, b"\n"), line, payload))

    def _write(self, kind, data):
        self._changed.append(kind)
        overwrite(self.paths[kind], data)


def _checksum(*parts):
    return checksum(*parts).encode()


def mutate_content(content, rng):
    line, newline, payload = content.partition(b"\n")
    values, way = list(_JSON_VALUE.finditer(line)), rng.random()
    if way < 0.6 and values:
        old = rng.choice(values)
        drawn = rng.choice(INTEGERS if old[0].isdigit() and way < 0.45 else _ODD_VALUES)
        new = rng.choice(values)[0] if way < 0.1 else json.dumps(drawn).encode()
        return line[: old.start()] + new + line[old.end() :] + newline + payload
    if way < 0.85 and len(payload) >= 8:
        at, word = 8 * rng.randrange(len(payload) // 8), rng.choice(INTEGERS) % 2**64
        return line + newline + payload[:at] + word.to_bytes(8, "little") + payload[at + 8 :]
    return mutate_bytes(content, rng)


def refusal_of(path):
    """Reads the store as a server and a compaction do. Returns the StoreError, if there is one."""
    try:
        _read_all(Store(path))
    except StoreError as error:
        assert f"{path}/" in str(error), f"no file is named by {error!r}"
        return error
    return None


def _read_all(store):
    device = CpuDevice()
    loader, tables = Loader(device, [], np.inf), {}
    for version in range(1, store.head() + 1):
        commit = store.commit(version)
        if isinstance(commit, Upsert):
            tables = tables | loader.apply(commit, tables)
        else:
            tables = loader.load(store.state(version), commit.tables, tables)
        _look_up(Snapshot(version, tables))
    state = store.state(store.head())
    _look_up(Snapshot(state.version, loader.load(state, state.tables, {})))
    for name in state.tables:
        list(state.read_table(name).chunks)
    retention = read_retention(store.backend)
    assert not (retention.days < 0 or retention.compactions < 0)


def _look_up(snapshot):
    for name, table in snapshot.tables.items():
        feature = {"name": "f", "table": name, "output": "OUTPUT_JAGGED", "missing": "MISSING_SKIP"}
        ids = _IDS
        if table.entry.keyed:
            ids = np.concatenate([ids, table.sample_ids(100, snapshot.version)])
        request = lookup_request([feature], ids, [len(ids)]).SerializeToString()
        [[reply]] = _stepper().outcomes(snapshot, [request])
        assert isinstance(reply, bytes), reply


@functools.cache
def _stepper():
    return Stepper(CpuDevice(), Limits())

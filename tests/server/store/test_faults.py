"""Writers that are killed, or run out of disk."""

import json
import shutil
import signal
import subprocess
import sys

import pytest

from embank_server import Table, erase, publish
from embank_server.store.log.history import Retention, read_history
from embank_server.store.reader import Store
from embank_server.store.upkeep.compaction import compact
from embank_server.store.upkeep.pruning import prune
from embank_server.store.upkeep.verification import verify
from tests.server.store import faults
from tests.server.store.contents import compact_to_patches, contents, files, put, vectors

BEFORE = {"dense": {0: 5, 1: 1}, "keyed": {10: 10, 40: 4, 50: 5}}
SECRET = 6060.5  # The row of id 60, which is erased.
NEW = {"dense": {0: 9}, "new": {8: 8}}
AFTER = {
    "create": NEW,
    "import": BEFORE | NEW,
    "upsert": {"dense": {0: 5, 1: 6}, "keyed": {40: 4, 50: 5}},
    "compact": BEFORE,
    "rollback": {"dense": {0: 0, 1: 1}, "keyed": {10: 10, 40: 4}},
    "drop": {"dense": BEFORE["dense"]},
    "erase": {"dense": {0: 5}, "keyed": {40: 4}},
    "prune": BEFORE,
}


def check_what_is_left(path, write, allowed):
    if write == "create" and not (path / "embank-store.json").exists():
        assert {} in allowed
    else:
        store = Store(path)
        assert contents(store) in allowed
        assert not verify(store).damage
        for version in read_history(store.backend).versions(store.head()):
            assert 60 not in contents(store, version).get("keyed", {})

    publish(path, {"next": Table(vectors(1))})
    store = Store(path)
    assert not list(store.layout.drafts.iterdir())
    prune(store, Retention(days=0))
    state = store.state(store.head())
    needed = {f"tables/{file.name}" for file in state.files}
    left = {name for name in files(path) if not name.startswith("commits/")}
    spares = {name for name in left if name.startswith("erasures/")}
    assert left - spares == needed | {"embank-store.json"}
    assert len(spares) == len({each.glob for each in state.erasures})
    assert contents(store) in [each | {"next": {0: 1}} for each in allowed]

    if write == "compact":  # The sweep that was cut short can be made again.
        compact(store)
        prune(store, Retention(days=0))
        assert not any(vectors(SECRET).tobytes() in data for data in files(path).values())


@pytest.mark.slow
def test_a_fault_at_any_step_of_any_write_leaves_the_version_before_or_after(tmp_path):
    tables = {"dense": Table(vectors(0, 1)), "keyed": Table(vectors(10, SECRET), keys=[10, 60])}
    publish(tmp_path / "store", tables)
    store = Store(tmp_path / "store")
    put(store, "keyed", {40: 4})
    compact(store)
    put(store, "dense", {0: 5})
    compact_to_patches(store)
    put(store, "keyed", {50: 5})
    erase(store.path, "*", [60])
    subprocess.run([sys.executable, "-m", faults.__name__, tmp_path], check=True)

    for fault, codes_by_write in json.loads((tmp_path / "codes.json").read_text()).items():
        for write, codes in codes_by_write.items():
            failure = -signal.SIGKILL if fault == "kill" else faults.OUT_OF_SPACE
            assert codes.count(failure) >= (10 if fault == "kill" else 2)
            before = {} if write == "create" else BEFORE
            allowed = {-signal.SIGKILL: [before, AFTER[write]], faults.OUT_OF_SPACE: [before]}
            allowed[faults.NOT_DURABLE] = allowed[-signal.SIGKILL]
            for step, code in enumerate(codes):
                path = tmp_path / fault / write / str(step)
                print(path, code)
                if code == faults.OUT_OF_SPACE and write not in ("create", "prune"):
                    assert files(path) == files(store.path)
                check_what_is_left(path, write, allowed.get(code, [AFTER[write]]))


ON_A_SMALL_DISK = """
import contextlib, subprocess, sys
from pathlib import Path
import numpy as np, pytest
from embank_server import Table, publish
from embank_server.store.upkeep.compaction import compact
from embank_server.store.errors import OutOfSpace
from embank_server.store.log.history import Retention
from embank_server.store.upkeep.pruning import prune
from embank_server.store.reader import Store
from embank_server.store.upkeep.verification import verify
from tests.server.store.contents import contents, files, put, vectors

disk = Path(sys.argv[1])
publish(disk, {"t": Table(np.zeros((10_000, 4)))})
publish(disk, {"t": Table(vectors(1))}, replace=True, strict=False)
store = Store(disk)
put(store, "t", {0: 2})
with pytest.raises(OutOfSpace, match="No space left.*prune"):
    publish(disk, {"big": Table(np.zeros((400_000, 4)))})
with contextlib.suppress(OSError):
    (disk / "filler").write_bytes(bytes(2 << 20))
before = files(disk)
for write in (lambda: put(store, "t", {0: 3}), lambda: compact(store)):
    with pytest.raises(OutOfSpace):
        write()
assert files(disk) == before
prune(store, Retention(days=0))
assert put(store, "t", {0: 4}) == 4

subprocess.run(["mount", "-o", "remount,ro,bind", disk], check=True)
assert contents(Store(disk)) == {"t": {0: 4}} and not verify(store).damage
"""


def test_pruning_frees_a_disk_that_is_really_full_and_a_read_only_mount_reads(tmp_path):
    mount = 'mount -t tmpfs -o size=1m tmpfs "$0" && exec "$@"'
    on_small_disk = ["unshare", "--map-root-user", "--mount", "sh", "-c", mount, tmp_path]
    if not shutil.which("unshare") or subprocess.run([*on_small_disk, "true"]).returncode:
        pytest.skip("this user cannot mount a private tmpfs")
    subprocess.run([*on_small_disk, sys.executable, "-c", ON_A_SMALL_DISK, tmp_path], check=True)

"""What an operator does to a store in the soak. Each mishap checks its outcome, and is undone."""

import os
import shutil
import subprocess
import sys
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import ExitStack, contextmanager
from functools import partial
from itertools import count
from pathlib import Path
from typing import Any

import numpy as np

from embank import Client, EmbankError
from embank_server import Table, erase, publish, upsert
from embank_server.store.files import locked
from embank_server.store.log.history import read_history
from embank_server.store.log.publishing import drop
from embank_server.store.log.rollback import rollback
from embank_server.store.reader import Store
from embank_server.store.upkeep import compaction, pacing
from embank_server.store.upkeep.pruning import prune_locked
from embank_server.store.upkeep.repairing import repair
from harness.servers import serve, wait_until

ROOM_BYTES = 16 << 20  # The server's --max-table-bytes.
_TABLE, _ERASED, _FLOODED, _ROWS = "operated", "erased", "flooded", 40
_FLOOD_UPSERTS = 120  # Of 2 MiB, by each writer: together, seven backlogs.
# Its parent holds the maintenance lock.
_BY_A_WRONG_CLOCK = """
import sys, time
path, table, days = sys.argv[1], sys.argv[2], float(sys.argv[3])
time.time = lambda right=time.time: right() + days * 86_400
from embank_server import upsert
from embank_server.store.reader import Store
from embank_server.store.upkeep.pruning import prune_locked
upsert(path, {table: ([1], [[days]])})
prune_locked(Store(path))
"""


class Mishaps:
    """They touch only tables of their own. No one else may commit meanwhile, but for compaction."""

    def __init__(self, store: Path, address: str) -> None:
        self._store, self._address = Store(store), address
        self._backup = store.with_name("backup")
        self._numbers = count(1)

    def all(self) -> list[Callable[[], None]]:
        return [
            self.writers_unpaused,
            self.locks_deleted,
            self.commits_lost,
            self.files_copied_over,
            self.imports_too_large,
            self.stores_swapped,
            self.clocks_wrong,
            self.erasures_at_start_up,
        ]

    def writers_unpaused(self) -> None:
        """One rewrites a table through the server, one in the store. Then new ids fill the room."""
        store, shape = self._store, (2048, 256)
        ids, rows = np.arange(shape[0]), np.ones(shape, np.float32)
        most_bytes = (pacing.SLOW + 1) * compaction.BACKLOG_BYTES
        publish(store.path, {_FLOODED: Table(rows, keys=ids)})

        def flood(write: Callable[[Any], object]) -> None:
            for number in range(1, _FLOOD_UPSERTS + 1):
                write({_FLOODED: (ids, rows * number)})
                assert store.header(store.head()).backlog_bytes <= most_bytes

        with Client(self._address, timeout_s=300) as client, ThreadPoolExecutor(2) as pool:
            list(pool.map(flood, [client.upsert, partial(upsert, store.path)]))
            assert (client.rows(_FLOODED, ids, min_version=store.head()) == _FLOOD_UPSERTS).all()
            growing = (
                _reason(partial(client.upsert, {_FLOODED: (ids + at * len(ids), rows)}))
                for at in range(1, ROOM_BYTES // rows.nbytes)
            )
            assert next(filter(None, growing), None) == "OUT_OF_SPACE"
            drop(store, [_FLOODED])
            client.tables(min_version=compaction.compact(store) or store.head())

    def locks_deleted(self) -> None:
        with self._fresh_table() as client, ThreadPoolExecutor(2) as pool:
            rows = np.full((_ROWS, 1), next(self._numbers), np.float32)

            def write(id: int) -> int:
                written = {_TABLE: ([id], rows[:1])}
                return client.upsert(written) if id % 2 else upsert(self._store.path, written)

            writes = [pool.submit(write, id) for id in range(_ROWS)]
            while wait(writes, timeout=0.001).not_done:
                self._store.layout.commit_lock.unlink(missing_ok=True)
            last = max(each.result() for each in writes)
            assert (client.rows(_TABLE, range(_ROWS), min_version=last) == rows).all()

    def commits_lost(self) -> None:
        with self._fresh_table() as client:
            lost, _ = self._write(client), self._write(client)
            self._back_up()
            self._store.layout.commit(lost).unlink()
            assert _reason(lambda: self._write(client)) == "STORE_DAMAGED"
        self._repair()

    def files_copied_over(self) -> None:
        with self._fresh_table() as client:
            self._back_up()
            entry = self._store.state(self._store.head()).table(_TABLE)
            path = self._store.layout.tables / entry.base.name
            saved = self._backup / path.relative_to(self._store.path)
            saved.unlink()
            shutil.copy(path, saved)
            path.chmod(0o644)
            path.write_bytes(b"\x41" * entry.base.size_bytes)
            assert _reason(lambda: client.rows(_TABLE, [0])) == "STORE_DAMAGED"
        self._repair()

    def imports_too_large(self) -> None:
        with self._fresh_table() as client:
            good, huge = self._store.head(), Table(np.zeros((ROOM_BYTES // 8 + 1, 1), np.float32))
            version = publish(self._store.path, {_TABLE: huge}, replace=True, strict=False)
            assert _reason(lambda: client.rows(_TABLE, [0], min_version=version)) == "OUT_OF_SPACE"
            version = rollback(self._store, good, [_TABLE])
            assert not client.rows(_TABLE, [0], min_version=version).any()

    def stores_swapped(self) -> None:
        path = self._store.path
        with self._fresh_table() as client:
            self._back_up()
            self._write(client)
            aside = path.rename(path.with_name("aside"))
            self._backup.rename(path)
            assert _reason(lambda: self._write(client)) == "STORE_DAMAGED"
            path.rename(self._backup)
            aside.rename(path)
            self._write(client)

    def erasures_at_start_up(self) -> None:
        """A second server starts while one id after another is written and then erased."""
        path, ids, row = self._store.path, list[int](), np.ones((1, 1), np.float32)
        publish(path, {_ERASED: Table(row, keys=[0])}, replace=True, strict=False)
        with ExitStack() as stack, ThreadPoolExecutor(1) as pool:
            starting = pool.submit(stack.enter_context, serve(path, "--tables", _ERASED))
            while not ids or wait([starting], timeout=0.005).not_done:
                ids.append(next(self._numbers))
                upsert(path, {_ERASED: (ids[-1:], row)})
                version = erase(path, _ERASED, ids[-1:])
                assert version.rows == 1
            for address in starting.result().address, self._address:
                with Client(address, max_retries=0) as client:
                    found = client.rows(_ERASED, [0, *ids], missing="skip", min_version=version)
                    assert len(found) == 1

    def clocks_wrong(self) -> None:
        """A host that is 8 days behind commits and prunes, and then one that is 30 days ahead."""
        store = self._store
        with self._fresh_table() as client:
            first = self._write(client)
            for days in -8, 30:
                command = [sys.executable, "-c", _BY_A_WRONG_CLOCK, str(store.path), _TABLE]
                subprocess.run([*command, str(days)], check=True)
            prune_locked(store)
            assert read_history(store.backend).oldest < first
            assert client.rows(_TABLE, [1], min_version=store.head()).tolist() == [[30]]

    @contextmanager
    def _fresh_table(self) -> Iterator[Client]:
        """Holds compaction off, which would change what the outcome is."""
        layout, zeros = self._store.layout, Table(np.zeros((_ROWS, 1), np.float32))
        with locked(layout.maintenance_lock), Client(self._address, max_retries=0) as client:
            client.tables(
                min_version=publish(layout.root, {_TABLE: zeros}, replace=True, strict=False)
            )
            yield client

    def _write(self, client: Client) -> int:
        version = client.upsert({_TABLE: ([0], [[float(next(self._numbers))]])})
        client.tables()  # Waits for the server to have it.
        return version

    def _back_up(self) -> None:
        """With hard links, since the store grows to gigabytes."""
        shutil.rmtree(self._backup, ignore_errors=True)
        shutil.copytree(self._store.path, self._backup, copy_function=os.link)

    def _repair(self) -> None:
        assert not repair(self._store.path, Store(self._backup))[1].damage
        with Client(self._address, max_retries=0) as client:
            wait_until(lambda: _reason(lambda: client.rows(_TABLE, [0])) is None)
            assert client.rows(_TABLE, [1], min_version=self._write(client)).tolist() == [[0]]


def _reason(call: Callable[[], object]) -> str | None:
    try:
        call()
    except EmbankError as error:
        return error.reason or error.code.name
    return None

"""A device and the tables on it, started and stopped as one."""

import asyncio
import logging
import threading
import time
from collections.abc import Callable
from functools import partial

from embank_kernels import cpu
from embank_server.engine.devices.device import Device, DeviceError
from embank_server.engine.following.follower import Follower
from embank_server.engine.following.loader import Loader
from embank_server.engine.room import Room
from embank_server.engine.tables.descriptors import Counter
from embank_server.engine.tables.snapshot import Snapshot
from embank_server.engine.tables.table import LoadedTable
from embank_server.engine.tables.versions import Versions
from embank_server.monitoring.instruments import Labels
from embank_server.monitoring.metrics import ServerMetrics
from embank_server.settings import EngineSettings
from embank_server.store.backends.backend import CacheSettings
from embank_server.store.backends.opening import open_backend
from embank_server.store.erasure.sweeper import Sweeper
from embank_server.store.log.writer import UpsertWriter
from embank_server.store.reader import Store
from embank_server.store.tables.mappings import FileWatch
from embank_server.store.upkeep.maintenance import Maintenance

log = logging.getLogger(__name__)

_DEVICE_CHECK_S = 1.0


class Engine:
    """Owns the tables on one device, the follower that updates them, and the upsert writer."""

    follower: Follower  # From `load` on.
    writer: UpsertWriter | None = None  # From `load` on, if writes are allowed.

    def __init__(self, settings: EngineSettings, device: Device, metrics: ServerMetrics) -> None:
        self.device = device
        self.place = settings.partition
        is_shard = bool(settings.tables) or settings.partition[1] > 1
        self.versions = Versions(asyncio.get_running_loop(), holds=is_shard)
        self._loader = Loader(device, settings.tables, settings.max_table_bytes, settings.partition)
        self.room = Room(self.versions, self._loader.max_bytes)
        self._metrics = metrics
        self._settings = settings
        self._closing = threading.Event()

    def load(self) -> None:
        """Compiles every kernel and loads the newest version. Blocks."""
        try:
            cpu.warm_up()  # Every device has requests decoded and replies framed on the host.
        except RuntimeError as error:  # The CPU lacks an instruction.
            raise DeviceError(str(error)) from None
        if self.device.name != "cpu":
            self.device.warm_up()  # Its buffers come before the tables.
        watch, skip = FileWatch(), self._settings.skip_unloadable
        store = self._open_store(watch)
        self.follower = Follower(store, watch, self._loader, self.versions, skip)
        self.follower.load_head()
        maintenance = Maintenance(store.backend, give_way=True)
        self._sweeper = Sweeper(store, maintenance)
        if self._settings.allow_writes:
            self.writer = UpsertWriter(store, maintenance)
            # The last writer may have been killed, and its compaction with it.
            maintenance.start_after(store, self.versions.newest.version)
        self._metrics.upserts_held.watch(lambda: maintenance.pacer.waited_s)
        newest = self.versions.newest
        size_bytes = sum(table.base_bytes for table in newest.tables.values())
        what = f"{len(newest.tables)} tables ({size_bytes / 1e6:,.1f} MB)"
        log.info("loaded version %d, %s, on %s", newest.version, what, self.device.name)
        for glob in self._loader.unmatched_globs([*newest.tables, *newest.catalog.unloadable]):
            log.warning("--tables %r matches no table yet", glob)
        self._export_gauges(store)

    def start(self, on_dead_device: Callable[[DeviceError], object]) -> None:
        """`on_dead_device` is called from another thread."""
        for run in self.follower.run, self._watch_device, self._tend_tables:
            threading.Thread(target=run, args=[on_dead_device], daemon=True).start()
        if self._settings.sweeps:
            self._sweeper.start()

    def close(self) -> None:
        """Blocks for as long as a commit is under way."""
        self._closing.set()
        self.follower.stop()
        if self.writer is not None:
            self.writer.close()
        self._sweeper.stop()

    async def snapshot(self, version: int, min_version: int, timeout_s: float | None) -> Snapshot:
        """Waits for a version that is yet to come."""
        if found := self.versions.find(version, min_version):
            return found
        self.follower.wake()
        return await self.versions.wait_for(version, min_version, timeout_s)

    def _open_store(self, watch: FileWatch) -> Store:
        cache = CacheSettings(self._settings.cache_dir, self._settings.max_cache_bytes)
        backend = open_backend(self._settings.store, cache)
        while self._settings.wait_for_store and not backend.newest_version():
            time.sleep(max(backend.poll_s, backend.recheck_s))
        return Store(backend, watch)

    def _watch_device(self, on_dead_device: Callable[[DeviceError], object]) -> None:
        while not self._closing.is_set():
            try:
                gauges = self.device.gauges()
            except DeviceError as error:
                on_dead_device(error)
                return
            for name, value in gauges.items():
                self._metrics.gpu[name].values[self.device.name,] = value
            self._closing.wait(_DEVICE_CHECK_S)

    def _tend_tables(self, on_dead_device: Callable[[DeviceError], object]) -> None:
        while not self._closing.is_set():
            started = time.monotonic()
            try:
                self.device.tend_tables()
            except DeviceError as error:
                on_dead_device(error)
                return
            except Exception:  # Every table can still be read where it is.
                log.exception("cannot move rows to %s", self.device.name)
            self._closing.wait(max(_DEVICE_CHECK_S, 4 * (time.monotonic() - started)))

    def _export_gauges(self, store: Store) -> None:
        metrics, follower = self._metrics, self.follower
        metrics.store_version.watch(lambda: self.versions.newest.version)
        metrics.store_lag_versions.watch(lambda: follower.lag_versions)
        metrics.store_lag_seconds.watch(lambda: follower.lag_s)
        metrics.reload_failures.watch(lambda: follower.served.failures)
        metrics.store_replaced.watch(lambda: store.lineage.broken_because is not None)
        metrics.erasure_overdue.watch(lambda: self._sweeper.overdue_s)
        metrics.dropped_writes.watch(self._dropped_by_table)
        metrics.expired_ids.watch(
            partial(self._by_table, lambda table: follower.served.expired_ids[table.entry.name])
        )
        metrics.table_unloadable.watch(self._unloadable_by_table)
        for metric, read in [
            (metrics.ids, lambda table: table.counters[Counter.IDS]),
            (metrics.missing_ids, lambda table: table.counters[Counter.MISSING_IDS]),
            (metrics.truncated_ids, lambda table: table.counters[Counter.TRUNCATED_IDS]),
            (metrics.padded_slots, lambda table: table.counters[Counter.PADDED_SLOTS]),
            (metrics.empty_slots, lambda table: table.counters[Counter.EMPTY_SLOTS]),
            (metrics.cache_hits, lambda table: table.counters[Counter.CACHE_HITS]),
            (metrics.cache_misses, lambda table: table.counters[Counter.CACHE_MISSES]),
            (metrics.table_rows, lambda table: table.rows),
            (metrics.table_bytes, lambda table: table.base_bytes),
            (metrics.table_update_bytes, lambda table: table.update_bytes),
            (metrics.table_updated, lambda table: table.updated_at),
        ]:
            metric.watch(partial(self._by_table, read))

    def _dropped_by_table(self) -> dict[Labels, float]:
        dropped = dict.fromkeys(self.versions.newest.tables, 0)
        dropped.update(self.writer.dropped if self.writer else {})
        return {(name,): count for name, count in dropped.items()}

    def _unloadable_by_table(self) -> dict[Labels, float]:
        newest, obstacle = self.versions.newest, self.versions.obstacle
        failing = {*newest.catalog.unloadable}
        if obstacle and obstacle.table is not None:
            failing.add(obstacle.table)
        return {(name,): name in failing for name in failing | newest.tables.keys()}

    def _by_table(self, read: Callable[[LoadedTable], float]) -> dict[Labels, float]:
        return {(name,): read(table) for name, table in self.versions.newest.tables.items()}

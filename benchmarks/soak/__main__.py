"""Mixed traffic for a long time, with every answer checked and nothing allowed to grow.

Unary and streamed lookups arrive at random, for the newest version, an exact one or a least one.
Some are cancelled, some time out, and some clients close in mid-call. Meanwhile one writer upserts
and deletes through the server and swaps whole tables in the store, which also makes the server
compact and prune. A model remembers what every version holds, and each answer must equal the
version that it names.

An operator is at work too. Two writers never pause, two race while their lock is deleted, a commit
goes missing, a table's file is copied over, a table too large to load is imported, the store is
swapped for an older copy, hosts with wrong clocks commit and prune, and a second server starts amid
erasures. Each of these must have its documented outcome, and disturb no other table.

The clients of `serving.hogs` take turns as well, and must make no other call fail.

Growth is the median of the last quarter of the run less that of the second quarter. The exit status
is not zero after a wrong answer, an unexpected failure, or growth.
"""

import argparse
import asyncio
import random
import statistics
import sys
import tempfile
from collections import Counter, deque
from collections.abc import Callable, Sequence
from functools import partial
from itertools import count, cycle
from pathlib import Path

import numpy as np
import psutil
from numpy.typing import NDArray

from benchmarks.measure import print_table, verdict
from benchmarks.serving.tables import make_rows, pad
from benchmarks.soak.mishaps import ROOM_BYTES, Mishaps
from embank import AsyncClient, Batch, EmbankError, Feature, Reply
from embank.bench.generator import Generator, Load
from embank_server import Table, publish
from harness.hogs import HOGS, Scene, hogged_table
from harness.meters import MIB
from harness.servers import Server, serve

TABLES = ("dense", "keyed", "lasting")  # The last is keyed too, and never swapped.
ROWS, DIM, LONGEST_BAG = 20_000, 64, 12
# Callers pause between lookups, so that on a busy machine the load eases and no deadline passes.
CALLERS, MEAN_PAUSE_S = 8, 0.04
UPSERTS_PER_S, UPSERTS_PER_SWAP, IDS_PER_UPSERT = 15, 100, 400
UPSERTS_PER_MISHAP, UPSERTS_PER_HOG = 310, 70
QUEUED_BYTES = 64 * MIB  # The server's --max-queued-bytes.
DELETED = -1
# Memory rises and falls with every compaction, so a quarter of the run has to span several.
SHORTEST_JUDGED_MINUTES = 10
MOST_GROWTH = {"resident memory, MiB": 8, "open files": 1, "mapped store files": 3, "threads": 2}

rng = np.random.default_rng(0)
chance = random.Random(0)


def ids_of(table: str, rows: NDArray[np.int64]) -> NDArray[np.int64]:
    return rows if table == "dense" else rows * 0x5851F42D4C957F2D  # All 64 bits in use.


class Model:
    """For each recent version, the seed from which every row of every table was made."""

    def __init__(self, store: Path) -> None:
        self._store = store
        self._seeds = count(1)
        self._newest = {name: np.full(ROWS, DELETED, np.int32) for name in TABLES}
        self._history: deque[tuple[int, dict[str, NDArray[np.int32]]]] = deque(maxlen=300)
        self._committing = asyncio.Lock()
        self.disturbance, self.disturbed_version = "the start", 0

    @property
    def version(self) -> int:
        return self._history[-1][0]

    async def at(self, version: int) -> dict[str, NDArray[np.int32]]:
        if version > self.version:  # An answer can overtake the reply to its commit.
            async with self._committing:
                pass
        # The versions in between are compactions and the operator's, which change none of these.
        return next(seeds for number, seeds in reversed(self._history) if number <= version)

    async def swap(self, names: Sequence[str]) -> None:
        rows, tables, changed = np.arange(ROWS), {}, {}
        for name in names:
            changed[name] = np.full(ROWS, next(self._seeds), np.int32)
            keys = None if name == "dense" else ids_of(name, rows)
            tables[name] = Table(make_rows(changed[name], rows, DIM).values(), keys, "uint8")
        async with self._committing:
            version = await asyncio.to_thread(publish, self._store, tables, replace=True)
            self._record(version, changed)

    async def upsert(self, client: AsyncClient) -> None:
        written, deleted, changed = {}, {}, {}
        for name in TABLES:
            rows = rng.choice(ROWS, IDS_PER_UPSERT, replace=False)
            changed[name] = seeds = self._newest[name].copy()
            if name != "dense":
                gone, rows = np.split(rows, [IDS_PER_UPSERT // 10])
                seeds[gone], deleted[name] = DELETED, ids_of(name, gone)
            seeds[rows] = next(self._seeds)
            written[name] = ids_of(name, rows), make_rows(seeds[rows], rows, DIM).values()
        async with self._committing:
            self._record(await client.upsert(written, delete=deleted), changed)

    async def suffer(self, name: str, disturb: Callable[[], None]) -> None:
        """It may commit, but to none of the model's tables."""
        async with self._committing:
            self.disturbance, self.disturbed_version = name, self.version
            await asyncio.to_thread(disturb)

    def _record(self, version: int, changed: dict[str, NDArray[np.int32]]) -> None:
        self._newest = self._newest | changed
        self._history.append((version, self._newest))


class Lookup:
    """A random request with a feature for each table."""

    def __init__(self) -> None:
        self._features = [
            Feature(name, output=output, missing="zero", max_length=LONGEST_BAG)
            for name in TABLES
            for output in [chance.choice(["sum", "padded"])]
        ]
        samples = chance.choice([1, 8, 48])
        self._lengths = rng.integers(0, LONGEST_BAG + 1, (len(TABLES), samples), np.int32)
        self._rows = [rng.integers(0, ROWS, total) for total in self._lengths.sum(axis=1)]

    async def send(self, client: AsyncClient, **options: float) -> Reply:
        ids = np.concatenate(list(map(ids_of, TABLES, self._rows)))
        return await client.lookup(self._features, Batch(ids, self._lengths.ravel()), **options)

    def check(self, reply: Reply, seeds: dict[str, NDArray[np.int32]]) -> None:
        for feature, rows, lengths in zip(self._features, self._rows, self._lengths, strict=True):
            made_from = seeds[feature.name][rows]
            values = make_rows(made_from, rows, DIM).values() * (made_from != DELETED)[:, None]
            right = pad(values, lengths, LONGEST_BAG)
            right = right.sum(axis=1) if feature.output == "sum" else right
            if not np.array_equal(reply[feature.name], right):
                raise RuntimeError(f"wrong answer for {feature.name} at version {reply.version}")


class Soak:
    def __init__(self, server: Server, store: Path, model: Model) -> None:
        self.counts, self.failures = Counter[str](), Counter[str]()
        self.samples: dict[str, list[float]] = {name: [] for name in MOST_GROWTH}
        self._address, self._store, self._model = server.address, store, model
        self._scene = Scene(server, store, QUEUED_BYTES)
        self._process = psutil.Process(server.process.pid)
        self._clients = {mode: self._connect(mode) for mode in ("unary", "stream")}

    async def run(self, duration_s: float) -> None:
        async with self._clients["unary"], self._clients["stream"], asyncio.TaskGroup() as tasks:
            load = Load(concurrency=CALLERS, duration_s=duration_s)
            lookups = tasks.create_task(Generator(self._call, load).run())
            tasks.create_task(self._write(lookups))
            while not (await asyncio.wait([lookups], timeout=1))[0]:
                self._sample()
        self.failures += self._scene.bystander.failures

    def _connect(self, mode: str) -> AsyncClient:
        return AsyncClient(self._address, max_retries=0, connections=2, stream=mode == "stream")

    async def _call(self, _: int) -> None:
        await asyncio.sleep(chance.expovariate(1 / MEAN_PAUSE_S))
        try:
            await self._look_up()
        except EmbankError as error:
            self.failures[f"{error}, in or after {self._model.disturbance}"] += 1

    async def _look_up(self) -> None:
        mode, lookup, newest = chance.choice(list(self._clients)), Lookup(), self._model.version
        if chance.random() < 0.1:
            await self._give_up(mode, lookup)
            return
        options = chance.choice([{}, {}, {"version": newest}, {"min_version": newest}])
        try:
            reply = await lookup.send(self._clients[mode], **options)
        except EmbankError as error:
            # A mishap can outlast a superseded version, and a changed file ends them all.
            if error.reason != "VERSION_EXPIRED" or newest > self._model.disturbed_version:
                raise
            return
        too_old, too_new = options and reply.version < newest, reply.version > newest
        if too_old or (too_new and "version" in options):
            raise RuntimeError(f"asked for {options} and got version {reply.version}")
        await self._check(mode, lookup, reply)

    async def _give_up(self, mode: str, lookup: Lookup) -> None:
        """A future version keeps a request waiting in the server when its client gives up."""
        options = chance.choice([{}, {"min_version": self._model.version + 2}])
        patience_s, client = chance.uniform(0.0002, 0.004), self._clients[mode]
        how = chance.choices(["cancelled", "timed out", "client closed"], [10, 10, 1])[0]
        if how == "timed out":
            options["timeout_s"] = patience_s
        elif how == "client closed":
            client = self._connect(mode)
            await client.tables()
        sending = asyncio.create_task(lookup.send(client, **options))
        await asyncio.wait([sending], timeout=None if how == "timed out" else patience_s)
        if how == "client closed":
            await client.close()
        else:
            sending.cancel()
        await asyncio.wait([sending])
        if not sending.cancelled() and not sending.exception():
            await self._check(mode, lookup, sending.result())
        elif sending.cancelled() or gave_up(sending.exception(), how):
            self.counts[how] += 1
        else:
            sending.result()

    async def _check(self, mode: str, lookup: Lookup, reply: Reply) -> None:
        lookup.check(reply, await self._model.at(reply.version))
        self.counts[f"{mode} answers checked"] += 1

    async def _write(self, lookups: asyncio.Task[object]) -> None:
        mishaps = cycle(Mishaps(self._store, self._address).all())
        hogs = cycle(HOGS)
        while not lookups.done():
            await asyncio.sleep(1 / UPSERTS_PER_S)
            await self._model.upsert(self._clients["unary"])
            self.counts["upserts"] += 1
            if self.counts["upserts"] % UPSERTS_PER_SWAP == 0:
                await self._model.swap(chance.sample(TABLES[:2], chance.choice([1, 2])))
                self.counts["swaps"] += 1
            if self.counts["upserts"] % UPSERTS_PER_MISHAP == 0:
                mishap = next(mishaps)
                await self._model.suffer(mishap.__name__, mishap)
                self.counts[mishap.__name__.replace("_", " ")] += 1
            if self.counts["upserts"] % UPSERTS_PER_HOG == 0:
                hog = next(hogs)
                await self._model.suffer(hog.__name__, partial(self._let_in, hog))
                self.counts["hogs"] += 1

    def _let_in(self, hog: Callable[[Scene], object]) -> None:
        with self._scene.bystander.calling(self._address):
            hog(self._scene)

    def _sample(self) -> None:
        process = self._process
        maps = Path(f"/proc/{process.pid}/maps").read_text().count(str(self._store))
        values = process.memory_info().rss / MIB, process.num_fds(), maps, process.num_threads()
        for samples, value in zip(self.samples.values(), values, strict=True):
            samples.append(value)


def gave_up(error: BaseException | None, how: str) -> bool:
    """Whether it is what impatience earns. The server sheds what it cannot answer in time."""
    return isinstance(error, EmbankError) and (
        error.code.name in ("CANCELLED", "DEADLINE_EXCEEDED")
        or (how == "timed out" and error.reason in ("VERSION_NOT_REACHED", "OVERLOADED_RETRY"))
    )


async def soak(store: Path, minutes: float) -> bool:
    model = Model(store)
    publish(store, hogged_table())
    await model.swap(TABLES)
    flags = "--allow-writes", "--skip-unloadable", "--max-table-bytes", ROOM_BYTES
    limits = "--max-queued-bytes", QUEUED_BYTES, "--max-stream-stall-s", 3
    with serve(store, *flags, *limits) as server:
        run = Soak(server, store, model)
        await run.run(60 * minutes)
    run.counts["compactions"] = server.log().count("(compact)")
    counts = [*sorted(run.counts.items()), *((f"**{why}**", n) for why, n in run.failures.items())]
    print_table((f"in {minutes:g} minutes", "count"), ((name, f"{n:,}") for name, n in counts))
    rows, passed = [], not run.failures
    for name, samples in run.samples.items():
        quarters = [statistics.median(part) for part in np.array_split(samples, 4)]
        met = quarters[3] - quarters[1] <= MOST_GROWTH[name]
        judged = minutes >= SHORTEST_JUDGED_MINUTES
        passed &= met or not judged
        outcome = verdict(met) if judged else f"needs {SHORTEST_JUDGED_MINUTES} minutes"
        rows.append((name, ", ".join(f"{q:,.0f}" for q in quarters), MOST_GROWTH[name], outcome))
    print_table(("server", "median of each quarter", "most growth", "verdict"), rows)
    return passed


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--minutes", type=float, default=20)
    minutes = parser.parse_args().minutes
    with tempfile.TemporaryDirectory() as folder:
        sys.exit(0 if asyncio.run(soak(Path(folder, "store"), minutes)) else 1)


if __name__ == "__main__":
    main()

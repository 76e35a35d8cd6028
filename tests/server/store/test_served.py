"""The store and a real server together."""

import itertools
import os
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, nullcontext
from pathlib import Path

import numpy as np
import pytest
from hypothesis import HealthCheck, settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)

from embank import Client, EmbankError, Feature
from embank_server import StoreError, Table, publish, upsert
from embank_server.store.log.history import Retention, read_history
from embank_server.store.log.publishing import drop
from embank_server.store.log.rollback import rollback
from embank_server.store.reader import Store
from embank_server.store.upkeep.compaction import compact
from embank_server.store.upkeep.pruning import prune
from embank_server.store.upkeep.verification import verify
from harness.s3 import BUCKET, environment
from harness.servers import serve, wait_until
from tests.server.store.contents import compact_to_patches, contents, overwrite, put, vectors
from tests.server.store.floods import outrunning_compaction

IDS = [0, 1, 2, -1, 2**32, -(2**63), 2**63 - 1]
ids = st.sampled_from(IDS)
numbers = st.integers(1, 10_000)  # Never 0, which is what a missing id reads as.
names = st.sampled_from(["a", "b", "c/d"])


@pytest.fixture(scope="module", params=["folder", pytest.param("bucket", marks=pytest.mark.slow)])
def served(tmp_path_factory, request):
    path = tmp_path_factory.mktemp("store")
    with pytest.MonkeyPatch.context() as patch:
        if request.param == "bucket":
            variables = environment(request.getfixturevalue("s3").port)
            for name, value in (variables | {"EMBANK_STORE_CACHE_DIR": str(path)}).items():
                patch.setenv(name, value)
            path = f"s3://{BUCKET}/served"
        publish(path, {"first": Table(vectors(1))})
        with (
            serve(path, "--allow-writes") as server,
            Client(server.address, timeout_s=60) as client,
        ):
            yield Store(path), server, client


@contextmanager
def paused(server):
    server.process.send_signal(signal.SIGSTOP)
    os.waitpid(server.process.pid, os.WUNTRACED)
    try:
        yield
    finally:
        server.process.send_signal(signal.SIGCONT)


class Dictionary(RuleBasedStateMachine):
    """`tables` is {name: {id: number}}, and `past` has it for every version."""

    def __init__(self, store, client, clocks):
        super().__init__()
        self.store, self.client, self.clocks = store, client, clocks
        self.tables, self.dense, self.generations, self.past = {}, set(), {}, {}
        self.writes = {}  # By version, the one that last wrote each table.
        if store.state(store.head()).tables:
            drop(store, ["*"])
        prune(store, Retention(days=0))
        self.publish({"a": ({0: 1, 1: 2}, True), "b": ({-1: 3}, False)})

    def committed(self, version, written=()):
        assert version not in self.past
        before = self.writes[max(self.writes)] if self.writes else {}
        self.writes[version] = before | dict.fromkeys(written, version)
        self.past[version] = {name: dict(rows) for name, rows in self.tables.items()}, {*self.dense}

    def kept(self):
        history = read_history(self.store.backend)
        return [version for version in self.past if history.keeps(version)]

    @rule(
        new=st.dictionaries(
            names, st.tuples(st.dictionaries(ids, numbers), st.booleans()), min_size=1
        )
    )
    def publish(self, new):
        tables = {}
        for name, (rows, dense) in new.items():
            self.tables[name] = dict(enumerate(rows.values())) if dense else dict(rows)
            self.dense = self.dense | {name} if dense else self.dense - {name}
            tables[name] = Table(vectors(*rows.values()), None if dense else list(rows))
        version = publish(self.store.path, tables, replace=True, strict=False)
        self.generations |= dict.fromkeys(new, version)
        self.committed(version, new)

    @precondition(lambda self: self.tables)
    @rule(data=st.data(), calls=st.lists(st.booleans(), min_size=1, max_size=3))
    def upsert(self, data, calls):
        for through_server in calls:
            written, deleted = {}, {}
            for name in data.draw(st.sets(st.sampled_from(sorted(self.tables)), min_size=1)):
                rows = self.tables[name]
                known = list(rows) if name in self.dense else IDS
                pairs = st.lists(st.tuples(st.sampled_from(known or IDS), numbers), max_size=4)
                pairs = data.draw(pairs) if known else []
                written[name] = [id for id, _ in pairs], vectors(*(number for _, number in pairs))
                rows.update(pairs)
                if name not in self.dense:
                    deleted[name] = sorted(data.draw(st.sets(ids, max_size=3)) - dict(pairs).keys())
                    self.tables[name] = {id: rows[id] for id in rows.keys() - deleted[name]}
            current = {name: self.generations[name] for name in written}
            self.committed(self.write(through_server, written, deleted, current), written)

    @precondition(lambda self: self.tables)
    @rule(through_server=st.booleans())
    def upsert_of_a_stale_generation(self, through_server):
        name = min(self.tables)
        with pytest.raises((StoreError, EmbankError), match="generation"):
            stale = {name: self.generations[name] - 1}
            self.write(through_server, {name: ([0], vectors(1))}, {}, stale)

    @precondition(lambda self: any(self.tables.values()))
    @rule(data=st.data(), run=st.sampled_from([compact, compact_to_patches]))
    def write_without_a_pause(self, data, run):
        name = data.draw(st.sampled_from(sorted(filter(self.tables.get, self.tables))))
        id, folded = min(self.tables[name]), []

        def fold():
            if version := run(self.store):
                folded.append(version)
                self.committed(version)

        with outrunning_compaction(self.store, fold) as check_backlog:
            for number in range(1, 6):
                version = put(self.store, name, {id: number})
                self.tables[name][id] = number
                self.committed(version, [name])
                check_backlog()
        assert folded

    def write(self, through_server, written, deleted, generations):
        if through_server:
            return self.client.upsert(written, delete=deleted, if_generation=generations)
        return upsert(self.store.path, written, delete=deleted, if_generation=generations)

    @rule(run=st.sampled_from([compact, compact_to_patches]))
    def compact(self, run):
        if version := run(self.store):
            self.committed(version)

    @precondition(lambda self: self.tables)
    @rule(data=st.data())
    def drop(self, data):
        name = data.draw(st.sampled_from(sorted(self.tables)))
        del self.tables[name]
        self.committed(drop(self.store, [name]))

    @rule(back=st.integers(0, 20), only=st.none() | names)
    def rollback(self, back, only):
        target = self.kept()[-1 - back % len(self.kept())]
        tables, dense = self.past[target]
        chosen = self.tables.keys() | tables.keys()
        patterns = [only] if only in chosen else []
        version = rollback(self.store, target, patterns)
        then, now = self.writes[target], self.writes[max(self.writes)]
        unwritten = {name for name in self.tables.keys() & tables if then[name] == now[name]}
        changed = {*self.store.header(version).changed}
        assert changed <= {*(patterns or chosen)} - unwritten
        for name in {*(patterns or chosen)} - changed:
            assert self.tables[name] == tables[name]
        for name in changed:
            self.tables.pop(name, None)
            self.dense = self.dense - {name} | dense & {name}
            if name in tables:
                self.tables[name], self.generations[name] = dict(tables[name]), version
        self.committed(version, changed)

    @rule(days=st.sampled_from([0, 7]), compactions=st.integers(1, 2))
    def prune(self, days, compactions):
        prune(self.store, Retention(days, compactions))
        for version in self.kept():
            assert contents(self.store, version) == self.past[version][0]

    @initialize(elsewhere=st.booleans())
    def choose_the_wrong_clock(self, elsewhere):
        self.wrong_elsewhere = elsewhere

    @rule(days=st.sampled_from([-30, -8, 8, 30]), data=st.data())
    def write_and_prune_by_the_wrong_clock(self, days, data):
        elsewhere = self.wrong_elsewhere
        before = self.kept()
        with self.clocks.on_another_host() if elsewhere else nullcontext():
            local_disk = isinstance(self.store.path, Path) and not elsewhere
            with self.clocks.wrong(days, storage=local_disk):
                if self.tables:
                    self.upsert(data, [False])
                prune(self.store, Retention(compactions=1000))
        prune(self.store, Retention(compactions=1000))
        run = [each for each in before if {*range(each, before[-1])} <= {*before}]
        assert {*run} <= {*self.kept()}

    @invariant()
    def the_store_is_the_dictionary(self):
        assert self.store.head() == max(self.past)
        assert contents(self.store) == self.tables

    @rule()  # Not an invariant, so that the server also meets several commits at once.
    def the_server_is_the_dictionary(self):
        infos = self.client.tables(min_version=max(self.past))
        assert {name: (info.rows, info.generation) for name, info in infos.items()} == {
            name: (len(rows), self.generations[name]) for name, rows in self.tables.items()
        }
        for name, rows in self.tables.items():
            found = self.client.rows(name, IDS, missing="zero")
            assert found.tolist() == vectors(*(rows.get(id, 0) for id in IDS)).tolist()

    def teardown(self):
        self.the_server_is_the_dictionary()
        assert not verify(self.store).damage


def test_store_and_server_behave_as_a_dictionary(served, clocks):
    store, _, client = served
    run_state_machine_as_test(
        lambda: Dictionary(store, client, clocks),
        settings=settings(
            max_examples=20 if isinstance(store.path, Path) else 3,
            stateful_step_count=30,
            deadline=None,
            derandomize=True,
            suppress_health_check=list(HealthCheck),
        ),
    )


def test_readers_never_see_two_versions_in_one_reply(served):
    store, _, client = served
    everyone = np.arange(300)
    number_at = {}

    def filled(number):
        return np.full((len(everyone), 4), number, np.float32)

    def publish_both(number):
        tables = {"left": Table(filled(number)), "right": Table(filled(number), everyone)}
        return publish(store.path, tables, replace=True, strict=False)

    def read():
        features = [Feature("left", output="jagged"), Feature("right", output="sum")]
        seen = []
        while not done.is_set():
            reply = client.lookup(features, {"left": [everyone], "right": [everyone]})
            [number] = {*reply["left"].flat, *(reply["right"] / len(everyone)).flat}
            seen.append((reply.version, number))
        return seen

    number_at[publish_both(1)] = 1
    client.tables(min_version=store.head())
    done = threading.Event()
    with ThreadPoolExecutor(2) as pool:
        readers = [pool.submit(read) for _ in range(2)]
        try:
            for number in range(2, 200):
                rows = everyone, filled(number)
                version = client.upsert({"left": rows, "right": rows})
                number_at[version] = number
                if number % 50 == 0:
                    number_at[publish_both(-number)] = -number
                elif number % 30 == 0:
                    number_at[rollback(store, version - 2)] = number_at[version - 2]
                elif number % 7 == 0:
                    number_at[(compact_to_patches if number % 2 else compact)(store)] = number
                    prune(store)
        finally:
            done.set()
    for seen in (reader.result() for reader in readers):
        assert len(set(seen)) > 10
        assert all(number_at[version] == number for version, number in seen)
        assert all(before[0] <= after[0] for before, after in itertools.pairwise(seen))


def test_a_damaged_commit_is_never_served_and_a_rollback_moves_on(served):
    store, server, client = served
    good = publish(store.path, {"t": Table(vectors(1))})
    client.tables(min_version=good)
    failures = server.metric("embank_reload_failures_total")
    with paused(server):
        path = store.layout.commit(put(store, "t", {0: 2}))
        overwrite(path, store.backend.read(path)[:-1] + b"\x41")
    wait_until(lambda: server.metric("embank_reload_failures_total") > failures)
    wait_until(lambda: path.name in server.log())
    assert client.rows("t", [0]).tolist() == [[1] * 4]
    with pytest.raises(EmbankError, match=f"{path.name} does not match.*--to {good}"):
        client.upsert({"t": ([0], vectors(9))})

    rollback(store, good)
    version = put(store, "t", {0: 3})
    assert client.rows("t", [0], min_version=version).tolist() == [[3] * 4]
    prune(store, Retention(days=0))


def test_a_server_that_falls_behind_pruning_recovers(served):
    store, server, client = served
    client.tables(min_version=publish(store.path, {"behind": Table(vectors(1, 2))}))
    with paused(server):
        put(store, "behind", {0: 5})
        compact_to_patches(store)
        version = put(store, "behind", {1: 6})
        prune(store, Retention(days=0))
    assert client.rows("behind", [0, 1], min_version=version).tolist() == [[5] * 4, [6] * 4]


def test_every_acknowledged_upsert_survives_a_killed_server(store):
    acknowledged = []

    def write(first):
        with Client(server.address, max_retries=0) as client, pytest.raises(EmbankError):
            for id in itertools.count(first, 4):
                client.upsert({"keyed": ([id, -id], vectors(id, id))})
                acknowledged.append(id)

    with serve(store.path, "--allow-writes") as server, ThreadPoolExecutor(4) as pool:
        writers = [pool.submit(write, first) for first in range(100, 104)]
        try:
            wait_until(lambda: len(acknowledged) >= 100)
        finally:
            server.process.kill()
    for writer in writers:
        writer.result()
    rows = contents(store)["keyed"]
    assert all(rows[id] == id for id in acknowledged)
    assert all(rows[-id] == rows[id] for id in rows if abs(id) >= 100)

"""Erasures reach shards that are loading an import, and no reply has one from only some shards."""

import time
from contextlib import ExitStack, contextmanager
from itertools import count
from types import SimpleNamespace

import numpy as np
import pytest

from embank import Bag, Client, EmbankError, Feature, NotFound
from embank_server import Table, alias, erase, publish, upsert
from embank_server.engine.tables.versions import KEEP_SUPERSEDED_S
from harness.raw import connect, lookup_request
from harness.servers import serve, serve_tampered, wait_until
from tests.server.router.clusters import only, route

IDS = np.arange(40)
ROWS = np.stack([IDS + 1, np.ones(len(IDS))], axis=1).astype(np.float32)
numbers = count()


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    """Tables `a*` and `b*` are each on one shard, and `split*` on both."""
    folder = tmp_path_factory.mktemp("erasures")
    publish(store := folder / "store", {"split": Table(ROWS, IDS, partitions=2)})
    with ExitStack() as stack:
        shards = []
        for number, own in enumerate("ab"):
            (folder / own).mkdir()
            flags = "--partition", f"{number}/2", "--tables", f"{own}*", "--tables", "split*"
            running = serve_tampered(store, "stuck_follower", *flags, STUCK_BY=folder / own)
            shards.append(stack.enter_context(running))
        router = stack.enter_context(route(*(each.address for each in shards)))
        yield SimpleNamespace(folder=folder, store=store, shards=shards, router=router)


@contextmanager
def stuck(cluster, *switches):
    for each in switches:
        (cluster.folder / each).touch()
    try:
        yield
    finally:
        for each in switches:
            (cluster.folder / each).unlink()


def erased_at(cluster, *names):
    features = [{"name": name} for name in names]
    request = lookup_request(features, [*range(10, 30)] * len(names), [20] * len(names))
    with connect(cluster.router.address) as stub:
        return stub.Lookup(request, timeout=30).erased_at


@pytest.fixture
def scene(cluster):
    number = next(numbers)
    a, b, split = (f"{name} {number}" for name in ("a", "b", "split"))
    tables = {a: Table(ROWS, IDS), b: Table(ROWS, IDS), split: Table(ROWS, IDS, partitions=2)}
    publish(cluster.store, tables)
    version = upsert(cluster.store, dict.fromkeys(tables, (IDS[:4], ROWS[:4])))

    def replace():
        later = Table(-ROWS, IDS)
        publish(cluster.store, {a: later, split: later}, replace=True)
        return upsert(cluster.store, {b: (IDS, -ROWS)})

    with Client(cluster.router.address, max_retries=0) as client:
        client.tables(min_version=version)

        def read(*names, **options):
            """The version, and the rows that each table has."""
            features = [Feature(name, missing="skip") for name in names]
            reply = client.lookup(features, dict.fromkeys(names, (IDS,)), **options)
            return reply.version, [int(reply[name][0, 1]) for name in names]

        yield SimpleNamespace(**locals(), glob=f"* {number}")


@pytest.mark.parametrize("loading", ["a", "ab"])
def test_shards_take_erasures_while_they_load_and_lookups_go_on(cluster, scene, loading):
    a, b, split, before = scene.a, scene.b, scene.split, scene.version
    with stuck(cluster, *(f"{shard}/loading" for shard in loading)):
        scene.replace()
        for left, ids in (30, IDS[:10]), (20, IDS[-10:]):
            last = erase(cluster.store, scene.glob, ids)
            wait_until(lambda left=left: scene.read(a) == (before, [left]))
            for options in {}, {"version": before}:
                assert scene.read(a, b, **options) == (before, [left] * 2)
                assert scene.read(split, **options) == (before, [left])
        assert [erased_at(cluster, *names) for names in ([a], [a, b], [split])] == [last] * 3
        found = scene.client.search(split, query=Bag(a, [20]), top_k=40)
        assert sorted(found.ids.tolist()) == IDS[10:-10].tolist() and found.version == before
    assert scene.read(a, b, split, min_version=last) == (last, [-20] * 3)
    assert erased_at(cluster, a, b) == 0


def test_a_reply_waits_for_the_shard_that_is_late_with_an_erasure(cluster, scene):
    a, b, split, before = scene.a, scene.b, scene.split, scene.version
    with stuck(cluster, "a/loading", "b/loading"):
        scene.replace()
        with stuck(cluster, "b/erasing"):
            erase(cluster.store, scene.glob, IDS[:10])
            wait_until(lambda: scene.read(a) == (before, [30]))
            assert scene.read(b) == (before, [40])
            for call in (
                lambda: scene.read(a, b, timeout_s=0.3),
                lambda: scene.read(split, version=before, timeout_s=0.3),
                lambda: scene.client.search(b, query=Bag(a, [20]), top_k=40, timeout_s=0.3),
            ):
                with pytest.raises(EmbankError, match=r"was not reached|in time|[Dd]eadline"):
                    call()
        assert scene.read(a, b, split) == (before, [30] * 3)


def test_a_rollout_by_alias_and_more_imports_leave_the_old_version_readable(cluster, scene):
    store, live, glob = cluster.store, f"split live {scene.number}", scene.glob
    scene.client.tables(min_version=(before := alias(store, live, scene.split)))
    with stuck(cluster, "a/loading"):
        for day in "mon", "tue", "wed":
            publish(
                store, {(new := f"split {day} {scene.number}"): Table(-ROWS, IDS, partitions=2)}
            )
        alias(store, live, new)
        last = erase(store, glob, IDS[:10])
        wait_until(lambda: scene.read(scene.a) == (before, [30]))
        assert scene.read(live, scene.b) == (before, [30, 30])
        with pytest.raises(EmbankError, match="not reached"):  # It lists half of the new table.
            scene.read(live, min_version=last, timeout_s=1.3)
    assert scene.read(live, min_version=last) == (last, [-30])


def test_an_old_alias_that_would_show_erased_ids_is_not_served(cluster, scene):
    """The glob covers the alias and its new table, but not the old one."""
    store, live, new = cluster.store, f"a x live {scene.number}", f"a x new {scene.number}"
    scene.client.tables(min_version=(before := alias(store, live, scene.a)))
    with stuck(cluster, "a/loading"), Client(cluster.shards[0].address) as shard:
        publish(store, {new: Table(-ROWS, IDS)})
        alias(store, live, new)
        last = erase(store, f"a x * {scene.number}", IDS[:10])
        wait_until(lambda: live not in shard.tables())
        with pytest.raises(NotFound, match="no table"):
            shard.rows(live, [0])
        assert scene.read(scene.a) == (before, [40])
    assert scene.read(live, min_version=last) == (last, [-30])


def test_a_search_on_a_shard_that_lags_takes_its_bag_from_that_version(cluster, scene):
    with stuck(cluster, "a/loading"):
        later = scene.replace()
        assert scene.read(scene.b, min_version=later) == (later, [-40])
        with Client(cluster.router.address, max_retries=0) as other:
            for _ in range(2):
                found = other.search(scene.a, query=Bag(scene.b, [0]), top_k=1)
                assert (found.version, found.values.tolist()) == (scene.version, [41])


@pytest.mark.slow
def test_shards_without_partitions_hold_a_version_too(tmp_path):
    def read():
        reply = client.lookup([Feature("a"), Feature("b")], {"a": [[0, 1]], "b": [[0, 1]]})
        return reply.version, reply.pooled[0].tolist()

    before = publish(store := tmp_path / "store", {"a": Table(ROWS), "b": Table(ROWS)})
    with (
        serve_tampered(store, "stuck_follower", *only("a"), STUCK_BY=tmp_path) as a,
        serve(store, *only("b")) as b,
        route(a.address, b.address) as router,
        Client(router.address, max_retries=0) as client,
    ):
        (tmp_path / "loading").touch()
        publish(store, {"a": Table(-ROWS), "b": Table(-ROWS)}, replace=True)
        last = erase(store, "*", [1])
        wait_until(lambda: read() == (before, [1] * 4))
        until = time.monotonic() + KEEP_SUPERSEDED_S + 1
        while time.monotonic() < until:
            assert read() == (before, [1] * 4)
        (tmp_path / "loading").unlink()
        wait_until(lambda: read() == (last, [-1] * 4))
        time.sleep(KEEP_SUPERSEDED_S + 2)  # Asking would keep it.
        with pytest.raises(EmbankError, match="no longer readable"):
            client.rows("b", [0], version=before)

"""A router over shares of partitioned tables answers as one server does over plain ones."""

import shutil
import threading
import time
from contextlib import ExitStack, contextmanager
from itertools import count, cycle

import numpy as np
import pytest
from click.testing import CliRunner

from embank import Client, DeadlineExceeded, EmbankError, FailedPrecondition, Feature, Unavailable
from embank.v1 import lookup_pb2 as pb
from embank.v1 import table_pb2
from embank_server import Table, publish, upsert
from embank_server.cli import main
from embank_server.engine.tables.versions import KEEP_SUPERSEDED_S
from embank_server.store.log.rollback import rollback
from embank_server.store.reader import Store
from embank_server.store.tables.partitions import partitions_of
from embank_server.store.upkeep.compaction import compact
from harness.raw import answers, bundle, connect, lookup_request
from harness.servers import serve, wait_until
from tests.server.fuzz import seeds
from tests.server.router.clusters import free_address, route
from tests.server.router.test_answers import random_request, same_answer, spoil
from tests.server.rpc.model import TABLES
from tests.server.store.contents import encoded

SHARDS = 3
FLAGS = "--max-reply-bytes", 20_000_000, "--allow-writes"
# Fewer than there are shards, none, and more than some tables' rows fill.
PARTITIONS = dict(zip(TABLES, cycle([7, 3, 2, 1, 64]), strict=False))


class Cluster:
    def __init__(self, stack, folder):
        self.plain, self.split = folder / "plain", folder / "split"
        for store, counts in (self.plain, dict.fromkeys(TABLES, 1)), (self.split, PARTITIONS):
            tables = {
                name: Table(t.values, t.keys, t.format, partitions=counts[name])
                for name, t in TABLES.items()
            }
            publish(store, tables)
        self.single = stack.enter_context(serve(self.plain, *FLAGS))
        self.shards = [stack.enter_context(share(self.split, at, SHARDS)) for at in range(SHARDS)]
        self.router = stack.enter_context(route(*addresses(self.shards), flags=FLAGS))
        fronts = self.single, self.router
        self.stubs = [stack.enter_context(connect(each.address)) for each in fronts]
        self.clients = [stack.enter_context(Client(e.address, timeout_s=60)) for e in fronts]

    def publish(self, name, rows, partitions, **options):
        """To both stores, whose versions thus stay in step."""
        for store, own in (self.plain, 1), (self.split, partitions):
            version = publish(
                store, {name: Table(rows, partitions=own, **options)}, replace=True, strict=False
            )
        return version


def share(store, index, of):
    return serve(store, "--partition", f"{index}/{of}", *FLAGS)


def addresses(servers):
    return [each.address for each in servers]


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with ExitStack() as stack:
        yield (made := Cluster(stack, tmp_path_factory.mktemp("shares")))
    assert "ERROR" not in made.router.log()


def test_lookups_scores_and_errors(cluster):
    rng, stubs = np.random.default_rng(1), cluster.stubs
    for _ in range(100):
        assert isinstance(same_answer(stubs, random_request(rng)), bytes)
    outcomes = [same_answer(stubs, spoil(random_request(rng), rng)) for _ in range(100)]
    reasons = {each.reason for each in outcomes if not isinstance(each, bytes)}
    assert reasons == {"INVALID_REQUEST", "TABLE_NOT_FOUND", "ID_NOT_FOUND"}
    for _ in range(40):
        assert isinstance(same_answer(stubs, seeds.score(rng), "Score"), bytes)

    requests = [random_request(rng) for _ in range(20)]
    requests += [spoil(random_request(rng), rng) for _ in range(20)]
    message = bundle(*requests, first_tag=2**64 - 40)
    single, router = (answers(stub.LookupStream(iter([message]))) for stub in stubs)
    assert router == single and len(single) == 40


def test_large_lookups(cluster):
    ids = np.random.default_rng(2).integers(0, 50, 200_000)  # These are dealt on a thread.
    assert isinstance(
        same_answer(cluster.stubs, lookup_request([{"name": "fp32"}], ids, [len(ids)])), bytes
    )
    padded = {"name": "fp32", "output": "OUTPUT_PADDED", "max_length": 2**31 - 1}
    assert same_answer(cluster.stubs, lookup_request([padded], [1], [1])).reason == "TOO_LARGE"


def test_stored_rows_are_the_bytes_of_the_store(cluster):
    # As fp32, these codes are signalling NaNs, a denormal and a negative zero.
    codes = np.uint8([[1, 0, 128, 127, 1, 0, 128, 255, 1, 0, 0, 0, 0, 0, 0, 128]] * 4)
    version = cluster.publish("odd", np.float32(codes), 4, format="uint8")
    feature = {"name": "odd", "output": "OUTPUT_STORED"}
    reply = same_answer(cluster.stubs, lookup_request([feature], range(4), [4], version=version))
    stored = pb.LookupResponse.FromString(reply).sequences[0].stored
    assert stored.data == encoded(Store(cluster.plain), "odd")[1].tobytes()
    assert stored.dim == 16 and stored.data[8:24] == codes[0].tobytes()


def test_list_tables(cluster):
    request = table_pb2.ListTablesRequest(sample_ids=100)
    single, router = (stub.ListTables(request).tables for stub in cluster.stubs)
    for one, other in zip(single, router, strict=True):
        assert (other.name, other.rows, other.keyed) == (one.name, one.rows, one.keyed)
        assert (other.partitions or 1) == PARTITIONS.get(one.name, 4)
        samples = (sorted(np.frombuffer(t.sample_ids.data, np.int64)) for t in (one, other))
        assert next(samples) == next(samples)


def test_a_shard_answers_for_its_share_and_no_other(cluster):
    name = next(n for n, t in TABLES.items() if t.keys is not None and PARTITIONS[n] == 3)
    ids = np.array([*TABLES[name].ids, *range(100, 110)])
    features = [Feature("f", name, "jagged", missing="zero")]
    rows = cluster.clients[0].lookup(features, {"f": [ids]})["f"]
    owners = partitions_of(ids, 3, True)
    for index, shard in enumerate(cluster.shards):
        with Client(shard.address, timeout_s=60) as client:
            own = client.lookup(features, {"f": [ids[owners == index]]})["f"]
            assert own.tobytes() == rows[owners == index].tobytes()
            for id in ids[owners != index][[0, -1]].tolist():
                with pytest.raises(
                    FailedPrecondition, match=f"id {id} belongs to another"
                ) as error:
                    client.lookup(features, {"f": [[id]]})
                assert error.value.reason == "WRONG_SHARD"


def test_changes(cluster):
    rng, first = np.random.default_rng(3), cluster.publish("new", np.ones((9, 3), np.float32), 5)

    def compare(**versions):
        for _ in range(15):
            (request := random_request(rng)).MergeFrom(pb.LookupRequest(**versions))
            same_answer(cluster.stubs, request)
        same_answer(cluster.stubs, lookup_request([{"name": "new"}], range(9), [9], **versions))

    rows = {
        name: (t.ids[::3] + [77] * (t.keys is not None), t.values.shape[1])
        for name, t in TABLES.items()
    }
    rows = {name: (ids, rng.standard_normal((len(ids), dim))) for name, (ids, dim) in rows.items()}
    for change in [
        lambda client, _: client.upsert(rows, delete={"keyed/fp16": TABLES["keyed/fp16"].ids[1:3]}),
        lambda client, _: client.erase("[!a]*", [5, 8, *TABLES["keyed/fp32"].ids[5:8]]),
        lambda _, store: compact(Store(store)),
        lambda _, store: rollback(Store(store), first),
    ]:
        [version] = set(map(change, cluster.clients, (cluster.plain, cluster.split)))
        compare(min_version=version)


def test_a_table_that_is_split_anew_is_read_at_both_versions(cluster):
    client, versions = cluster.clients[1], []
    for number, (partitions, keys) in enumerate([(4, None), (5, range(30)), (1, None), (9, None)]):
        rows = np.arange(30.0)[:, None] + np.full((30, number + 1), 100.0 * number)
        versions.append(cluster.publish("anew", rows, partitions, keys=keys))
        assert (client.rows("anew", range(30), min_version=versions[-1]) == rows).all()
        client.tables()  # The router's map is now that of the newest version.
        try:
            before = client.rows("anew", range(30), version=versions[max(number - 1, 0)])
            assert before[:, 0].tolist() == [id + 100 * max(number - 1, 0) for id in range(30)]
        except FailedPrecondition as error:  # On a machine that stalls for seconds.
            assert error.reason == "VERSION_EXPIRED"


def test_a_missing_share_is_an_error_and_no_missing_id(cluster):
    feature = [Feature("fp32", missing="zero")]  # Of its 7 partitions, the last shard has 4 to 6.
    with (
        route(*addresses(cluster.shards[:2])) as router,
        Client(router.address, max_retries=0, timeout_s=60) as client,
    ):
        assert client.lookup(feature, {"fp32": [[0, 3, 7]]}).pooled.any()
        with pytest.raises(
            Unavailable, match="no shard holds partition 4 of the 7 of table 'fp32'"
        ):
            client.lookup(feature, {"fp32": [[0, 4]]})
        with pytest.raises(Unavailable, match="no shard serves --partition 2/3"):
            client.tables()


@pytest.mark.slow
def test_lookups_go_on_at_the_version_of_a_share_that_lags(tmp_path):
    """Its store is a copy that gets no commits, so it is like one that is still loading."""
    store, rows = tmp_path / "store", np.ones((4, 1), np.float32)
    publish(store, {"t": Table(rows, partitions=2)})
    stale = shutil.copytree(store, tmp_path / "stale")
    with (
        share(store, 0, 2) as ahead,
        share(stale, 1, 2) as behind,
        route(ahead.address, behind.address) as router,
        Client(router.address, max_retries=0, timeout_s=60) as client,
    ):

        def read():
            return client.rows("t", range(4)).tolist()

        publish(store, {"t": Table(np.full((4, 2), 2.0), partitions=4)}, replace=True, strict=False)
        wait_until(lambda: read() and ahead.metric("embank_store_version") == 2)
        past_its_time = time.monotonic() + KEEP_SUPERSEDED_S + 1
        while time.monotonic() < past_its_time:
            assert read() == [[1]] * 4
        assert router.metric("embank_shard_holdbacks_total", shard=behind.address) > 0
        with pytest.raises((Unavailable, DeadlineExceeded)):
            client.rows("t", range(4), min_version=2, timeout_s=0.5)

        for file in sorted(store.rglob("*"), key=lambda file: file.suffix == ".commit"):
            if not (copy := stale / file.relative_to(store)).exists():
                shutil.copyfile(file, tmp_path / "draft").rename(copy)
        wait_until(lambda: read() == [[2, 2]] * 4)


@pytest.mark.parametrize("place", ["3/3", "1", "-1/2", "0/0", "0/4097", "a/b"])
def test_an_impossible_share_is_refused(tmp_path, place):
    result = CliRunner().invoke(main, ["serve", str(tmp_path), "--partition", place])
    assert result.exit_code == 2 and repr(place) in result.output


@contextmanager
def checked_load(store, address):
    """Every upsert gives all rows one new value, so a mix of versions shows. Nothing is retried."""
    stopping, failures, replies = threading.Event(), [], []
    features = [Feature(name, output="jagged") for name in ("dense", "keyed")]

    def look_up(stream):
        with Client(address, max_retries=0, timeout_s=30, stream=stream) as client:
            while not stopping.wait(0.01):
                try:
                    reply = client.lookup(features, {f.name: [range(40)] for f in features})
                    values = np.concatenate([reply[f.name] for f in features])
                    replies.append((reply.version, set(values.ravel().tolist())))
                except EmbankError as error:
                    failures.append(error)

    def write():
        for version in count(2):
            if stopping.wait(0.1):
                return
            upsert(store, {f.name: (range(40), np.full((40, 2), version)) for f in features})

    def goes_on():
        wanted = len(replies) + 30
        wait_until(lambda: failures or len(replies) > wanted, 60)

    threads = [threading.Thread(target=look_up, args=[each]) for each in (False, True)]
    for thread in (threads := [*threads, threading.Thread(target=write)]):
        thread.start()
    try:
        goes_on()
        yield goes_on
        goes_on()
    finally:
        stopping.set()
        for thread in threads:
            thread.join()
    assert failures == []
    assert all(values == {version} for version, values in replies)
    assert len(dict(replies)) > 2


@pytest.mark.slow
def test_no_lookup_fails_from_two_shards_to_three_and_then_to_one(tmp_path):
    store, ones = tmp_path / "store", np.ones((40, 2), np.float32)
    publish(
        store, {"dense": Table(ones, partitions=6), "keyed": Table(ones, range(40), partitions=8)}
    )
    with ExitStack() as stack:
        two, three = ([stack.enter_context(share(store, i, n)) for i in range(n)] for n in (2, 3))
        router = stack.enter_context(route(*addresses(two + three), later := free_address()))
        with checked_load(store, router.address) as goes_on:
            two[0].stop()
            goes_on()
            two[1].process.kill()
            goes_on()
            assert all(each.metric("embank_ids_total") for each in three)
            whole = stack.enter_context(serve(store, "--listen", later))
            wait_until(lambda: whole.metric("embank_ids_total"), 60)
            for each in three:
                each.stop()

"""Teams on one store: at a server, and through routers that do or do not know them."""

import json
import queue
from contextlib import ExitStack, contextmanager
from functools import partial

import grpc
import numpy as np
import pytest
from click.testing import CliRunner

from embank import AccessDenied, Bag, Client, InvalidRequest, NotFound
from embank.v1 import lookup_pb2 as pb
from embank.v1.table_pb2 import ListTablesRequest, UpsertRequest
from embank_server import Table, publish, upsert
from embank_server.cli import main
from embank_server.store.reader import Store
from harness.raw import answers, bundle, connect, failure, failure_of, lookup_request
from harness.servers import serve, wait_until
from tests.server.access.files import caller, digest, replace
from tests.server.engine.test_unloadable import file_of
from tests.server.router.clusters import route
from tests.server.store.contents import overwrite
from tests.server.store.test_served import paused

ADS = caller("ads", read=["ads/*", "common/*"], share=2)
OTHERS = caller("search") + caller("router", read=["*"], write=[])
MAX_STREAMS = 24
ROW = [0], [[5.0, 5.0]]


def bearer(name):
    return [("authorization", f"Bearer {name}-secret")]


def client_of(front, name, **options):
    return Client(front.address, token=f"{name}-secret", timeout_s=60, max_retries=0, **options)


def one_row(table, **fields):
    return lookup_request(
        [{"name": "f", "table": table, "output": "OUTPUT_SUM"}], [1], [1], **fields
    )


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    path = tmp_path_factory.mktemp("teams")
    names = "ads/users", "ads/items", "common/geo", "search/docs", "search/torn"
    rows = np.ones((4, 2), np.float32)
    publish(
        path / "store", {name: Table(rows + at, keys=range(4)) for at, name in enumerate(names)}
    )
    overwrite(file_of(Store(path / "store"), "search/torn"), b"torn")
    replace(path / "access.toml", ADS, OTHERS)
    (path / "router").write_text("router-secret")
    return path


@pytest.fixture(scope="module")
def start(folder):
    """Starts each process once. One is "guarded" if it has --access."""
    access, running = ("--access", folder / "access.toml"), {}
    serving = folder / "store", "--skip-unloadable", "--allow-writes"

    def launch(kind, transport):
        flags = "--allow-writes", "--transport", transport
        match kind:
            case "open":
                return serve(*serving)
            case "guarded":
                own = "--max-streams", MAX_STREAMS
                return serve(*serving, *flags, *access, *own)
            case "guarded router, open shard":
                return route(get("open", "auto").address, flags=[*flags, *access])
        token = "--shard-token-file", folder / "router"
        return route(get("guarded", transport).address, flags=[*flags, *token])

    def get(*key):
        if key not in running:
            running[key] = stack.enter_context(launch(*key))
        return running[key]

    with ExitStack() as stack:
        yield get
    assert not any("secret" in each.log() for each in running.values())


@pytest.fixture
def server(start, transport):
    return start("guarded", transport)


@pytest.fixture(params=["guarded", "guarded router, open shard"])
def guard(request, start, transport):
    """All servers read one file, so this one may still have another test's callers."""
    server = start(request.param, transport)
    wait_until(lambda: not has_marker(server))
    return server


def has_marker(server):
    return 'caller="marker"' in server.get("/metrics")


@pytest.fixture(params=["guarded", "guarded router, open shard", "open router, guarded shard"])
def front(request, start, transport):
    return start(request.param, transport)


@contextmanager
def changed(folder, guard, *parts):
    """The file has these callers meanwhile. One more caller shows when that has been noticed."""
    replace(folder / "access.toml", caller("marker"), *parts)
    try:
        wait_until(lambda: has_marker(guard))
        yield
    finally:
        replace(folder / "access.toml", ADS, OTHERS)
        wait_until(lambda: not has_marker(guard))


def test_a_caller_lists_and_reads_its_own_tables(front):
    for _ in range(2):  # What a router learns from one caller must not harm the other.
        with client_of(front, "ads") as ads, client_of(front, "search", stream=True) as search:
            assert list(ads.tables()) == ["ads/items", "ads/users", "common/geo"]
            assert search.rows("search/docs", [1]).tolist() == [[4, 4]]
            assert list(search.tables()) == ["search/docs", "search/torn"]
            assert ads.rows("common/geo", [1]).tolist() == [[3, 3]]
            assert ads.score("ads/items", [1], query=np.ones(2, np.float32)).values.tolist() == [4]
            for client, table in (ads, "search/docs"), (search, "common/geo"):
                with pytest.raises(NotFound):  # Although the same plan has just been compiled.
                    client.rows(table, [1])
                with pytest.raises(NotFound):
                    client.score(table, [1], query=np.ones(2, np.float32))
            own = {"table": "ads/items", "query": Bag("ads/users", [1]), "within": "common/geo"}
            assert ads.search(**own, top_k=2).ids.tolist() == [0, 1]
            hidden = "search/docs"
            for other in {"table": hidden}, {"query": Bag(hidden, [1])}, {"within": hidden}:
                with pytest.raises(NotFound):
                    ads.search(**own | other, top_k=2)
    with connect(front.address) as stub:
        for headers in [], bearer("nobody"):
            assert (
                failure(stub.Lookup, one_row("ads/users"), metadata=headers).reason == "BAD_TOKEN"
            )


@pytest.mark.parametrize("hidden", ["search/docs", "search/torn"])
def test_a_hidden_table_fails_exactly_as_one_that_does_not_exist(front, hidden):
    def requests(table):
        feature = {"name": "f", "table": table, "output": "OUTPUT_SUM"}
        own = {"name": "own", "table": "ads/users", "output": "OUTPUT_SUM"}
        yield one_row(table)
        yield one_row(table, min_version=1)
        yield lookup_request([feature], [99], [1])
        yield lookup_request([feature], [1], [7])
        yield lookup_request([feature | {"max_length": 0}], [1], [1])
        yield lookup_request([feature | {"output": "OUTPUT_PADDED", "max_length": 2**30}], [], [0])
        yield lookup_request([feature, own | {"table": "absent"}], [1, 1], [1, 1])
        yield lookup_request([own, feature], [99, 1], [1, 1])
        yield pb.LookupRequest(schema={"features": [feature]}, ids={"ints": [1]})

    def failures(table):
        send = partial(failure, metadata=bearer("ads"))
        found = [send(stub.Lookup, each) for each in requests(table)]
        assert {each.reason for each in found} == {"TABLE_NOT_FOUND"}
        stream = stub.LookupStream(iter([bundle(*requests(table))]), metadata=bearer("ads"))
        found += [each.error for _, each in sorted(answers(stream).items())]
        found.append(send(stub.Upsert, UpsertRequest(tables=[{"table": table}])))
        assert found[-1].reason == "WRITE_DENIED"
        return str(found).replace(table, "NAME")

    with connect(front.address) as stub:
        assert failures(hidden) == failures("search/none")


def test_writes_stay_within_the_globs_and_are_recorded_for_the_real_caller(front, folder):
    store = Store(folder / "store")
    before = store.head()
    with client_of(front, "ads") as ads:
        for tables in ["common/geo"], ["ads/users", "search/docs"]:
            with pytest.raises(AccessDenied, match="may not write"):
                ads.upsert(dict.fromkeys(tables, ROW))
        for glob in "*", "*/users", "ads*", "search/docs":
            for lift in False, True:
                with pytest.raises(AccessDenied, match="may not write"):
                    ads.erase(glob, [3], lift=lift)
        with pytest.raises(InvalidRequest, match="set by the server"):
            ads.upsert({"ads/users": ROW}, metadata={"embank.caller": "search"})
        assert store.head() == before
        ads.upsert({"ads/users": ROW}, metadata={"caller": "search"})
        ads.erase("ads/*", [3])
    with connect(front.address) as stub:
        headers = [*bearer("ads"), ("embank-caller", "search")]
        stub.Upsert(UpsertRequest(tables=[{"table": "ads/users"}]), metadata=headers)

    def versions(*flags):
        return CliRunner().invoke(main, ["versions", str(store.path), *flags]).output.splitlines()

    records = [each for each in map(json.loads, versions("--json")) if each["version"] > before]
    records = [each for each in records if each["action"] != "compact"]
    assert [(each["callers"], each["metadata"]) for each in records] == [
        (["ads"], [{"caller": "search"}]),
        (["ads"], []),
        (["ads"], []),
    ]
    assert any(line.endswith("0 deleted) by ads caller=search") for line in versions("--all"))


def test_each_caller_has_its_own_sources(front, request):
    name = request.node.name
    with client_of(front, "ads") as ads, client_of(front, "search") as search:
        written = ads.upsert({"ads/items": ROW}, source=(name, 7))
        assert ads.upsert({"ads/items": ([0], [[6.0, 6.0]])}, source=(name, 7)) >= written
        assert ads.rows("ads/items", [0]).tolist() == ROW[1]
        assert name not in search.sources()
        search.upsert(source=(name, 0))
        assert (ads.sources()[name], search.sources()[name]) == (7, 0)


def test_metrics_count_by_caller(guard):
    def counts(name):
        read = partial(guard.metric, caller=name)
        refusals = read("embank_caller_refusals_total", reason="TABLE_NOT_FOUND")
        return np.array(
            [*map(read, ["embank_caller_requests_total", "embank_caller_ids_total"]), refusals]
        )

    before = counts("ads"), counts("search")
    with connect(guard.address) as stub:
        three = lookup_request([{"name": "ads/users", "output": "OUTPUT_SUM"}], [0, 1, 2], [3])
        stub.Lookup(three, metadata=bearer("ads"))
        stub.ListTables(ListTablesRequest(), metadata=bearer("ads"))
        many = bundle(*[three] * 300, one_row("search/docs"))
        assert len(answers(stub.LookupStream(iter([many]), metadata=bearer("ads")))) == 301
        failure(stub.Lookup, three, metadata=bearer("nobody"))
    assert (counts("ads") - before[0]).tolist() == [303, 903, 1]
    assert (counts("search") == before[1]).all()
    labels = {each.labels["caller"] for each in guard.samples() if "caller" in each.labels}
    assert labels == {"ads", "search", "router"}


@contextmanager
def open_stream(front, name):
    """Yields a function that sends a request, and returns its answer's or the stream's reason."""
    with connect(front.address) as stub:
        outbox = queue.SimpleQueue()
        replies = stub.LookupStream(iter(outbox.get, None), metadata=bearer(name), timeout=120)

        def ask(request):
            outbox.put(bundle(request))
            try:
                [answer] = next(replies).responses
            except grpc.RpcError as error:
                return failure_of(error).reason
            return answer.error.message or "answered"

        try:
            yield ask
        finally:
            outbox.put(None)


def test_changes_reach_open_streams_cached_plans_and_waiting_calls(guard, folder):
    geo, docs = one_row("common/geo"), one_row("search/docs")
    with (
        open_stream(guard, "ads") as ads,
        open_stream(guard, "search") as search,
        open_stream(guard, "router") as router,
        connect(guard.address) as stub,
    ):
        assert [ads(geo), search(docs), router(docs)] == ["answered"] * 3
        soon = Store(folder / "store").head() + 1
        waiting = [
            stub.Lookup.future(one_row("common/geo", min_version=soon), metadata=bearer("ads")),
            stub.Lookup.future(one_row("search/docs", min_version=soon), metadata=bearer("search")),
            stub.ListTables.future(ListTablesRequest(min_version=soon), metadata=bearer("search")),
        ]
        wait_until(lambda: guard.metric("embank_queue_requests") >= 3)
        # ads is narrowed and takes over a token, search has a new one, and the last is misspelt.
        taken = caller("ads", token_sha256=[digest("ads-secret"), digest("router-secret")])
        renewed = caller("search", token_sha256=[digest("new-secret")])
        with changed(folder, guard, taken, renewed, caller("feed", raed=[])):
            assert "no table 'common/geo'" in ads(geo)
            assert ads(one_row("ads/users")) == "answered"
            assert search(docs) == router(docs) == "BAD_TOKEN"
            assert stub.Lookup(docs, metadata=bearer("new")).version
            upsert(folder / "store", {"ads/users": ROW})
            reasons = [failure_of(each.exception()).reason for each in waiting]
            assert reasons == ["TABLE_NOT_FOUND", "BAD_TOKEN", "BAD_TOKEN"]
            assert guard.metric("embank_access_problems") == 1
            assert 'caller="router"' not in guard.get("/metrics")
        assert ads(geo) == "answered"


def test_a_caller_holds_its_share_of_a_limit_however_many_connections_it_has(server):
    def hold_streams(name):
        for held in range(MAX_STREAMS):
            if stack.enter_context(open_stream(server, name))(one_row("x")) == "OVERLOADED_RETRY":
                return held
        return MAX_STREAMS

    wait_until(lambda: server.metric("embank_streams") == 0)
    refused = partial(server.metric, "embank_caller_refusals_total", reason="OVERLOADED_RETRY")
    with ExitStack() as stack:
        assert [hold_streams("ads"), hold_streams("search")] == [16, 4]
    assert refused(caller="ads") == refused(caller="search") == 1


def test_a_caller_does_not_wait_behind_the_backlog_of_another(server):
    def slow_to_compile(number):
        feature = {"table": "ads/users", "output": "OUTPUT_SUM"}
        features = [feature | {"name": f"{number}.{at}"} for at in range(200)]
        return lookup_request(features, [], [0] * 200)

    calls = [("ads", slow_to_compile(number)) for number in range(100)]
    calls.append(("search", one_row("search/docs")))
    order, sent = [], []
    with connect(server.address) as stub:
        for name, request in calls[-1], calls.pop(0):
            stub.Lookup(request, metadata=bearer(name))
        with paused(server):
            for name, request in calls:
                sent.append(stub.Lookup.future(request, metadata=bearer(name)))
                sent[-1].add_done_callback(lambda _, name=name: order.append(name))
        assert all(each.result().version for each in sent)
        wait_until(lambda: len(order) == len(calls))
    assert order.index("search") < 80


def test_no_error_names_the_table_that_holds_a_server_back(tmp_path):
    def table(rows):
        return Table(np.ones((rows, 2), np.float32))

    publish(tmp_path / "store", {"ads/users": table(4)})
    access = replace(tmp_path / "access.toml", ADS, OTHERS)
    with serve(tmp_path / "store", "--access", access, "--max-table-bytes", 10_000) as server:
        version = publish(tmp_path / "store", {"search/huge": table(10_000)})
        wait_until(lambda: server.metric("embank_reload_failures_total"))

        def error_for(name):
            with connect(server.address) as stub:
                request = ListTablesRequest(min_version=version)
                found = failure(stub.ListTables, request, metadata=bearer(name), timeout=1)
            return found.reason == "VERSION_NOT_REACHED" and found

        for name in "search", "router":
            assert wait_until(partial(error_for, name)).metadata["table"] == "search/huge"
        hidden = wait_until(partial(error_for, "ads"))
        assert hidden.message == "the version was not reached in time; the newest is 1"
        assert hidden.metadata == {"version": "1"}

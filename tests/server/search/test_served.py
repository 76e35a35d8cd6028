"""Searches over gRPC: on a server, on streams, through a router, and from the command."""

import asyncio
import json
from contextlib import ExitStack
from itertools import product
from types import SimpleNamespace

import numpy as np
import pytest
from click.testing import CliRunner

from embank import AsyncClient, Bag, Client, FailedPrecondition, InvalidRequest, NotFound, hash_id
from embank.cli import main
from embank_server import Table, erase, publish, upsert
from embank_server.cli import main as server_main
from harness.servers import serve, serve_tampered, wait_until
from tests.server.router.clusters import route
from tests.server.search.oracle import METRICS, assert_exact, awkward_queries, awkward_rows
from tests.support.manual import blocks, commands

ROWS = awkward_rows(np.random.default_rng(0), 4000, 24)
KEYS = np.random.default_rng(1).integers(-(2**63), 2**63, len(ROWS))
IDS = {"dense": np.arange(len(ROWS)), "keyed": KEYS, "whole": KEYS}


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    path = tmp_path_factory.mktemp("search") / "store"
    tables = {
        "dense": Table(ROWS, format="uint8", partitions=5),
        "keyed": Table(ROWS, KEYS, "fp8_e4m3", partitions=5),
        "whole": Table(ROWS, KEYS, "uint4"),
        "stock": Table(np.ones((900, 1)), KEYS[:900]),
        "stock/5": Table(np.ones((900, 1)), KEYS[:900], partitions=5),
        "stock/4": Table(np.ones((900, 1)), KEYS[:900], partitions=4),
        "named": Table(np.eye(3), ["a", "b", "c"]),
    }
    publish(path, tables)
    return path


@pytest.fixture(scope="module")
def single(store, transport):
    with serve(store, "--transport", transport) as server:
        yield server


@pytest.fixture(scope="module")
def cluster(store):
    with ExitStack() as stack:
        places = "0/2", "1/2", "1/3"  # The last overlaps the others.
        shards = [stack.enter_context(serve(store, "--partition", each)) for each in places]
        router = stack.enter_context(route(*(shard.address for shard in shards)))
        yield SimpleNamespace(shards=shards, address=router.address)


@pytest.fixture
def client(single):
    with Client(single.address, timeout_s=60) as connected:
        yield connected


@pytest.mark.parametrize("stream", [False, True], ids=["unary", "stream"])
@pytest.mark.parametrize("front", ["single", "cluster"])
def test_a_server_and_a_router_return_what_score_does(request, store, client, front, stream):
    rng, address = np.random.default_rng(2), request.getfixturevalue(front).address
    with Client(address, timeout_s=60, stream=stream) as searcher:
        for table, ids in IDS.items():
            upsert(store, {table: (ids[100:400], rng.standard_normal((300, 24)))})
            version = erase(store, table, rng.choice(ids[1000:], 5))
            options = {"searcher": searcher}
            for each in searcher, client:
                each.tables(min_version=version)
            for metric in METRICS:
                queries = awkward_queries(rng, ROWS)
                assert_exact(client, table, ids, queries, 400, metric=metric, **options)
            history = [ids[100:110], ids[:0], np.array([ids[200], 4001])]
            bags = Bag(table, history, "mean", missing="skip")
            assert_exact(client, table, ids, bags, 30, history, **options)
            assert_exact(client, table, ids, bags, 30, version=version - 1, **options)
        for stock in "stock", "stock/5":
            assert_exact(client, "keyed", KEYS[:900], queries, 50, within=stock, **options)
        with pytest.raises(NotFound, match="id 4001 is not in table 'dense'"):
            searcher.search("dense", query=Bag("dense", [4001]), top_k=1)
        with pytest.raises(InvalidRequest, match="over the limit of 10,000"):
            searcher.search("dense", query=ROWS[0], top_k=10_001)


def test_a_part_of_a_table_never_passes_for_all_of_it(cluster):
    with Client(cluster.shards[0].address) as shard, Client(cluster.address) as router:
        with pytest.raises(FailedPrecondition, match="only 2 of the 5 partitions"):
            shard.search("dense", query=ROWS[0], top_k=1)
        with pytest.raises(InvalidRequest, match="split among the shards in different ways"):
            router.search("keyed", query=ROWS[0], top_k=1, within="stock/4")


def test_aliases_stand_for_the_table_and_for_within(store, client, cluster):
    with Client(cluster.address, timeout_s=60) as router:
        for table, stock in ("whole", "stock"), ("keyed", "stock/5"):
            for words in ["items", table], ["sold", stock]:
                result = CliRunner().invoke(server_main, ["alias", str(store), *words, "--force"])
                assert result.exit_code == 0, result.output
            version = upsert(store, {"named": (["a"], [[1, 0, 0]])})
            options = {"query": ROWS[:3], "top_k": 9, "min_version": version}
            found = router.search("items", within="sold", **options)
            assert np.array_equal(found.ids, client.search(table, within=stock, **options).ids)


@pytest.mark.parametrize("stream", [False, True], ids=["unary", "stream"])
def test_searches_that_wait_together_share_scans(single, client, stream):
    async def search_all():
        async with AsyncClient(single.address, timeout_s=60, stream=stream) as together:
            return await asyncio.gather(*(together.search("dense", **each) for each in asked))

    asked = [{"query": ROWS[n], "top_k": n + 1, "metric": METRICS[n % 3]} for n in range(100)]
    scans, queries = (single.metric(f"embank_scan_queries_{each}") for each in ("count", "sum"))
    found = asyncio.run(search_all())
    assert single.metric("embank_scan_queries_sum") - queries == 100
    assert single.metric("embank_scan_queries_count") - scans < 100
    for own, options in zip(found, asked, strict=True):
        assert np.array_equal(own.ids, client.search("dense", **options).ids)


@pytest.mark.slow
def test_a_scan_stops_when_its_caller_has_gone(store, transport):
    async def leave(address, how):
        async def until_scan_has(word):
            await asyncio.to_thread(wait_until, lambda: server.log().count(word) > counts[word])

        counts = {word: server.log().count(word) for word in ("scan begun", "scan stopped")}
        timeout_s = 2 if how == "stream's deadline" else 600
        async with AsyncClient(address, stream=how != "cancel", timeout_s=timeout_s) as client:
            call = asyncio.create_task(client.search("dense", query=ROWS[0], top_k=1))
            await until_scan_has("scan begun")
            if how == "cancel":
                call.cancel()
            elif how == "close stream":
                await client.close()
            await asyncio.gather(call, return_exceptions=True)
            await until_scan_has("scan stopped")

    with (
        serve_tampered(store, "endless_scans", "--transport", transport) as server,
        route(server.address) as router,
    ):
        for front, how in product(
            (server, router), ("cancel", "close stream", "stream's deadline")
        ):
            asyncio.run(leave(front.address, how))


def test_the_command_prints_the_best_ids_or_their_names(single, tmp_path):
    def search(*words):
        return CliRunner().invoke(
            main, ["search", single.address, "named", "--strings", *map(str, words)]
        )

    (names := tmp_path / "names.txt").write_text("a\r\nb\r\nc\r\n", encoding="utf-8-sig")
    assert (
        search("--query", "1,2,3", "--exclude", "b", "--names", names).output == "c\t3.0\na\t1.0\n"
    )
    found = json.loads(search("--query-id", "b", "--top-k", 1, "--names", names, "--json").output)
    assert (found["ids"], found["scores"]) == (["b"], [1])
    hashed = "--exclude", hash_id("c"), "--hashed"
    assert search("--query", "1,2,3", *hashed, "--top-k", 1).output == f"{hash_id('b')}\t2.0\n"
    assert "either --query or --query-id" in search().output


def test_the_search_page(single, store):
    tables = {"movies": Table(ROWS), "in_stock": Table(np.ones((300, 1)), np.arange(300))}
    version = publish(store, tables | {"tags": Table(np.eye(3), ["drama", "comedy", "horror"])})
    with Client(single.address, timeout_s=60) as client:
        client.tables(min_version=version)
    found = {}
    first, second = (
        e.replace("127.0.0.1:50051", single.address) for e in blocks("search.md", "python")
    )
    exec(first, found)
    assert len(found["top"].ids) == 100 and found["top"].ids.max() < 300
    exec(second, found)
    assert found["names"].of(found["top"].ids)[0] == "drama"
    [[_, *words]] = commands(*blocks("search.md", "sh"))
    words[1] = single.address
    assert len(CliRunner().invoke(main, words).output.splitlines()) == 5

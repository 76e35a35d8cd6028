"""The checks of the serving benchmarks pass on a right server, and fail on a wrong one."""

import asyncio
from dataclasses import replace

import numpy as np
import pytest

from benchmarks.compare import chart, report
from benchmarks.compare.h2load import saturate
from benchmarks.compare.results import Case, Results
from benchmarks.serving.links import connect
from benchmarks.serving.load import Turn, check
from benchmarks.serving.lookups import EmbankDialect, dialect_of, schema_of
from benchmarks.serving.stores import publish_tables
from benchmarks.soak.__main__ import TABLES, Lookup, Model
from benchmarks.workloads import HISTORY, RANK
from embank import AsyncClient
from harness.servers import serve
from harness.tools import tool

POOLED, PADDED = (replace(each, tables=3, rows=100, samples=4) for each in (RANK, HISTORY))


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    path = tmp_path_factory.mktemp("benchmarks") / "store"
    publish_tables(path, POOLED)
    return path


@pytest.fixture(scope="module")
def server(store):
    with serve(store, "--allow-writes") as server:
        yield server


@pytest.mark.parametrize("workload", [POOLED, PADDED], ids=lambda each: each.name)
@pytest.mark.parametrize(("stream", "bundle"), [(False, 1), (True, 1), (True, 4)])
def test_only_right_answers_pass_the_check(server, workload, stream, bundle):
    rng = np.random.default_rng(0)
    requests = [workload.draw(rng) for _ in range(8)]

    schema = schema_of(workload)
    schema.features[-1].table = schema.features[0].name

    async def run():
        async with connect(server.address, dialect_of(workload), stream) as link:
            await check(link, workload, requests, bundle)
        async with connect(server.address, EmbankDialect(schema, workload.samples), stream) as link:
            with pytest.raises(RuntimeError, match="wrong answer"):
                await check(link, workload, requests, bundle)

    asyncio.run(run())


def test_h2load_is_timed_only_on_right_answers(server):
    tool("h2load")
    bags = POOLED.draw(np.random.default_rng(0))

    def run(dialect):
        return asyncio.run(saturate(server.process.pid, server.address, dialect, POOLED, bags, 128))

    before = server.metric("embank_requests_total", rpc="Lookup")
    assert min(run(dialect_of(POOLED))) > 0
    assert server.metric("embank_requests_total", rpc="Lookup") == before + 1 + 128
    with pytest.raises(RuntimeError, match="wrong answer"):
        run(dialect_of(POOLED, lambda ids: ids // 2))


def test_the_soak_tells_one_version_from_the_next(server, store):
    async def run():
        model = Model(store)
        await model.swap(TABLES)
        before = await model.at(model.version)
        async with AsyncClient(server.address) as client:
            await client.tables(min_version=model.version)
            await model.upsert(client)
            lookups = [Lookup() for _ in range(20)]
            replies = [await lookup.send(client, min_version=model.version) for lookup in lookups]
        return list(zip(lookups, replies, strict=True)), before, await model.at(model.version)

    answers, before, after = asyncio.run(run())
    for lookup, reply in answers:
        lookup.check(reply, after)
    with pytest.raises(RuntimeError, match="wrong answer"):
        for lookup, reply in answers:
            lookup.check(reply, before)


@pytest.mark.parametrize(("our_us", "outcome"), [(300, "met"), (1100, "**missed**")])
def test_a_target_is_held_against_the_same_mode_and_a_loss_is_drawn(
    tmp_path, capsys, our_us, outcome
):
    cpu_us = {("stream", "embank"): our_us, ("stream", "triton"): 1000, ("unary", "triton"): 900}
    turns = {Case("history", "uniform", *key): [Turn(us, 1, 1, 1, 1)] for key, us in cpu_us.items()}
    Results("a machine", {}, turns).save(tmp_path / "compare.json")
    report.print_summary(Results.load(tmp_path / "compare.json"))
    assert f"stream | 2x less CPU | {1000 / our_us:.2f}" in (printed := capsys.readouterr().out)
    assert printed.rstrip().endswith(f"| {outcome} |")
    chart.draw(tmp_path / "compare.json", tmp_path / "compare.svg")
    assert (chart.LOSS_COLOUR in (tmp_path / "compare.svg").read_text()) == (our_us > 1000)

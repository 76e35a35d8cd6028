import asyncio

import numpy as np
import pytest

from embank import AsyncClient, Bag, Feature, InvalidRequest, NotFound
from tests.server.rpc.model import ABSENT, TABLES, expected
from tests.server.rpc.scores import assert_same_scores, expected_scores, random_score


@pytest.mark.parametrize("seed", range(2))
def test_scores_follow_the_contract(client, seed):
    rng = np.random.default_rng(seed)
    for _ in range(100):
        table, candidates, options = random_score(rng)
        every = client.score(table, candidates, **options | {"top_k": None})
        best = client.score(table, candidates, **options)
        lacked = sum(id not in TABLES[table].rows for bag in candidates for id in bag)
        assert every.missing_counts["candidates"] == best.missing_counts["candidates"] == lacked
        assert len(every.ids) == len(best.values) == len(candidates)
        for n, (ids, values) in enumerate(expected_scores(table, candidates, options)):
            assert every.ids[n].tolist() == ids
            np.testing.assert_allclose(every.values[n], values, rtol=1e-5, atol=1e-4)
            order = np.arange(len(ids))
            if options["top_k"]:
                sign = 1 if options["metric"] == "l2" else -1
                order = np.argsort(sign * every.values[n], kind="stable")[: options["top_k"]]
            assert best.ids[n].tolist() == every.ids[n][order].tolist()
            assert best.values[n].tobytes() == every.values[n][order].tobytes()


def test_scores_on_a_stream_are_batched_and_do_not_depend_on_their_batch(server, client):
    async def together(requests):
        async with AsyncClient(server.address, stream=True, connections=1) as streaming:
            calls = [streaming.score(*each[:2], **each[2]) for each in requests]
            return await asyncio.gather(*calls, return_exceptions=True)

    rng = np.random.default_rng(2)
    rebatched = server.metric("embank_stage_seconds_count", stage="rebatch")
    counted = server.metric("embank_requests_total", rpc="Score", code="OK")
    for seed in range(20):
        requests = [random_score(rng, np.random.default_rng(seed)) for _ in range(5)]
        table, _, options = requests[0]
        bad = table, [1], options | {"query": np.full(TABLES[table].values.shape[1], np.nan)}
        refusal, *merged = asyncio.run(together([bad, *requests]))
        assert "value 0 of query 0 is nan" in str(refusal)
        for (table, candidates, options), scores in zip(requests, merged, strict=True):
            assert_same_scores(scores, client.score(table, candidates, **options))
    assert server.metric("embank_stage_seconds_count", stage="rebatch") >= rebatched + 15
    assert server.metric("embank_requests_total", rpc="Score", code="OK") == counted + 100


def test_one_query_gives_arrays_and_ties_keep_their_order(client):
    candidates = [9, 3, 7, 1, 3]
    for metric in "dot", "cosine":
        top = client.score("fp32", candidates, query=[0] * 4, metric=metric, top_k=4)
        assert (top.ids.tolist(), top.values.tolist()) == (candidates[:4], [0] * 4)
    assert (top.ids.dtype, top.values.dtype, top.version) == (np.int64, np.float32, client.version)
    nearest = client.score(
        "uint8", candidates, query=Bag("uint8", [7], "max"), metric="l2", top_k=1
    )
    assert (nearest.ids.tolist(), nearest.values.tolist()) == ([7], [0])
    assert client.score("fp32", [], query=np.ones(4), top_k=3).ids.shape == (0,)


def test_a_query_may_be_pooled_from_another_table(client):
    query = Bag("keyed/uint8", [0, -1, ABSENT[1]], "mean", missing="skip")
    scores = client.score("fp16", [4, 5], query=query)
    feature = Feature("query", query.table, "mean", missing="skip")
    [vector], _, _ = expected(feature, [query.ids], None)
    rows = TABLES["fp16"].rows
    np.testing.assert_allclose(scores.values, [rows[4] @ vector, rows[5] @ vector], atol=1e-5)
    assert scores.missing_counts == {"candidates": 0, "query": 1}


def test_a_score_that_overflows_to_nan_comes_last(client):
    query = Bag("fp32", [1] * 50, weights=[3e38] * 50)
    every = client.score("fp32", range(50), query=query).values
    top = client.score("fp32", range(50), query=query, top_k=50)
    assert np.isnan(every).any() and np.isinf(every).any()
    assert top.ids.tolist() == np.argsort(-every, kind="stable").tolist()


def test_a_heavy_request_is_ranked_too(client):
    candidates = np.random.default_rng(3).integers(50, size=400_000)
    every = client.score("uint8", candidates, query=np.ones(64)).values
    top = client.score("uint8", candidates, query=np.ones(64), top_k=20_000)
    assert np.array_equal(top.ids, candidates[np.argsort(-every, kind="stable")[:20_000]])


@pytest.mark.parametrize(
    ("cause", "candidates", "options"),
    [
        ("table 'fp32' has dim 4", [1], {"query": [1, 2]}),
        ("value 1 of query 1 is -inf", [[1], [2]], {"query": [[0] * 4, [0, -1e300, 0, 0]]}),
        ("query has shape \\[\\]", [1], {"query": 1}),
        ("query must be numbers", [1], {"query": "abcd"}),
        ("one list of ids, but query is a list of 1", [1], {"query": np.ones((1, 4))}),
        ("2 lists of ids, but query is a single", [[1], [2]], {}),
        ("2 lists of ids, but query is a list of 1", [[1], [2]], {"query": Bag("fp32", [[1]])}),
        ("a weight for each id", [1], {"query": Bag("fp32", [1, 2], weights=[1])}),
        ("pool is 'jagged'", [1], {"query": Bag("fp32", [1], "jagged")}),
        ("table is ''", [1], {"query": Bag("", [1])}),
        ("metric is 'cos'", [1], {"metric": "cos"}),
        ("candidates must be integers", [1.5], {}),
        ("wrong type", [1], {"top_k": [1]}),
        *((f"top_k is {bad}", [1], {"top_k": bad}) for bad in (0, -1, 1.0, True, 2**32)),
    ],
)
def test_bad_arguments_are_named(client, cause, candidates, options):
    with pytest.raises(InvalidRequest, match=cause):
        client.score("fp32", candidates, **{"query": np.ones(4)} | options)


def test_a_missing_candidate_is_named(client):
    with pytest.raises(NotFound, match="'search': no table 'nowhere'"):
        client.search("nowhere", query=[1.0], top_k=1)
    with pytest.raises(NotFound, match=r"'candidates'.* -7\b"):
        client.score("keyed/uint8", [0, -7], query=np.ones(3))
    with pytest.raises(InvalidRequest, match=r"'candidates'.* has integer ids"):
        client.score("keyed/uint8", [0, "heat"], query=np.ones(3))

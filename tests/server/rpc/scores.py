"""Random calls of `score` on the model's tables, and what the contract says that they return."""

import numpy as np

from embank import Bag, Feature
from tests.server.rpc.model import ABSENT, POOLED, TABLES, expected


def random_score(rng, schema_rng=None):
    """The table, the candidates and the options. Equal `schema_rng`s give the same schema."""

    def pick(*choices):
        return choices[(schema_rng or rng).integers(len(choices))]

    def policy(table):
        missing = pick("error", "zero", "skip", "fallback")
        fallback_id = TABLES[table].ids[2] if missing == "fallback" else None
        return {"missing": missing, "fallback_id": fallback_id}

    def bags(table, missing, longest):
        ids = TABLES[table].ids + ABSENT * 4 * (missing != "error")
        sizes = rng.integers(longest, size=count)
        return [[ids[i] for i in rng.integers(len(ids), size=n)] for n in sizes]

    table, count = pick(*TABLES), rng.integers(1, 4)
    dim = TABLES[table].values.shape[1]
    options = {"metric": pick("dot", "cosine", "l2"), "top_k": pick(None, 1, 7, 99)} | policy(table)
    query = rng.standard_normal((count, dim), np.float32)
    if pool := pick(None, None, *POOLED):
        source = pick(*(name for name, each in TABLES.items() if each.values.shape[1] == dim))
        own = policy(source) | {"padding_id": pick(None, ABSENT[0])}
        ids = bags(source, own["missing"], 6)
        if pool != "max" and pick(False, True):
            own["weights"] = [rng.standard_normal(len(bag), np.float32) for bag in ids]
        query = Bag(source, ids, pool, **own)
    return table, bags(table, options["missing"], 60), options | {"query": query}


def expected_scores(table, candidates, options):
    """For each query, the candidates that are kept and their scores in float64, without `top_k`."""
    queries, metric = options["query"], options["metric"]
    if isinstance(bag := queries, Bag):
        own = {name: getattr(bag, name) for name in ("missing", "fallback_id", "padding_id")}
        feature = Feature("query", bag.table, bag.pool, weighted=bag.weights is not None, **own)
        queries = expected(feature, bag.ids, bag.weights)[0]
    own = {name: options[name] for name in ("missing", "fallback_id")}
    for ids, query in zip(candidates, np.float64(queries), strict=True):
        rows = expected(Feature(table, table, "jagged", **own), [ids], None)[0]
        values = np.linalg.norm(rows - query, axis=1) if metric == "l2" else rows @ query
        if metric == "cosine":
            values /= np.maximum(np.linalg.norm(rows, axis=1) * np.linalg.norm(query), 1e-300)
        yield [id for id in ids if own["missing"] != "skip" or id in TABLES[table].rows], values


def assert_same_scores(ours, theirs):
    assert ours.missing_counts == theirs.missing_counts
    for one, other in zip([*ours.ids, *ours.values], [*theirs.ids, *theirs.values], strict=True):
        assert one.tobytes() == other.tobytes()

"""What a search must return: the result of `score` over all ids, in ascending order."""

import numpy as np

METRICS = "dot", "cosine", "l2"


def assert_exact(reader, table, ids, query, top_k, exclude=None, searcher=None, **options):
    """`ids` are all that the table may have, and that `within` has. `query` is a list of some."""
    found = (searcher or reader).search(table, query=query, top_k=top_k, exclude=exclude, **options)
    exclude = [[]] * len(found.ids) if exclude is None else exclude
    candidates = [np.setdiff1d(np.asarray(ids, np.int64), own) for own in exclude]
    options = {k: v for k, v in options.items() if k != "within"} | {"version": found.version}
    scored = reader.score(table, candidates, query=query, top_k=top_k, missing="skip", **options)
    assert [each.tolist() for each in found.ids] == [each.tolist() for each in scored.ids]
    assert [each.tobytes() for each in found.values] == [each.tobytes() for each in scored.values]
    assert found.missing_counts == {"candidates": 0, "query": scored.missing_counts["query"]}
    return found


def awkward_rows(rng, count, dim, largest=1e30):
    """Rows of every size and offset, with zeros, twins and near twins among them."""
    rows = rng.standard_normal((count, dim)).astype(np.float32)
    kinds = rng.integers(12, size=count)
    rows[kinds == 0] = 0
    rows[kinds == 1] = rows[0]
    rows[kinds == 2] = rows[1] + 1e-6 * rows[kinds == 2]
    rows[kinds == 3] += 100
    sizes = 10 ** rng.uniform(-40, np.log10(largest), ((kinds == 4).sum(), 1))
    rows[kinds == 4] *= sizes.astype(np.float32)
    return rows


def awkward_queries(rng, rows):
    dim = rows.shape[1]
    queries = rng.standard_normal((6, dim)) * [[1], [1], [0], [1e-30], [1e30], [1e-3]]
    queries[1, 0] = 1000  # The others round to nothing beside it.
    return np.concatenate([queries, rows[:2], -rows[:1]]).astype(np.float32)

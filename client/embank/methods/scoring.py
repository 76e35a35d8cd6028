"""The calls that score candidates and search a table, and what they take and return."""

from collections.abc import Set
from dataclasses import KW_ONLY, dataclass
from functools import lru_cache
from itertools import pairwise
from typing import Any, Literal, NamedTuple, Unpack

import numpy as np
from numpy.typing import NDArray

from embank.errors import InvalidRequest
from embank.inputs.arrays import as_array, as_values
from embank.inputs.batches import narrowed
from embank.inputs.features import Feature, Missing
from embank.inputs.ids import Hashed, ids_and_strings
from embank.inputs.options import choose, unsigned
from embank.methods.table_calls import versions_to_read
from embank.protobuf.fields import field_numbers, tensor_header
from embank.transport.calls import Call, CallOptions, Session
from embank.v1 import lookup_pb2 as pb

Metric = Literal["dot", "cosine", "l2"]

_METRICS = {"dot": pb.METRIC_DOT, "cosine": pb.METRIC_COSINE, "l2": pb.METRIC_L2}
_POOLS = dict.fromkeys(["sum", "mean", "max"])
_IDS, _LENGTHS, _WEIGHTS, _QUERIES = field_numbers(
    pb.LookupRequest, "ids", "lengths", "weights", "queries"
)
_INT64, _FLOAT32 = np.dtype(np.int64), np.dtype(np.float32)
_NO_IDS = np.empty(0, _INT64)
_tensor_header = lru_cache(maxsize=1024)(tensor_header)


@dataclass(frozen=True, eq=False)
class Bag:
    """A query that the server pools from rows. Its options are those of `Feature`.

    Attributes:
        table: Any table with the dim of the candidates.
        ids: The ids to pool, or a list of them for each query.
        pool: "sum", "mean" or "max".
        weights: One for each id, nested as `ids` is.
    """

    table: str
    ids: Any
    pool: Literal["sum", "mean", "max"] = "sum"
    _: KW_ONLY
    weights: Any = None
    missing: Missing = "error"
    fallback_id: int | str | None = None
    padding_id: int | str | None = None


@dataclass(frozen=True, eq=False)
class Scores:
    """Candidates and their scores. For several queries, both are lists with an array for each.

    Attributes:
        ids: int64. With `top_k` the best come first; otherwise they are in the order given.
        values: fp32, one for each id.
        version: The one version of the store that every row was read from.
        missing_counts: How many ids of the "candidates" and of the "query" their tables lack.
    """

    ids: Any
    values: Any
    version: int
    missing_counts: dict[str, int]


def score(
    self: Session,
    table: str,
    candidates: Any,
    *,
    query: Any,
    metric: Metric = "dot",
    top_k: int | None = None,
    missing: Missing = "error",
    fallback_id: int | str | None = None,
    version: int | None = None,
    min_version: int | None = None,
    **options: Unpack[CallOptions],
) -> Call[Scores]:
    """Compares the rows of `candidates` with a query on the server, and returns only the scores.

    Args:
        candidates: Ids, or a list of them for each query.
        query: A vector [dim], an array [queries, dim] or a `Bag`.
        metric: "dot", "cosine" or "l2", the Euclidean distance, of which the least is best.
        top_k: Return only this many, the best first and ties in the order of `candidates`.
        missing: What a candidate that the table lacks stands for. "skip" leaves it out.
    """
    first = _First(pb.OUTPUT_SCORES, table, metric, top_k, missing, fallback_id)
    versions = versions_to_read(self, version, min_version)
    return _call(self, first, candidates, _Queries(query), versions, options)


def search(
    self: Session,
    table: str,
    *,
    query: Any,
    top_k: int,
    metric: Metric = "dot",
    exclude: Any = None,
    within: str | None = None,
    version: int | None = None,
    min_version: int | None = None,
    **options: Unpack[CallOptions],
) -> Call[Scores]:
    """Finds the best rows of a whole table, exactly as `score` would over all of its ids.

    Args:
        query: A vector [dim], an array [queries, dim] or a `Bag`.
        top_k: How many, up to 10,000. The best come first, and of ties the lowest id.
        metric: "dot", "cosine" or "l2", the Euclidean distance, of which the least is best.
        exclude: A list or set of ids never to return, or one for each query. For string ids,
            give the strings, or `Hashed(ids)` for the ids of an earlier result.
        within: Return only ids that this table has too.
    """
    queries = _Queries(query)
    if exclude is None:
        exclude = _NO_IDS if queries.is_single else [_NO_IDS] * queries.count
    elif isinstance(exclude, Set):  # Their order does not matter, unlike that of candidates.
        exclude = list(exclude)
    elif not queries.is_single and isinstance(exclude, list | tuple):
        exclude = [list(each) if isinstance(each, Set) else each for each in exclude]
    within = "" if within is None else _named(within, "within")
    first = _First(pb.OUTPUT_SEARCH, table, metric, top_k, within=within)
    versions = versions_to_read(self, version, min_version)
    return _call(self, first, exclude, queries, versions, options)


class _First(NamedTuple):
    """The options of a request's first feature."""

    output: Any
    table: str
    metric: str
    top_k: int | None
    missing: Missing = "error"
    fallback_id: int | str | None = None
    within: str = ""


class _Queries:
    """Vectors, or the bags of a second feature."""

    def __init__(self, query: Any) -> None:
        self.feature, self.floats, self.given, self.has_strings = None, None, None, False
        if isinstance(query, Bag):
            self.feature = (
                *(query.table, query.pool, query.weights is not None),
                *(query.missing, query.fallback_id, query.padding_id),
            )
            self.bags, self.has_strings = _bags_of_ids(query.ids, "the ids of the query")
            self.count, self.is_single = len(self.bags), not _is_nested(query.ids)
            self.given = query.ids, query.fallback_id
            if query.weights is not None:
                self.floats = _WEIGHTS, _weights(query.weights, self.bags)
            return
        self.bags, vectors = [], as_values(query, "query")
        if not 1 <= vectors.ndim <= 2:
            raise InvalidRequest(f"query has shape {list(vectors.shape)}; use [dim] or [n, dim]")
        self.is_single = vectors.ndim == 1
        self.count = 1 if self.is_single else len(vectors)
        self.floats = _QUERIES, np.ascontiguousarray(vectors, _FLOAT32)


def _call(
    session: Session,
    first: _First,
    given: Any,
    queries: _Queries,
    versions: tuple[int, int],
    options: CallOptions,
) -> Call[Scores]:
    """`given` has the first feature's bags."""
    rpc, what = (
        ("Search", "exclude") if first.output == pb.OUTPUT_SEARCH else ("Score", "candidates")
    )
    bags, strings = _bags_of_ids(given, what, is_one_kind=rpc == "Search")
    if not queries.count and not _is_nested(given) and not len(bags[0]):
        bags = []
    else:
        _check_counts(what, len(bags), not _is_nested(given), queries)
    try:
        head = _head(*first, len(bags), versions, queries.feature, (strings, queries.has_strings))
    except TypeError as error:  # An option that cannot be hashed.
        raise InvalidRequest(f"an option has the wrong type: {error}") from None
    sizes = [len(each) for each in (*bags, *queries.bags)]
    parts: list[Any] = [head, _tensor_header(_LENGTHS, _INT64, 8 * len(sizes))]
    ids, size_bytes = narrowed([*bags, *queries.bags], 8 * sum(sizes))
    id_dtype = ids[0].dtype if ids else _INT64
    parts += np.array(sizes, _INT64), _tensor_header(_IDS, id_dtype, size_bytes), *ids
    if floats := queries.floats:
        parts += _tensor_header(floats[0], _FLOAT32, floats[1].nbytes), floats[1]

    def decode(message: memoryview) -> Scores:
        scores = _read_scores(message, bags, queries.is_single)
        session._saw(scores.version)
        return scores

    given = given, first.fallback_id, queries.given
    return Call(session, rpc, b"".join(parts), decode, options, given)


def _is_nested(ids: Any) -> bool:
    if isinstance(ids, Hashed):
        return _is_nested(ids.ids)
    if isinstance(ids, list | tuple):
        return bool(ids) and (
            isinstance(ids[0], list | tuple | range | Hashed) or np.ndim(ids[0]) > 0
        )
    return getattr(ids, "ndim", 1) > 1


def _bags_of_ids(
    ids: Any, what: str, is_one_kind: bool = False
) -> tuple[list[NDArray[np.int64]], bool]:
    """And whether any of the ids is a string."""
    if isinstance(ids, Hashed):
        return _bags_of_ids(ids.ids, what)[0], True
    bags = [ids]
    if _is_nested(ids):
        bags = list(ids if isinstance(ids, list | tuple) else as_array(ids, what))
    found = [ids_and_strings(each, what) for each in bags]
    has_strings = any(strings is not None and strings.any() for _, strings in found)
    if is_one_kind and has_strings and any(len(n) and (s is None or not s.all()) for n, s in found):
        raise InvalidRequest(f"{what} mixes strings and integers; a table has one kind of ids")
    return [numbers for numbers, _ in found], has_strings


def _check_counts(what: str, bags: int, is_single: bool, queries: _Queries) -> None:
    if is_single != queries.is_single or bags != queries.count:
        given = "one list of ids" if is_single else f"{bags} lists of ids"
        asked = "a single query" if queries.is_single else f"a list of {queries.count} queries"
        raise InvalidRequest(f"{what} is {given}, but query is {asked}; each needs its own list")


def _weights(weights: Any, bags: list[NDArray[np.int64]]) -> NDArray[np.float32]:
    what = "the weights of the query"
    arrays = [as_values(each, what) for each in (weights if _is_nested(weights) else [weights])]
    if [each.shape for each in arrays] != [each.shape for each in bags]:
        raise InvalidRequest(f"{what} must be nested as its ids are, with a weight for each id")
    return np.concatenate([np.empty(0, _FLOAT32), *arrays], dtype=_FLOAT32, casting="unsafe")


@lru_cache(maxsize=1024, typed=True)
def _head(
    output: Any,
    table: str,
    metric: str,
    top_k: int | None,
    missing: Missing,
    fallback_id: int | str | None,
    within: str,
    queries: int,
    versions: tuple[int, int],
    query: tuple[Any, ...] | None,
    string_ids: tuple[bool, bool],
) -> bytes:
    """A request without its tensors."""
    name = "search" if output == pb.OUTPUT_SEARCH else "candidates"  # For errors to quote.
    encoded = Feature(name, _named(table), missing=missing, fallback_id=fallback_id)._encoded
    if query:
        choose("pool", query[1], _POOLS)
        named = dict(
            zip(("weighted", "missing", "fallback_id", "padding_id"), query[2:], strict=True)
        )
        encoded += Feature("query", _named(query[0]), query[1], **named)._encoded
    schema = pb.Schema.FromString(encoded)
    for feature, has_strings in zip(schema.features, string_ids, strict=False):
        feature.string_ids |= has_strings
    first = schema.features[0]
    first.output, first.metric, first.within = output, choose("metric", metric, _METRICS), within
    if isinstance(top_k, bool):
        raise InvalidRequest(f"top_k is {top_k}; it must be a number of candidates")
    if top_k is not None:
        first.top_k = unsigned("top_k", top_k, lowest=1, bits=32)
    version, min_version = versions
    return pb.LookupRequest(
        schema=schema, batch_size=queries, version=version, min_version=min_version
    ).SerializeToString()


def _named(table: str, what: str = "table") -> str:
    if not table:  # The server would read the table that is named like the feature.
        raise InvalidRequest(f"{what} is {table!r}; it must be the name of a table")
    return table


def _read_scores(message: memoryview, bags: list[NDArray[np.int64]], is_single: bool) -> Scores:
    """Scores are so few bytes that protobuf, for all its copies, beats `read_fields`."""
    reply = pb.LookupResponse.FromString(bytes(message))
    scores = reply.scores
    values: Any = np.frombuffer(bytearray(scores.values.data), _FLOAT32)
    if scores.HasField("ids"):
        ids: Any = np.frombuffer(bytearray(scores.ids.data), _INT64)
    else:
        ids = bags[0].copy() if is_single else np.concatenate([np.empty(0, _INT64), *bags])
    if not is_single:
        ends = np.frombuffer(scores.lengths.data, np.int32).cumsum().tolist()
        cuts = [slice(*bounds) for bounds in pairwise([0, *ends])]
        ids, values = [ids[cut] for cut in cuts], [values[cut] for cut in cuts]
    missing = [*reply.missing_counts[:], 0, 0]
    return Scores(ids, values, reply.version, {"candidates": missing[0], "query": missing[1]})

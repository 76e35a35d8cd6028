"""The calls that read and write tables. Each function becomes a method of both clients."""

import secrets
from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import Any, Literal, Unpack

import numpy as np

from embank.errors import InvalidRequest
from embank.inputs.arrays import REPLY_DTYPES, as_values
from embank.inputs.batches import Batch, Buffers, Matrices, flatten, narrowed, string_features
from embank.inputs.features import Feature, Missing, Schema, schema_of
from embank.inputs.ids import Hashed, ids_and_strings, ids_of_one_kind
from embank.inputs.options import choose, unsigned
from embank.names.aliases import other_names
from embank.protobuf.fields import field_numbers, integer_field, tensor_header
from embank.protobuf.wire import encode_tensor
from embank.results.replies import Erasure, Reply, TableInfo, table_info
from embank.transport.calls import Call, CallOptions, Session
from embank.v1 import table_pb2 as pb
from embank.v1.lookup_pb2 import LookupRequest
from embank.v1.tensor_pb2 import Tensor

Rounding = Literal["nearest", "stochastic"]
STOCHASTIC = {"nearest": False, "stochastic": True}

_IDS, _LENGTHS, _WEIGHTS, _SEED = field_numbers(
    LookupRequest, "ids", "lengths", "weights", "rounding_seed"
)
_tensor_header = lru_cache(maxsize=1024)(tensor_header)


def lookup(
    self: Session,
    features: Sequence[Feature],
    inputs: Any,
    *,
    weights: Mapping[str, Any] | None = None,
    dtype: str = "fp32",
    rounding: Rounding = "nearest",
    seed: int | None = None,
    version: int | None = None,
    min_version: int | None = None,
    report_missing: bool = False,
    **options: Unpack[CallOptions],
) -> Call[Reply]:
    """Looks up every feature of one ranking request, at one version of the store.

    Args:
        inputs: A dict from each feature's name to its bags of ids, a `Batch` or a
            KeyedJaggedTensor. Bags are a list of lists, an array or tensor [bags, ids], or a
            JaggedTensor. A KeyedJaggedTensor may have other keys too, in any order; a shared
            feature needs a stride of 1 in it, and an unweighted one weights of 1.
        weights: With a dict, the bags of weights of each weighted feature.
        dtype: Of the reply: "fp32", "fp16" or "bf16"; or "fp8_e4m3", "fp8_e5m2" or "uint8", which
            make each output a `Quantized`.
        rounding: To 8 bits. "stochastic" draws a `seed` unless it is given one.
        version: Read exactly this version.
        min_version: Read this version or a later one, waiting for it up to the deadline.
        report_missing: Have the reply's `missing_ids` filled.
    """
    known, schema = self._last_schema
    if schema is None or features != known:
        schema = schema_of(features)
        if type(features) is list:  # Only a list compares equal to the copy.
            self._last_schema = features.copy(), schema
    if report_missing:
        schema = schema.reporting_missing
    versions = versions_to_read(self, version, min_version)
    if rounding != "nearest" or seed is not None:
        seed = _rounding_seed(rounding, seed)

    def decode(message: memoryview) -> Reply:
        reply: Reply = self._read_reply(schema, message, seed)
        self._saw(reply.version)
        return reply

    request = encode_lookup(schema, flatten(schema, inputs, weights), dtype, versions, seed)
    return Call(self, "Lookup", request, decode, options, (inputs, features))


def _rounding_seed(rounding: Rounding, seed: int | None) -> int:
    if not choose("rounding", rounding, STOCHASTIC):
        raise InvalidRequest(f"seed {seed} applies to stochastic rounding only")
    return secrets.randbits(64) if seed is None else unsigned("seed", seed)


def versions_to_read(
    session: Session, version: int | None, min_version: int | None
) -> tuple[int, int]:
    """A request's `version` and `min_version`. An old version must have the client's erasures."""
    if version is None:
        return 0, _floor(session, min_version)
    if min_version is not None:
        raise InvalidRequest("give version or min_version, not both")
    exact = unsigned("version", version, lowest=1)
    return exact, session._erased_at if session._erased_at > exact else 0


def encode_lookup(
    schema: Schema,
    buffers: Buffers | Matrices,
    dtype: str,
    versions: tuple[int, int] = (0, 0),
    seed: int | None = None,
) -> bytes:
    """A LookupRequest, with `versions` as its version and min_version."""
    lengths = buffers.lengths
    if isinstance(buffers, Buffers) and buffers.strings is not None:
        schema = schema.with_string_ids(string_features(schema, buffers))
    parts: list[Any] = [
        _head(schema, choose("dtype", dtype, REPLY_DTYPES), versions, lengths.dtype, len(lengths)),
        lengths,
    ]
    if isinstance(buffers, Matrices):
        ids, size_bytes = narrowed(buffers.ids, buffers.size_bytes)
    else:
        ids, size_bytes = narrowed([buffers.ids], buffers.ids.nbytes)
    parts += _tensor_header(_IDS, ids[0].dtype, size_bytes), *ids
    if isinstance(buffers, Buffers) and (weights := buffers.weights) is not None:
        parts += _tensor_header(_WEIGHTS, weights.dtype, weights.nbytes), weights
    if seed is not None:
        parts.append(integer_field(_SEED, seed))
    return b"".join(parts)


@lru_cache(maxsize=1024)
def _head(
    schema: Schema, dtype: Any, versions: tuple[int, int], lengths_dtype: np.dtype[Any], bags: int
) -> bytes:
    """A request up to the elements of its lengths."""
    version, min_version = versions
    numbers = LookupRequest(
        batch_size=schema.batch_size(bags), dtype=dtype, version=version, min_version=min_version
    )
    header = tensor_header(_LENGTHS, lengths_dtype, bags * lengths_dtype.itemsize)
    return schema.field + numbers.SerializeToString() + header


def rows(
    self: Session,
    table: str,
    ids: Any,
    *,
    missing: Missing = "error",
    fallback_id: int | str | None = None,
    dtype: str = "fp32",
    rounding: Rounding = "nearest",
    seed: int | None = None,
    version: int | None = None,
    min_version: int | None = None,
    **options: Unpack[CallOptions],
) -> Call[Any]:
    """The rows of `ids`: [len(ids), dim]. The options are those of `Feature` and `lookup`."""
    feature = Feature(table, output="jagged", missing=missing, fallback_id=fallback_id)
    numbers, strings = ids_and_strings(ids, "ids")
    batch = Batch(
        Hashed(numbers) if strings is not None and strings.any() else numbers, [len(numbers)]
    )
    whole = lookup(
        self,
        [feature],
        batch,
        dtype=dtype,
        rounding=rounding,
        seed=seed,
        version=version,
        min_version=min_version,
    )

    def decode(message: memoryview) -> Any:
        return whole.decode(message)[table]

    return Call(self, whole.rpc, whole.request, decode, options, (ids, feature))


def tables(
    self: Session,
    *,
    min_version: int | None = None,
    sample_ids: int = 0,
    **options: Unpack[CallOptions],
) -> Call[dict[str, TableInfo]]:
    """The tables being served, by name, with up to `sample_ids` ids of each keyed one.

    A table is also there under each name that an alias gives it. Its `name` is the real one.
    """
    request = pb.ListTablesRequest(
        min_version=_floor(self, min_version),
        sample_ids=unsigned("sample_ids", sample_ids, bits=32),
    )

    def decode(message: memoryview) -> dict[str, TableInfo]:
        response = pb.ListTablesResponse.FromString(bytes(message))
        self._saw(response.version)
        found = {table.name: table_info(table) for table in response.tables}
        others = sorted(other_names(response.aliases, found).items())
        return found | {name: found[real] for name, real in others}

    return Call(self, "ListTables", request.SerializeToString(), decode, options)


def upsert(
    self: Session,
    rows: Mapping[str, tuple[Any, Any]] | None = None,
    *,
    delete: Mapping[str, Any] | None = None,
    if_generation: Mapping[str, int] | None = None,
    source: tuple[str, int] | None = None,
    metadata: Mapping[str, str] | None = None,
    **options: Unpack[CallOptions],
) -> Call[int]:
    """Writes and deletes rows in one durable commit, and returns its version.

    Args:
        rows: For each table, ids [n] and their vectors [n, dim]. The ids must be of the table's
            kind: integers, or else strings or `Hashed`.
        delete: For each keyed table, the ids to remove.
        if_generation: Write nothing unless each of these tables has this generation.
        source: The name of a stream of events, and the offset in it that the rows reach. Nothing is
            written unless it is higher than the last, so this call is safe to repeat.
        metadata: Kept with the commit.
    """
    given = {"rows": rows, "delete": delete, "if_generation": if_generation}
    for option, value in given.items():
        if not isinstance(value, Mapping | None):
            raise InvalidRequest(f"{option} must be a dict with the names of tables as its keys")
    rows, delete, if_generation = rows or {}, delete or {}, if_generation or {}
    for name in if_generation.keys() - rows.keys() - delete.keys():
        raise InvalidRequest(
            f"if_generation names table {name!r}, which the upsert does not change"
        )
    request = pb.UpsertRequest(metadata=_checked_metadata(metadata))
    if source is not None:
        if not (
            isinstance(source, tuple | list) and len(source) == 2 and isinstance(source[0], str)
        ):
            raise InvalidRequest(f"source must be a pair of (name, offset), not {source!r:.60}")
        request.source.name, request.source.offset = source[0], unsigned("offset", source[1])
    for name in dict.fromkeys([*rows, *delete]):
        table, kinds = request.tables.add(table=name), set()
        if name in rows:
            if not isinstance(rows[name], tuple | list) or len(rows[name]) != 2:
                raise InvalidRequest(f"the rows of table {name!r} must be a pair: (ids, vectors)")
            kinds |= _set_ids(table.ids, rows[name][0], f"the ids of table {name!r}")
            vectors = as_values(rows[name][1], f"the vectors of table {name!r}")
            table.vectors.CopyFrom(encode_tensor(vectors))
        if name in delete:
            what = f"the ids to delete from table {name!r}"
            kinds |= _set_ids(table.delete_ids, delete[name], what)
        if len(kinds) > 1:
            raise InvalidRequest(
                f"the ids to write to and delete from {name!r} mix strings and integers"
            )
        table.string_ids = True in kinds
        if name in if_generation:
            table.if_generation = unsigned("if_generation", if_generation[name])

    def decode(message: memoryview) -> int:
        return self._saw(pb.UpsertResponse.FromString(bytes(message)).version)

    call = Call(self, "Upsert", request.SerializeToString(), decode, options)
    call.is_repeatable = source is not None
    return call


def sources(self: Session, **options: Unpack[CallOptions]) -> Call[dict[str, int]]:
    """The last offset that this caller has upserted from each source."""

    def decode(message: memoryview) -> dict[str, int]:
        response = pb.ListSourcesResponse.FromString(bytes(message))
        self._saw(response.version)
        return {each.name: each.offset for each in response.sources}

    call = Call(self, "ListSources", b"", decode, options)
    call.is_repeatable = True
    return call


def _set_ids(tensor: Tensor, ids: Any, what: str) -> set[bool]:
    """Returns whether they are strings, or nothing if there are none."""
    numbers, strings = ids_of_one_kind(ids, what)
    tensor.CopyFrom(encode_tensor(numbers))
    return {strings} if len(numbers) else set()


def erase(
    self: Session,
    tables: str,
    ids: Any,
    *,
    lift: bool = False,
    ahead: bool = False,
    metadata: Mapping[str, str] | None = None,
    **options: Unpack[CallOptions],
) -> Call[Erasure]:
    """Erases ids for good in one durable commit. Returns its version, with the `rows` that it hit.

    From then on they read as missing in every version, and writes of them are dropped.

    Args:
        tables: A glob of table names. It also binds the tables that are imported later.
        ids: Of the tables' kind: integers, or else strings or `Hashed`.
        lift: Instead, let ids that this very glob erased be written again. No old row comes back.
        ahead: Erase even if the glob matches no table yet.
        metadata: Kept with the commit.
    """
    if not isinstance(tables, str):
        raise InvalidRequest(f"tables must be one glob as a string, not {type(tables).__name__}")
    request = pb.EraseRequest(
        tables=tables, lift=lift, ahead=ahead, metadata=_checked_metadata(metadata)
    )
    request.string_ids = True in _set_ids(request.ids, ids, "ids")

    def decode(message: memoryview) -> Erasure:
        response = pb.EraseResponse.FromString(bytes(message))
        with self._lock:
            self._erased_at = max(self._erased_at, response.version)
        return Erasure(self._saw(response.version), response.rows)

    return Call(self, "Erase", request.SerializeToString(), decode, options)


def _checked_metadata(metadata: Mapping[str, str] | None) -> Mapping[str, str] | None:
    if not all(isinstance(text, str) for item in (metadata or {}).items() for text in item):
        raise InvalidRequest("the keys and values of metadata must be strings")
    return metadata


def _floor(session: Session, min_version: int | None) -> int:
    if min_version is None:
        return session._version
    return max(session._version, unsigned("min_version", min_version))

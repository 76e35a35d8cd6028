"""The calls that read and write tables. Each function becomes a method of both clients."""

from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import Any, Unpack

import numpy as np
from numpy.typing import NDArray

from embank.arrays import VALUE_DTYPES, as_values
from embank.batches import Batch, Buffers, Matrices, flatten
from embank.calls import Call, CallOptions, Session
from embank.errors import InvalidRequest
from embank.features import Feature, Missing, Schema, schema_of
from embank.fields import field_numbers, tensor_header
from embank.ids import as_ids
from embank.options import choose, unsigned
from embank.replies import Reply, TableInfo, table_info
from embank.v1 import table_pb2 as pb
from embank.v1.lookup_pb2 import LookupRequest
from embank.wire import encode_tensor

_IDS, _LENGTHS, _WEIGHTS = field_numbers(LookupRequest, "ids", "lengths", "weights")
_tensor_header = lru_cache(maxsize=1024)(tensor_header)


def lookup(
    self: Session,
    features: Sequence[Feature],
    inputs: Any,
    *,
    weights: Mapping[str, Any] | None = None,
    dtype: str = "fp32",
    version: int | None = None,
    min_version: int | None = None,
    report_missing: bool = False,
    **options: Unpack[CallOptions],
) -> Call[Reply]:
    """Looks up every feature of one ranking request, at one version of the store.

    Args:
        inputs: A dict from each feature's name to its bags of ids, a `Batch` or a
            KeyedJaggedTensor. Bags are a list of lists, or an array or tensor [bags, ids].
        weights: With a dict, the bags of weights of each weighted feature.
        dtype: Of the reply: "fp32", "fp16" or "bf16".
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

    def decode(message: memoryview) -> Reply:
        reply = Reply(schema, message)
        self._saw(reply.version)
        return reply

    request = encode_lookup(schema, flatten(schema, inputs, weights), dtype, versions)
    return Call(self, "Lookup", request, decode, options, (inputs, features))


def versions_to_read(
    session: Session, version: int | None, min_version: int | None
) -> tuple[int, int]:
    """A request's `version` and `min_version`."""
    if version is None:
        return 0, _floor(session, min_version)
    if min_version is not None:
        raise InvalidRequest("give version or min_version, not both")
    return unsigned("version", version, lowest=1), 0


def encode_lookup(
    schema: Schema, buffers: Buffers | Matrices, dtype: str, versions: tuple[int, int] = (0, 0)
) -> bytes:
    """A LookupRequest, with `versions` as its version and min_version."""
    lengths = buffers.lengths
    parts: list[Any] = [
        _head(schema, choose("dtype", dtype, VALUE_DTYPES), versions, lengths.dtype, len(lengths)),
        lengths,
    ]
    if isinstance(buffers, Matrices):
        parts += _tensor_header(_IDS, buffers.ids[0].dtype, buffers.size_bytes), *buffers.ids
    else:
        ids, _, weights = buffers
        parts += _tensor_header(_IDS, ids.dtype, ids.nbytes), ids
        if weights is not None:
            parts += _tensor_header(_WEIGHTS, weights.dtype, weights.nbytes), weights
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
    version: int | None = None,
    min_version: int | None = None,
    **options: Unpack[CallOptions],
) -> Call[NDArray[Any]]:
    """The rows of `ids`: [len(ids), dim]. The options are those of `Feature` and `lookup`."""
    feature = Feature(table, output="jagged", missing=missing, fallback_id=fallback_id)
    numbers = as_ids(ids)
    batch = Batch(numbers, [len(numbers)])
    whole = lookup(self, [feature], batch, dtype=dtype, version=version, min_version=min_version)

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
    """The tables being served, by name, with up to `sample_ids` ids of each keyed one."""
    request = pb.ListTablesRequest(
        min_version=_floor(self, min_version),
        sample_ids=unsigned("sample_ids", sample_ids, bits=32),
    )

    def decode(message: memoryview) -> dict[str, TableInfo]:
        response = pb.ListTablesResponse.FromString(bytes(message))
        self._saw(response.version)
        return {table.name: table_info(table) for table in response.tables}

    return Call(self, "ListTables", request.SerializeToString(), decode, options)


def upsert(
    self: Session,
    rows: Mapping[str, tuple[Any, Any]] | None = None,
    *,
    delete: Mapping[str, Any] | None = None,
    if_generation: Mapping[str, int] | None = None,
    metadata: Mapping[str, str] | None = None,
    **options: Unpack[CallOptions],
) -> Call[int]:
    """Writes and deletes rows in one durable commit, and returns its version.

    Args:
        rows: For each table, ids [n] and their vectors [n, dim].
        delete: For each keyed table, the ids to remove.
        if_generation: Write nothing unless each of these tables has this generation.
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
    for name in dict.fromkeys([*rows, *delete]):
        table = request.tables.add(table=name)
        if name in rows:
            if not isinstance(rows[name], tuple | list) or len(rows[name]) != 2:
                raise InvalidRequest(f"the rows of table {name!r} must be a pair: (ids, vectors)")
            ids, vectors = rows[name]
            table.ids.CopyFrom(encode_tensor(as_ids(ids, f"the ids of table {name!r}")))
            vectors = as_values(vectors, f"the vectors of table {name!r}")
            table.vectors.CopyFrom(encode_tensor(vectors))
        if name in delete:
            ids = as_ids(delete[name], f"the ids to delete from table {name!r}")
            table.delete_ids.CopyFrom(encode_tensor(ids))
        if name in if_generation:
            table.if_generation = unsigned("if_generation", if_generation[name])

    def decode(message: memoryview) -> int:
        return self._saw(pb.UpsertResponse.FromString(bytes(message)).version)

    return Call(self, "Upsert", request.SerializeToString(), decode, options)


def erase(
    self: Session,
    tables: str,
    ids: Any,
    *,
    lift: bool = False,
    metadata: Mapping[str, str] | None = None,
    **options: Unpack[CallOptions],
) -> Call[int]:
    """Erases ids for good in one durable commit, and returns its version.

    From then on they read as missing (as zeros in a dense table) in every version, and writes of
    them are dropped.

    Args:
        tables: A glob of table names. It also binds the tables that are imported later.
        lift: Instead, let ids that this very glob erased be written again. No old row comes back.
        metadata: Kept with the commit.
    """
    if not isinstance(tables, str):
        raise InvalidRequest(f"tables must be one glob as a string, not {type(tables).__name__}")
    request = pb.EraseRequest(
        tables=tables,
        ids=encode_tensor(as_ids(ids)),
        lift=lift,
        metadata=_checked_metadata(metadata),
    )

    def decode(message: memoryview) -> int:
        return self._saw(pb.EraseResponse.FromString(bytes(message)).version)

    return Call(self, "Erase", request.SerializeToString(), decode, options)


def _checked_metadata(metadata: Mapping[str, str] | None) -> Mapping[str, str] | None:
    if not all(isinstance(text, str) for item in (metadata or {}).items() for text in item):
        raise InvalidRequest("the keys and values of metadata must be strings")
    return metadata


def _floor(session: Session, min_version: int | None) -> int:
    if min_version is None:
        return session._version
    return max(session._version, unsigned("min_version", min_version))

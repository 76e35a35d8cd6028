"""A lookup as the router reads it: by the step's own decoder and checks, and without a copy."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from embank_kernels.cpu.entry import Address, EntryPoint
from embank_kernels.cpu.memory import load_int32
from embank_server.engine.tables.addressing import Matrix, Vector
from embank_server.limits import Limits
from embank_server.lookup import features as fs
from embank_server.lookup import workspace as ws
from embank_server.lookup.errors import Bags, bad_queries, explain
from embank_server.lookup.plan import Plan
from embank_server.lookup.protobuf.decode import read_request
from embank_server.lookup.rebatch import check_lengths
from embank_server.transport.interface import Bytes

_UINT64 = 2**64 - 1


class Request:
    """One lookup, decoded in place.

    Unless it `is_usual`, protobuf must parse it, and nothing else here is valid.
    """

    tallies: NDArray[np.int64]  # From `check` on: where each feature starts in the buffers.

    def __init__(self, body: Bytes) -> None:
        self.body = memoryview(body)
        self.row = np.zeros(ws.REQUEST_COLUMNS, np.int64)
        self.is_usual: bool = _decode(np.frombuffer(body, np.uint8), len(body), self.row)
        self._columns = columns = self.row.tolist()
        self.batch_size: int = columns[ws.BATCH_SIZE]
        self.dtype: int = columns[ws.DTYPE]
        self.version: int = columns[ws.VERSION] & _UINT64
        self.min_version: int = columns[ws.MIN_VERSION] & _UINT64
        self.wants_times = bool(columns[ws.WANTS_TIMES])
        self.schema_size_bytes: int = columns[ws.SCHEMA_BYTES]
        self.id_count: int = columns[ws.ID_COUNT]

    def schema(self) -> bytes:
        return bytes(self._bytes(ws.SCHEMA, self.schema_size_bytes))

    def check(self, plan: Plan, limits: Limits) -> int:
        """Refuses what a server would refuse before it looks at an id. Returns the most bytes that
        the reply's tensors can have."""
        self.tallies = np.empty((len(plan.features) + 1, ws.WEIGHT + 1), np.int64)
        jagged_bytes = _check(self.row, plan.options, plan.id_bytes, self.tallies, limits.max_ids)
        if (plan.query_dim or self._columns[ws.QUERY_COUNT]) and self.row[ws.STATE] != ws.TOO_MANY:
            queries = self._tensor(ws.QUERIES, "f")
            if refusal := bad_queries(plan, self.batch_size, queries):
                raise refusal
        if jagged_bytes < 0:
            refusal = explain(self.row.tolist(), plan, limits)
            assert refusal is not None
            raise refusal
        return int(plan.fixed_bytes + plan.sample_bytes * self.batch_size + jagged_bytes)

    def bags(self) -> Bags:
        ids, lengths = (self._tensor(at, "i").astype(np.int64) for at in (ws.IDS, ws.LENGTHS))
        return Bags(self.batch_size, ids, lengths, self._tensor(ws.WEIGHTS, "f"))

    def _tensor(self, column: int, kind: str) -> NDArray[Any]:
        count, size = self._columns[column + 1 : column + 3]
        return np.frombuffer(self._bytes(column, count * size), f"{kind}{size or 4}")

    def _bytes(self, column: int, size_bytes: int) -> memoryview:
        start = self._columns[column] - self._columns[ws.BODY] if size_bytes else 0
        return self.body[start : start + size_bytes]


@EntryPoint
def _decode(body: Address, size_bytes: int, request: Vector) -> bool:
    request[ws.BODY], request[ws.BODY_BYTES] = body, size_bytes
    return read_request(request)


@EntryPoint
def _check(
    request: Vector, options: Matrix, id_bytes: Vector, tallies: Matrix, max_ids: int
) -> int:
    """The most bytes of the reply that depend on the ids, or -1 with the cause in the state."""
    for tensor in (ws.IDS, ws.LENGTHS, ws.WEIGHTS):
        if request[tensor + 1] > max_ids:
            request[ws.STATE] = ws.TOO_MANY
            request[ws.DETAIL], request[ws.DETAIL_2] = tensor, request[tensor + 1]
            return -1
    request[ws.STATE] = check_lengths(request, options, tallies, 0)
    if request[ws.STATE] != ws.OK:
        return -1
    size_bytes = 0
    for feature in range(len(options)):
        if id_bytes[feature]:
            longest = options[feature, fs.MAX_LENGTH]
            for bag in range(tallies[feature, ws.BAG], tallies[feature + 1, ws.BAG]):
                length = load_int32(request[ws.LENGTHS] + request[ws.LENGTH_BYTES] * bag)
                size_bytes += id_bytes[feature] * (min(length, longest) if longest else length)
    return size_bytes

"""Writes a flush: as one upsert, or as several if it is too large for one."""

from collections.abc import Callable, Mapping

import numpy as np
from grpc import StatusCode

from embank import EmbankError, InvalidRequest
from embank_server.store.errors import InvalidInput
from embank_server.store.names import check_metadata
from embank_server.training.shard import Changes
from embank_server.training.sharded_tables import ShardedTables

_UNFINISHED = {"flush": "unfinished"}
_ID_BYTES, _VALUE_BYTES = 8, 4


class Flusher:
    """`upsert` is that of a client, or of the store. No upsert has more than `most_bytes` of ids
    and values, or more than a server has been found to take."""

    def __init__(self, upsert: Callable[..., int], prefix: str, most_bytes: int) -> None:
        self._upsert, self._prefix, self._most_bytes = upsert, prefix, most_bytes

    def flush(
        self,
        tables: ShardedTables,
        generations: Mapping[str, int],
        metadata: Mapping[str, str] | None,
    ) -> int:
        """Returns the last version, which alone has the `metadata`."""
        check_metadata(metadata)
        row_bytes = {name: _ID_BYTES + _VALUE_BYTES * s.dim for name, s in tables.shapes.items()}
        waiting = tables.changes()
        while True:
            part, rest = _split(waiting, row_bytes, self._most_bytes)
            is_last = not _size_bytes(rest, row_bytes)
            try:
                version = self._write(
                    tables, part, generations, metadata if is_last else _UNFINISHED
                )
            except EmbankError as error:
                size_bytes = _size_bytes(part, row_bytes)
                if not _is_too_large(error) or size_bytes <= max(row_bytes.values()):
                    raise
                self._most_bytes = size_bytes // 2
                continue
            if is_last:
                return version
            waiting = rest

    def _write(
        self,
        tables: ShardedTables,
        part: Mapping[str, Changes],
        generations: Mapping[str, int],
        metadata: Mapping[str, str] | None,
    ) -> int:
        values = tables.read({name: each.rows for name, each in part.items()})
        rows, delete = {}, {}
        for name, each in part.items():
            rows[self._prefix + name] = tables.to_write(name, each.ids), values[name]
            if len(each.former):
                delete[self._prefix + name] = tables.to_write(name, each.former)
        try:
            return self._upsert(rows, delete=delete, if_generation=generations, metadata=metadata)
        except (InvalidInput, InvalidRequest):
            for name, each in part.items():  # The upsert counts only the rows that it was given.
                if len(bad := each.rows[~np.isfinite(values[name]).all(axis=1)]):
                    raise InvalidInput(
                        f"table {self._prefix + name!r}: the model's row {bad[0]} holds NaN or "
                        "infinity"
                    ) from None
            raise


def _split(
    changes: Mapping[str, Changes], row_bytes: Mapping[str, int], most_bytes: int
) -> tuple[dict[str, Changes], dict[str, Changes]]:
    """The changes that fit, which are at least one, and the rest. Both have every table."""
    part, rest, room = {}, {}, max(most_bytes, *row_bytes.values())
    for name, (rows, ids, former) in changes.items():
        deleted = min(len(former), room // _ID_BYTES)
        room -= deleted * _ID_BYTES
        written = min(len(rows), room // row_bytes[name])
        room -= written * row_bytes[name]
        part[name] = Changes(rows[:written], ids[:written], former[:deleted])
        rest[name] = Changes(rows[written:], ids[written:], former[deleted:])
    return part, rest


def _size_bytes(changes: Mapping[str, Changes], row_bytes: Mapping[str, int]) -> int:
    return sum(
        len(each.rows) * row_bytes[name] + len(each.former) * _ID_BYTES
        for name, each in changes.items()
    )


def _is_too_large(error: EmbankError) -> bool:
    """gRPC's own refusal of a message has no reason."""
    return error.code is StatusCode.RESOURCE_EXHAUSTED and error.reason in ("TOO_LARGE", None)

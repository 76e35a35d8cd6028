"""The ListTables, Upsert, ListSources and Erase RPCs."""

from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any, cast

from embank import Erasure, Hashed
from embank.inputs.ids import as_ids
from embank.names.aliases import named_by
from embank.protobuf.wire import FORMAT_NUMBERS, encode_tensor
from embank.v1 import table_pb2 as pb
from embank_server.access.rights import Rights
from embank_server.engine.engine import Engine
from embank_server.engine.tables.snapshot import Snapshot
from embank_server.errors import Refusal, invalid, quoted, too_large
from embank_server.limits import Limits
from embank_server.rpc.authors import with_author
from embank_server.rpc.calls import Call, outcome
from embank_server.rpc.decoding import VALUE_DTYPES, array, id_vector
from embank_server.rpc.field_count import parsed_bytes
from embank_server.store.erasure.erasing import Asked
from embank_server.store.log.commits import TableEntry
from embank_server.store.log.edits import Edit
from embank_server.store.log.writer import UpsertWriter
from embank_server.store.names import CALLER_KEY
from embank_server.transport.interface import Bytes

_INLINE_BYTES = 1 << 20
_TABLE_INFO_BYTES = 100


class Tables:
    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._thread = ThreadPoolExecutor(1, "embank-tables")
        self._erasing = ThreadPoolExecutor(1, "embank-erasing")  # It waits for the store's lock.

    async def describe(self, call: Call) -> bytes:
        limits, place = call.calls.limits, self._engine.place
        call.charge(parsed_bytes(call.body, pb.ListTablesRequest, limits))
        request = pb.ListTablesRequest.FromString(bytes(call.body))
        if not (snapshot := self._engine.versions.find(0, request.min_version)):
            async with call.waiting("waiters"):
                snapshot = await self._engine.snapshot(0, request.min_version, call.remaining_s())
        rights = call.rights()
        tables = [snapshot.tables[name] for name in rights.visible(snapshot.catalog).shapes]
        keyed = [table for table in tables if table.entry.keyed]
        ids = sum(min(table.rows, request.sample_ids) for table in keyed)
        if ids > limits.max_ids:
            raise too_large("the reply would have {} ids", ids, "max_ids", limits.max_ids)
        call.charge(_TABLE_INFO_BYTES * len(tables))
        if not request.sample_ids:
            return describe_tables(snapshot, 0, rights, place)
        call.reserve_reply(8 * ids)
        return await outcome(
            self._thread.submit(describe_tables, snapshot, request.sample_ids, rights, place)
        )

    async def upsert(self, call: Call) -> bytes:
        """Writes to any table of the store, loaded here or not, so a commit can span shards."""
        writer, limits = self._writer(), call.calls.limits
        call.charge(parsed_bytes(call.body, pb.UpsertRequest, limits))
        decode = partial(_decode_upsert, call.body, call.rights(), limits)
        is_small = len(call.body) <= _INLINE_BYTES
        async with call.waiting("writers"):
            edits, metadata, source = (
                decode() if is_small else await outcome(self._thread.submit(decode))
            )
            written = {name: as_ids(edit.ids) for name, edit in edits.items()}
            reach = partial(self._engine.snapshot, 0, timeout_s=call.remaining_s())
            async with self._engine.room.reserve(written, reach) as reserved:
                job = writer.submit(edits, with_author(metadata, call), source)
                version = reserved.version = await outcome(job)
        self._engine.follower.wake()
        return pb.UpsertResponse(version=version).SerializeToString()

    async def sources(self, call: Call) -> bytes:
        writer, caller = self._writer(), with_author({}, call).get(CALLER_KEY, "")
        call.charge(parsed_bytes(call.body, pb.ListSourcesRequest, call.calls.limits))
        pb.ListSourcesRequest.FromString(bytes(call.body))  # Refuses what is no message.
        call.rights().check_upsert([])
        async with call.waiting("writers"):
            version, offsets = await outcome(self._thread.submit(writer.offsets, caller))
        sources = [pb.Source(name=name, offset=offsets[name]) for name in sorted(offsets)]
        reply = pb.ListSourcesResponse(version=version, sources=sources).SerializeToString()
        call.reserve_reply(len(reply))
        return reply

    async def erase(self, call: Call) -> bytes:
        """Erases from every table of the store that the glob matches, loaded here or not."""
        writer, limits = self._writer(), call.calls.limits
        call.charge(parsed_bytes(call.body, pb.EraseRequest, limits))

        def is_wanted() -> bool:
            return not call.message.is_gone

        def commit() -> Erasure:
            request = pb.EraseRequest.FromString(bytes(call.body))
            call.rights().check_erasure(request.tables)
            ids = id_vector(request.ids, "ids", limits)
            asked = Asked(
                request.tables,
                Hashed(ids) if request.string_ids else ids,
                lift=request.lift,
                ahead=request.ahead,
                metadata=with_author(request.metadata, call),
            )
            return writer.erase(asked, self._engine.versions.newest.held_ids, is_wanted)

        async with call.waiting("writers"):
            version = await outcome(self._erasing.submit(commit))
        self._engine.follower.wake()
        return pb.EraseResponse(version=version, rows=version.rows).SerializeToString()

    def _writer(self) -> UpsertWriter:
        if (writer := self._engine.writer) is None:
            cause = "this server takes no writes; start it with --allow-writes"
            raise Refusal("WRITE_DENIED", cause)
        return writer


def describe_tables(
    snapshot: Snapshot, sample_ids: int, rights: Rights, place: tuple[int, int] = (0, 1)
) -> bytes:
    response = pb.ListTablesResponse(version=snapshot.version, is_filtered=not rights.reads_all)
    if place[1] > 1:
        response.share.index, response.share.count = place
    catalog = rights.visible(snapshot.catalog)
    for name in catalog.shapes:
        table = snapshot.tables[name]
        entry = table.entry
        sample = None
        if entry.keyed and sample_ids:
            sample = encode_tensor(table.sample_ids(sample_ids, snapshot.version))
        response.tables.add(
            **_stored_fields(entry),
            rows=table.rows,
            size_bytes=table.base_bytes + table.update_bytes,
            placement=f"PLACEMENT_{table.base.placement.upper()}",
            sample_ids=sample,
        )
    # Listed too, without a placement, so that a router sends their reads here to learn the cause.
    for entry, *_ in catalog.unloadable.values():
        response.tables.add(**_stored_fields(entry))
    listed = {table.name for table in response.tables}
    for alias, target in catalog.aliases.items():
        if rights.reads_all or named_by(target, listed):
            response.aliases[alias] = target
    response.tables.sort(key=lambda table: table.name)
    return response.SerializeToString()


def _stored_fields(entry: TableEntry) -> dict[str, Any]:
    return {
        "name": entry.name,
        "format": FORMAT_NUMBERS[entry.format.name],
        "dim": entry.dim,
        "keyed": entry.keyed,
        "string_ids": entry.has_string_ids,
        "any_ids": entry.has_string_ids is None,
        "generation": entry.generation,
        "partitions": len(entry.partitions) if len(entry.partitions) > 1 else 0,
    }


def _decode_upsert(
    data: Bytes, rights: Rights, limits: Limits
) -> tuple[dict[str, Edit], dict[str, str], tuple[str, int] | None]:
    request = pb.UpsertRequest.FromString(cast(bytes, data))  # It takes a view too.
    if (tables := len(request.tables)) > limits.max_features:
        raise too_large("the upsert has {} tables", tables, "max_features", limits.max_features)
    rights.check_upsert(table.table for table in request.tables)
    edits, count = {}, 0
    for table in request.tables:
        whose = f"table {quoted(table.table)}"
        if table.table in edits:
            raise invalid(f"{whose} is named twice")
        ids = id_vector(table.ids, f"{whose}: ids", limits)
        has_vectors = table.HasField("vectors")
        vectors = array(table.vectors, f"{whose}: vectors", VALUE_DTYPES) if has_vectors else None
        deleted = id_vector(table.delete_ids, f"{whose}: delete_ids", limits)
        count += len(ids) + len(deleted)
        edits[table.table] = Edit(
            Hashed(ids) if table.string_ids else ids,
            vectors,
            Hashed(deleted) if table.string_ids else deleted,
            table.if_generation if table.HasField("if_generation") else None,
        )
    if count > limits.max_ids:
        raise too_large("the request has {} ids", count, "max_ids", limits.max_ids)
    source = (request.source.name, request.source.offset) if request.HasField("source") else None
    return edits, dict(request.metadata), source

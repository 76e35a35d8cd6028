"""Asks shards for the distinct rows of a lookup, and makes small tables of what they send.

This is for the lookups that no shard can answer a whole feature of. Everything that is done for
each id is compiled.
"""

import random
from collections.abc import Sequence
from typing import Any

import numpy as np

from embank.fields import tensor_header
from embank.v1 import lookup_pb2 as pb
from embank.v1.tensor_pb2 import Tensor
from embank.wire import FORMAT_NAMES
from embank_kernels.cpu.entry import Address, EntryPoint
from embank_kernels.cpu.memory import load_int64
from embank_kernels.formats import FORMATS, RowFormat
from embank_server.engine.tables import addressing
from embank_server.engine.tables.addressing import Matrix, Vector
from embank_server.engine.tables.table import COUNTER_FIELDS
from embank_server.errors import Refusal, quoted
from embank_server.lookup import features as fs
from embank_server.lookup import workspace as ws
from embank_server.lookup.plan import Plan
from embank_server.lookup.protobuf.wire import MALFORMED, SIZED, VARINT, key_of, read_field
from embank_server.lookup.raw_memory import copy, load_unaligned_int64
from embank_server.lookup.shard_check import id_at
from embank_server.router.fan_out import Answer, Question
from embank_server.router.replies import find_field
from embank_server.router.request import Request
from embank_server.router.shards.table_map import NOBODY, TableMap
from embank_server.store.tables.key_index import EMPTY, SLOT_BYTES, home_slot
from embank_server.store.tables.partitions import partition_of

SCRATCH_BYTES_PER_ID = 128

_IDS, _LENGTHS = pb.LookupRequest.IDS_FIELD_NUMBER, pb.LookupRequest.LENGTHS_FIELD_NUMBER
_SEQUENCES, _MISSING_IDS = (
    key_of(pb.LookupResponse, name, SIZED) for name in ("sequences", "missing_ids")
)
_STORED, _DATA = key_of(pb.Sequence, "stored", SIZED), key_of(pb.StoredRows, "data", SIZED)
_FORMAT, _DIM = (key_of(pb.StoredRows, name, VARINT) for name in ("format", "dim"))
_ID_TENSOR, _TENSOR_DATA = key_of(pb.MissingIds, "ids", SIZED), key_of(Tensor, "data", SIZED)
_INT64 = np.dtype(np.int64)

# The columns of `Sources.tables`. The features of a table are a stretch of `Sources.features`.
_PARTITIONS, _KEYED, _OWNERS, _FIRST_FEATURE, _END_FEATURE = range(5)
# The columns of a fetch's `cells`, which has a row for each table of each shard: where the ids that
# it is asked for are, and then the address and the bytes of the rows and missing ids in its reply.
_COUNT, _START, _ROWS, _ROW_BYTES, _ABSENT, _ABSENT_BYTES = range(6)
_CELL_COLUMNS = 6

Shapes = dict[str, tuple[RowFormat, int]]


class Sources:
    """Where the rows of one schema's tables are. It is shared by the requests of that schema."""

    def __init__(self, plan: Plan, tables: TableMap) -> None:
        self.plan, self.shards = plan, tables.shards
        users: dict[str, list[int]] = {}
        for position, feature in enumerate(plan.features):
            users.setdefault(feature.table, []).append(position)
        self.names = list(users)
        self.features = np.array([at for each in users.values() for at in each], np.int64)
        self._owners = _owners(self.names, tables)  # `self.tables` points into them.
        listed, rows, end = [tables.tables[name] for name in users], [], 0
        for table, owners, positions in zip(listed, self._owners, users.values(), strict=True):
            start, end = end, end + len(positions)
            rows.append([len(owners), table.keyed, owners.ctypes.data, start, end])
        self.tables = np.array(rows, np.int64)
        self.strides = np.array([each.format.stride(each.dim) for each in listed], np.int64)

        # A shard's errors name the feature that a single server would name.
        options: dict[str, Any] = {"shared": True, "report_missing": True}
        options |= {"output": pb.OUTPUT_STORED, "missing": pb.MISSING_SKIP}
        features = [
            pb.Feature(name=plan.features[each[0]].name, table=name, **options)
            for name, each in users.items()
        ]
        owned: dict[int, list[int]] = {}
        for table_number, owners in enumerate(self._owners):
            for shard in np.unique(owners[owners != NOBODY]).tolist():
                owned.setdefault(shard, []).append(table_number)
        self.tables_of = {shard: np.array(each, np.int64) for shard, each in owned.items()}
        self.schemas = {
            shard: pb.LookupRequest(
                schema=pb.Schema(features=[features[at] for at in each])
            ).SerializeToString()
            for shard, each in owned.items()
        }


def _owners(names: Sequence[str], tables: TableMap) -> list[Any]:
    """Tables that several shards hold whole are dealt out among those, to spread the load."""
    owners = []
    for number, name in enumerate(names):
        if whole := tables.whole_holders(name):
            owners.append(np.array([tables.shards.index(whole[number % len(whole)])], np.int64))
        else:
            owners.append(tables.owners(name))
    return owners


class Fetch:
    """The rows fetched for one request. After `collect`, it owns what `descriptors` point to."""

    def __init__(self, sources: Sources, request: Request) -> None:
        """`request` has been checked."""
        self._sources = sources
        shards, tables = len(sources.shards), len(sources.tables)
        most = request.id_count + len(sources.features)
        # An index's size seeds its hash, so a caller cannot choose ids that all collide.
        self._spare_slots = 1 + random.randrange(most // tables + 1)
        self._ids = np.empty(most, np.int64)
        self._cells = np.zeros((shards * tables, _CELL_COLUMNS), np.int64)
        self._is_asked = np.zeros(shards, np.int64)
        scratch = np.empty((2, most), np.int64), np.empty(2 * most + self._spare_slots, np.int64)
        self._count, self.size_bytes, lost_table, lost_partition = _deal(
            *(request.row, request.tallies, sources.plan.options, sources.tables, sources.features),
            *(sources.strides, self._spare_slots, scratch[0], scratch[1]),
            *(self._ids, self._cells, self._is_asked),
        )
        if lost_table >= 0:
            table, count = sources.names[lost_table], sources.tables[lost_table, _PARTITIONS]
            where = f"partition {lost_partition} of the {count} of table {quoted(table)}"
            raise Refusal("NOT_SERVING", f"no shard holds {where}; see `serve --partition`")
        self._asked: list[int] = np.flatnonzero(self._is_asked).tolist()

    def questions(self) -> list[Question]:
        sources, questions = self._sources, []
        cells = self._cells.reshape(len(sources.shards), -1, _CELL_COLUMNS)
        for shard in self._asked:
            own = cells[shard]
            ids = self._ids[own.item(0, _START) : own.item(-1, _START) + own.item(-1, _COUNT)]
            lengths = own[:, _COUNT].take(sources.tables_of[shard])
            pieces = [
                sources.schemas[shard],
                *(tensor_header(_IDS, _INT64, ids.nbytes), ids),
                *(tensor_header(_LENGTHS, _INT64, lengths.nbytes), lengths),
            ]
            questions.append(Question(sources.shards[shard], pieces))
        return questions

    def read(self, answers: Sequence[Answer]) -> bytes:
        """Finds the rows in the replies, which must outlive `collect`. Returns a key for the shapes
        that the tables have at the replies' version."""
        self._shapes = np.zeros((len(self._sources.tables), 2), np.int64)
        for shard, (reply, address, _) in zip(self._asked, answers, strict=True):
            tables = self._sources.tables_of[shard]
            if not _read_reply(address, len(reply), shard, tables, self._shapes, self._cells):
                raise _fault(self._sources.shards[shard].address)
        return self._shapes.tobytes()

    def shapes(self) -> Shapes:
        """A table may have been replaced since it was listed."""
        found = dict(zip(self._sources.names, self._shapes.tolist(), strict=True))
        if any(format not in FORMAT_NAMES for format, _ in found.values()):
            raise Refusal("SERVER_FAULT", "a shard has a row format of a later release")
        return {name: (FORMATS[FORMAT_NAMES[format]], dim) for name, (format, dim) in found.items()}

    def collect(self, strides: Any) -> None:
        """Copies the rows, which kernels need aligned, and indexes them by their ids."""
        tables = len(strides)
        self._rows = np.empty(int(self._cells[:, _ROW_BYTES].sum()) // 8 + 1, np.int64)
        self._slots = np.full((2 * self._count + tables * self._spare_slots, 2), EMPTY, np.int64)
        self._counters = np.zeros(COUNTER_FIELDS, np.int64)
        self.descriptors = np.zeros((tables, addressing.DESCRIPTOR_FIELDS), np.int64)
        memory = self._rows, self._slots, self._counters, self.descriptors
        if (shard := _collect(self._ids, self._cells, strides, self._spare_slots, *memory)) >= 0:
            raise _fault(self._sources.shards[shard].address)


def _fault(shard: str) -> Refusal:
    return Refusal("SERVER_FAULT", f"shard {shard} sent other rows than it was asked for")


@EntryPoint
def _deal(
    request: Vector,
    tallies: Matrix,
    options: Matrix,
    tables: Matrix,
    features: Vector,
    strides: Vector,
    spare_slots: int,
    distinct: Matrix,
    seen: Vector,
    ids: Vector,
    cells: Matrix,
    is_asked: Vector,
) -> tuple[int, int, int, int]:
    """Lists the distinct ids by shard, then by table. Returns their number, the bytes of their
    rows, and the table and the partition of one that nobody holds, or -1 twice."""
    count = size_bytes = 0
    for number in range(len(tables)):
        table, first, capacity = tables[number], count, spare_slots
        users = features[table[_FIRST_FEATURE] : table[_END_FEATURE]]
        for user in range(len(users)):
            capacity += 2 * (tallies[users[user] + 1, ws.ID] - tallies[users[user], ws.ID] + 1)
        for slot in range(capacity):
            seen[slot] = EMPTY
        for user in range(len(users)):
            option, end = options[users[user]], tallies[users[user] + 1, ws.ID]
            for at in range(tallies[users[user], ws.ID], end + (option[fs.POLICY] == fs.FALLBACK)):
                id = id_at(request, at) if at < end else option[fs.FALLBACK_ID]
                if at < end and option[fs.PADDING] != 0 and id == option[fs.PADDING_ID]:
                    continue
                slot = home_slot(id, capacity)
                while seen[slot] != EMPTY and distinct[0, seen[slot]] != id:
                    slot = slot + 1 if slot + 1 < capacity else 0
                if seen[slot] == EMPTY:
                    partition = partition_of(id, table[_PARTITIONS], table[_KEYED] != 0)
                    shard = load_int64(table[_OWNERS] + 8 * partition)
                    if shard == NOBODY:
                        return 0, 0, number, partition
                    seen[slot], is_asked[shard] = count, 1
                    distinct[0, count], distinct[1, count] = id, shard * len(tables) + number
                    cells[distinct[1, count], _COUNT] += 1
                    count += 1
        size_bytes += (count - first) * strides[number]
        if count == first:  # A shard still has to say what the table is like at this version.
            shard = NOBODY
            for partition in range(table[_PARTITIONS]):
                shard = load_int64(table[_OWNERS] + 8 * partition) if shard == NOBODY else shard
            if shard == NOBODY:
                return 0, 0, number, 0
            is_asked[shard] = 1

    end = 0
    for cell in range(len(cells)):
        end += cells[cell, _COUNT]
        cells[cell, _START] = end
    for at in range(count - 1, -1, -1):
        cells[distinct[1, at], _START] -= 1
        ids[cells[distinct[1, at], _START]] = distinct[0, at]
    return count, size_bytes, -1, -1


@EntryPoint
def _read_reply(
    reply: int, size_bytes: int, shard: int, own: Vector, shapes: Matrix, cells: Matrix
) -> bool:
    """False unless it has rows and missing ids for each of the shard's `own` tables."""
    at, end, sequences, lists = reply, reply + size_bytes, 0, 0
    while at < end:
        key, size, at = read_field(at, end)
        if key == MALFORMED or (key == _SEQUENCES and sequences == len(own)):
            return False
        if key == _SEQUENCES:
            table, (start, size) = own[sequences], find_field(at - size, size, _STORED)
            format, dim = find_field(start, size, _FORMAT)[1], find_field(start, size, _DIM)[1]
            if shapes[table, 1] and (shapes[table, 0] != format or shapes[table, 1] != dim):
                return False
            shapes[table, 0], shapes[table, 1] = format, dim
            cell = cells[shard * len(shapes) + table]
            cell[_ROWS], cell[_ROW_BYTES] = find_field(start, size, _DATA)
            sequences += 1
        elif key == _MISSING_IDS and lists < len(own):
            cell = cells[shard * len(shapes) + own[lists]]
            start, size = find_field(at - size, size, _ID_TENSOR)
            cell[_ABSENT], cell[_ABSENT_BYTES] = find_field(start, size, _TENSOR_DATA)
            lists += 1
    return sequences == lists == len(own)


@EntryPoint
def _collect(
    ids: Vector,
    cells: Matrix,
    strides: Vector,
    spare_slots: int,
    rows: Address,
    slots: Matrix,
    counters: Address,
    descriptors: Matrix,
) -> int:
    """Returns a shard whose reply does not match its ids, or -1."""
    tables, base, first_slot = len(strides), rows + 0, 0
    for table in range(tables):
        capacity, stride, row = spare_slots, strides[table], 0
        for number in range(table, len(cells), tables):
            capacity += 2 * cells[number, _COUNT]
        index = slots[first_slot : first_slot + capacity]
        for number in range(table, len(cells), tables):
            cell, first_row = cells[number], row
            absent, absent_end = cell[_ABSENT], cell[_ABSENT] + cell[_ABSENT_BYTES]
            for at in range(cell[_START], cell[_START] + cell[_COUNT]):
                if absent + 8 <= absent_end and load_unaligned_int64(absent) == ids[at]:
                    absent += 8
                    continue
                slot = home_slot(ids[at], capacity)
                while index[slot, 1] != EMPTY:
                    slot = slot + 1 if slot + 1 < capacity else 0
                index[slot, 0], index[slot, 1] = ids[at], row
                row += 1
            if absent != absent_end or (row - first_row) * stride != cell[_ROW_BYTES]:
                return number // tables
            copy(base + first_row * stride, cell[_ROWS], cell[_ROW_BYTES])
        fields = descriptors[table]
        fields[addressing.BASE], fields[addressing.BASE_ROWS] = base, row
        fields[addressing.STRIDE], fields[addressing.COUNTERS] = stride, counters
        fields[addressing.KEY_SLOTS] = np.int64(slots.ctypes.data) + first_slot * SLOT_BYTES
        fields[addressing.KEY_CAPACITY] = capacity
        base, first_slot = base + row * stride, first_slot + capacity
    return -1

"""Asks shards for the distinct rows of a lookup, and makes small tables of what they send.

This is for the lookups that no shard can answer a whole feature of. Everything that is done for
each id is compiled.
"""

import random
from collections.abc import Sequence
from typing import Any

import numpy as np

from embank.protobuf.fields import tensor_header
from embank.protobuf.wire import FORMAT_NAMES
from embank.v1 import lookup_pb2 as pb
from embank.v1.tensor_pb2 import Tensor
from embank_kernels.cpu.entry import EntryPoint, subroutine
from embank_kernels.cpu.jit import routine
from embank_kernels.formats import FORMATS
from embank_kernels.records import Record, Span
from embank_server.engine.tables.catalog import Shape
from embank_server.engine.tables.descriptors import Counter, Descriptor
from embank_server.errors import Refusal, quoted
from embank_server.lookup.plan import Plan
from embank_server.lookup.protobuf.wire import MALFORMED, SIZED, VARINT, key_of, read_field
from embank_server.lookup.raw_memory import copy, load_unaligned_int64
from embank_server.lookup.records import Buffer, PlanRecord, Range, Request
from embank_server.lookup.rules import sought_end, sought_id
from embank_server.router.fan_out import Answer, Question
from embank_server.router.replies import find_field
from embank_server.router.shards.table_map import NOBODY, TableMap
from embank_server.store.tables.key_index import EMPTY, home_slot
from embank_server.store.tables.partitions import partition_of

SCRATCH_BYTES_PER_ID = 128

_IDS, _LENGTHS = pb.LookupRequest.IDS_FIELD_NUMBER, pb.LookupRequest.LENGTHS_FIELD_NUMBER
_SEQUENCES, _MISSING_IDS = (
    key_of(pb.LookupResponse, name, SIZED) for name in ("sequences", "missing_ids")
)
_STORED, _DATA = key_of(pb.Sequence, "stored", SIZED), key_of(pb.StoredRows, "data", SIZED)
_FORMAT, _DIM, _DENSE_ROWS = (
    key_of(pb.StoredRows, name, VARINT) for name in ("format", "dim", "dense_rows")
)
_ID_TENSOR, _TENSOR_DATA = key_of(pb.MissingIds, "ids", SIZED), key_of(Tensor, "data", SIZED)
_INT64 = np.dtype(np.int64)
_UNREAD_COUNTERS = Span.zeros(int, len(Counter))


class _Table(Record):
    """One table of a schema."""

    owners: Span[int]  # The shard of each partition, or NOBODY.
    users: Span[int]  # The positions of its features.
    is_keyed: bool
    stride: int  # As it was listed.


class _Cell(Record):
    """One table of one shard."""

    asked: Range  # In `_Dealt.ids`.
    rows: Buffer  # The bytes in its reply, ...
    absent: Buffer  # ... and those of the ids that it lacks.


class _Shape(Record):
    """Of a table at the version that was read."""

    format: int  # On the wire.
    dim: int
    dense_rows: int


class _Sought(Record):
    id: int
    cell: int


class _Slot(Record):
    """As in `key_index.py`."""

    id: int
    row: int


class _Dealt(Record):
    """The distinct ids of a request, dealt out among the shards."""

    tables: Span[_Table]
    cells: Span[_Cell]  # By shard, then by table.
    ids: Span[int]  # In the same order.
    count: int
    size_bytes: int  # Of their rows.
    is_asked: Span[int]  # By shard.
    spare_slots: int  # In each table's index.
    lost_table: int  # Where an id belongs that nobody holds.
    lost_partition: int
    shapes: Span[_Shape]


class _Fetched(Record):
    """The memory of the tables that are made from the replies."""

    rows: Span[int]
    slots: Span[_Slot]
    counters: Span[int]
    descriptors: Span[Descriptor]


class Sources:
    """Where the rows of one schema's tables are. It is shared by the requests of that schema."""

    def __init__(self, plan: Plan, tables: TableMap) -> None:
        self.plan, self.shards = plan, tables.shards
        users: dict[str, list[int]] = {}
        for position, feature in enumerate(plan.schema):
            users.setdefault(feature.table, []).append(position)
        self.names, all_owners = list(users), _owners(list(users), tables)
        listed = {name: each for name in users if (each := tables.listed(name))}
        self._tables = [  # They keep alive what `self.tables` points to.
            _Table(
                owners=Span(owners),
                users=Span.of(int, users[name]),
                is_keyed=listed[name].keyed,
                stride=listed[name].format.stride(listed[name].dim),
            )
            for name, owners in zip(users, all_owners, strict=True)
        ]
        self.tables = Span.of(_Table, self._tables)

        # A shard's errors name the feature that a single server would name.
        options: dict[str, Any] = {"shared": True, "report_missing": True}
        options |= {"output": pb.OUTPUT_STORED, "missing": pb.MISSING_SKIP}
        features = []
        for name, positions in users.items():
            first = min((plan.schema[at] for at in positions), key=lambda it: not it.string_ids)
            options |= {"table": name, "real_table": tables.real_table(name)}
            features.append(pb.Feature(name=first.name, string_ids=first.string_ids, **options))
        owned: dict[int, list[int]] = {}
        for table_number, owners in enumerate(all_owners):
            for shard in np.unique(owners[owners != NOBODY]).tolist():
                owned.setdefault(shard, []).append(table_number)
        self.tables_of = {shard: Span.of(int, each) for shard, each in owned.items()}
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
        most = request.ids.count + len(sources.plan.schema)
        self._dealt = dealt = _Dealt()
        dealt.tables, dealt.shapes = sources.tables, Span.zeros(_Shape, tables)
        dealt.cells, dealt.is_asked = Span.zeros(_Cell, shards * tables), Span.zeros(int, shards)
        dealt.ids = Span.empty(int, most)
        # An index's size seeds its hash, so a caller cannot choose ids that all collide.
        dealt.spare_slots = 1 + random.randrange(most // tables + 1)
        sought, seen = Span.empty(_Sought, most), Span.empty(int, 2 * most + dealt.spare_slots)
        if not _deal(dealt, request, sources.plan, sought, seen):
            table = sources.names[dealt.lost_table]
            count = sources.tables.array["owners"]["length"][dealt.lost_table]
            where = f"partition {dealt.lost_partition} of the {count} of table {quoted(table)}"
            raise Refusal("NOT_SERVING", f"no shard holds {where}; see `serve --partition`")
        self.size_bytes = dealt.size_bytes
        self._asked: list[int] = np.flatnonzero(dealt.is_asked.array).tolist()

    def questions(self) -> list[Question]:
        sources, questions = self._sources, []
        asked = self._dealt.cells.array["asked"].reshape(len(sources.shards), -1)
        starts, ends = asked["start"], asked["end"]
        counts = ends - starts
        for shard in self._asked:
            ids = self._dealt.ids.array[starts.item(shard, 0) : ends.item(shard, -1)]
            lengths = counts[shard].take(sources.tables_of[shard].array)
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
        for shard, answer in zip(self._asked, answers, strict=True):
            reply = Buffer(address=answer.address, count=len(answer.reply))
            if not _read_reply(self._dealt, reply, shard, self._sources.tables_of[shard]):
                raise _fault(self._sources.shards[shard].address)
        return self._dealt.shapes.array.tobytes()

    def shapes(self) -> dict[str, Shape]:
        """A table may have been replaced since it was listed."""
        found = dict(zip(self._sources.names, self._dealt.shapes, strict=True))
        if any(each.format not in FORMAT_NAMES for each in found.values()):
            raise Refusal("SERVER_FAULT", "a shard has a row format of a later release")
        return {
            name: Shape(FORMATS[FORMAT_NAMES[it.format]], it.dim, it.dense_rows)
            for name, it in found.items()
        }

    def collect(self, strides: Span[int]) -> None:
        """Copies the rows, which kernels need aligned, and indexes them by their ids."""
        dealt, tables = self._dealt, len(strides)
        self._fetched = fetched = _Fetched()
        fetched.rows = Span.empty(int, int(dealt.cells.array["rows"]["count"].sum()) // 8 + 1)
        fetched.slots = Span.empty(_Slot, 2 * dealt.count + tables * dealt.spare_slots)
        fetched.counters = _UNREAD_COUNTERS
        self.descriptors = fetched.descriptors = Span.zeros(Descriptor, tables)
        if (shard := _collect(dealt, strides, fetched)) != NOBODY:
            raise _fault(self._sources.shards[shard].address)


def _fault(shard: str) -> Refusal:
    return Refusal("SERVER_FAULT", f"shard {shard} sent other rows than it was asked for")


@EntryPoint
def _deal(
    dealt: _Dealt, request: Request, plan: PlanRecord, sought: Span[_Sought], seen: Span[int]
) -> bool:
    """False if nobody holds an id. `sought` and `seen` are room to work in."""
    for number, table in enumerate(dealt.tables):
        first, capacity, dealt.lost_table = dealt.count, dealt.spare_slots, number
        for position in table.users:
            tally = request.tallies[position]
            capacity += 2 * (sought_end(plan.features[position], tally) - tally.ids.start)
        for slot in range(capacity):
            seen[slot] = EMPTY
        for position in table.users:
            feature, tally = plan.features[position], request.tallies[position]
            for at in range(tally.ids.start, sought_end(feature, tally)):
                id, is_needed = sought_id(request, feature, tally, at)
                slot = int(home_slot(id, capacity))
                while seen[slot] != EMPTY and sought[seen[slot]].id != id:
                    slot = slot + 1 if slot + 1 < capacity else 0
                if is_needed and seen[slot] == EMPTY:
                    seen[slot] = dealt.count
                    if not _assign(dealt, number, id, sought[dealt.count]):
                        return False
        dealt.size_bytes += (dealt.count - first) * table.stride
        if dealt.count == first and not _ask_any_owner(dealt, table):
            return False
    _sort_by_cell(dealt, sought[: dealt.count])
    return True


@subroutine
def _assign(dealt: _Dealt, table_number: int, id: int, sought: _Sought) -> bool:
    table = dealt.tables[table_number]
    dealt.lost_partition = partition_of(id, len(table.owners), table.is_keyed)
    shard = table.owners[dealt.lost_partition]
    if shard == NOBODY:
        return False
    sought.id, sought.cell = id, shard * len(dealt.tables) + table_number
    dealt.is_asked[shard] = 1
    dealt.cells[sought.cell].asked.end += 1
    dealt.count += 1
    return True


@routine
def _ask_any_owner(dealt: _Dealt, table: _Table) -> bool:
    """Even for no ids, a shard has to say what the table is like at this version."""
    for shard in table.owners:
        if shard != NOBODY:
            dealt.is_asked[shard] = 1
            return True
    dealt.lost_partition = 0
    return False


@routine
def _sort_by_cell(dealt: _Dealt, sought: Span[_Sought]) -> None:
    """Until now, the end of each cell's range has been its number of ids."""
    start = 0
    for cell in dealt.cells:
        count, cell.asked.start, cell.asked.end = cell.asked.end, start, start
        start += count
    for each in sought:
        asked = dealt.cells[each.cell].asked
        dealt.ids[asked.end] = each.id
        asked.end += 1


@EntryPoint
def _read_reply(dealt: _Dealt, reply: Buffer, shard: int, own: Span[int]) -> bool:
    """False unless it has rows and missing ids for each of the shard's `own` tables."""
    at, end, sequences, lists = reply.address, reply.address + reply.count, 0, 0
    cells = dealt.cells[shard * len(dealt.tables) :]
    while at < end:
        key, size, at = read_field(at, end)
        if key == MALFORMED or (key == _SEQUENCES and sequences == len(own)):
            return False
        if key == _SEQUENCES:
            shape, rows = dealt.shapes[own[sequences]], cells[own[sequences]].rows
            start, size = find_field(at - size, size, _STORED)
            format, dim = find_field(start, size, _FORMAT)[1], find_field(start, size, _DIM)[1]
            if shape.dim and (shape.format != format or shape.dim != dim):
                return False
            shape.format, shape.dim = format, dim
            shape.dense_rows = find_field(start, size, _DENSE_ROWS)[1]
            rows.address, rows.count = find_field(start, size, _DATA)
            sequences += 1
        elif key == _MISSING_IDS and lists < len(own):
            absent = cells[own[lists]].absent
            start, size = find_field(at - size, size, _ID_TENSOR)
            absent.address, absent.count = find_field(start, size, _TENSOR_DATA)
            lists += 1
    return sequences == lists == len(own)


@EntryPoint
def _collect(dealt: _Dealt, strides: Span[int], fetched: _Fetched) -> int:
    """Returns a shard whose reply does not match its ids, or NOBODY."""
    tables, base, free_slots = len(strides), fetched.rows.address, fetched.slots
    for number, table in enumerate(fetched.descriptors):
        capacity = dealt.spare_slots
        for at in range(number, len(dealt.cells), tables):
            capacity += 2 * (dealt.cells[at].asked.end - dealt.cells[at].asked.start)
        index, free_slots = free_slots[:capacity], free_slots[capacity:]
        for slot in index:
            slot.id = slot.row = EMPTY
        table.base, table.stride, table.counters = base, strides[number], fetched.counters.address
        table.keys.slots, table.keys.capacity = index.address, capacity
        for at in range(number, len(dealt.cells), tables):
            cell = dealt.cells[at]
            if not _add_rows(table, index, cell, dealt.ids[cell.asked.start : cell.asked.end]):
                return at // tables
        base += table.base_rows * table.stride
    return NOBODY


@routine
def _add_rows(table: Descriptor, index: Span[_Slot], cell: _Cell, ids: Span[int]) -> bool:
    first_row = row = table.base_rows
    absent, absent_end = cell.absent.address, cell.absent.address + cell.absent.count
    for id in ids:
        if absent + 8 <= absent_end and load_unaligned_int64(absent) == id:
            absent += 8
            continue
        slot = int(home_slot(id, len(index)))
        while index[slot].row != EMPTY:
            slot = slot + 1 if slot + 1 < len(index) else 0
        index[slot].id, index[slot].row = id, row
        row += 1
    if absent != absent_end or (row - first_row) * table.stride != cell.rows.count:
        return False
    copy(table.base + first_row * table.stride, cell.rows.address, cell.rows.count)
    table.base_rows = row
    return True

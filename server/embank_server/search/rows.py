"""Which rows a scan reads, and the id of each."""

from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import numpy as np

from embank_kernels.cpu.entry import subroutine
from embank_kernels.cpu.memory import load_int64
from embank_kernels.records import Span
from embank_server.engine.devices.device import Region
from embank_server.engine.tables.addressing import find_ids
from embank_server.engine.tables.descriptors import MISSING, Descriptor
from embank_server.engine.tables.table import Int64s, LoadedTable
from embank_server.search.records import Stretch
from embank_server.store.tables.key_index import keys_by_row


class Rows(NamedTuple):
    stretches: Span[Stretch]
    total: int
    listed: Int64s  # The addresses of the last stretch, which is the only one that has a list.
    memory: Any  # What else the stretches point to.


class _Base(NamedTuple):
    stretches: list[Stretch]  # A GPU's base may move, so a base in one piece has no `address` here.
    ids: list[Int64s]


_bases: WeakKeyDictionary[Region, _Base] = WeakKeyDictionary()


def all_rows(table: LoadedTable, base_address: int) -> Rows:
    """Those of the base, and all that have been upserted since."""
    base, (ids, addresses) = _base_of(table), table.written
    own = base.stretches
    if table.mapped is None:
        own = [own[0].copy()]
        own[0].address = base_address
    stretches = Span.of(Stretch, [*own, _listed(ids, addresses, first=table.base_rows)])
    return Rows(stretches, table.base_rows + len(ids), addresses, (base, ids))


def rows_within(table: Descriptor, allowed: LoadedTable, version: int) -> Rows:
    """The rows of just those ids that `allowed` has."""
    base, (written, addresses) = _base_of(allowed), allowed.written
    pieces = base.ids or [s.first_id + s.id_step * np.arange(s.count) for s in base.stretches]
    ids = np.concatenate([np.empty(0, np.int64), *pieces])
    if allowed.updates is not None:  # An id counts once: where its row is at this version.
        current, original = allowed.descriptor(), allowed.descriptor()
        original.updates.slots = 0
        is_original = find_ids(current, version, ids) == find_ids(original, version, ids)
        is_current = find_ids(current, version, written) == addresses
        ids = np.concatenate([ids[is_original], written[is_current]])
    addresses = find_ids(table, version, ids)
    ids, addresses = ids[addresses != MISSING], addresses[addresses != MISSING]
    return Rows(Span.of(Stretch, [_listed(ids, addresses, first=0)]), len(ids), addresses, ids)


def _listed(ids: Int64s, addresses: Int64s, first: int) -> Stretch:
    pointers = {"ids": ids.ctypes.data, "addresses": addresses.ctypes.data}
    return Stretch(first=first, count=len(ids), **pointers)


def _base_of(table: LoadedTable) -> _Base:
    """A keyed table's first search lists the id of each row, which takes 8 bytes a row."""
    if (known := _bases.get(table.base)) is not None:
        return known
    parts = [(Stretch(count=table.base_rows, id_step=1), table.key_index)]
    if table.mapped is not None:
        parts, first = [], 0
        for base in table.mapped.bases.values():
            own = Stretch(first=first, count=len(base.rows), address=base.rows.ctypes.data)
            own.first_id, own.id_step, first = base.partition, base.partitions, first + own.count
            parts.append((own, base.index))
    ids = []
    for stretch, index in parts:
        if index is not None:
            ids.append(keys_by_row(index, stretch.count))
            stretch.ids = ids[-1].ctypes.data
    known = _bases[table.base] = _Base([each for each, _ in parts], ids)
    return known


@subroutine
def id_at(stretch: Stretch, row: int) -> int:
    """`row` counts from the stretch's first."""
    if stretch.ids:
        return int(load_int64(stretch.ids + 8 * row))
    return stretch.first_id + row * stretch.id_step


@subroutine
def address_at(stretch: Stretch, row: int, stride: int) -> int:
    if stretch.addresses:
        return int(load_int64(stretch.addresses + 8 * row))
    return stretch.address + row * stride

"""The partitions of a table that a server holds, in the form in which kernels find their rows."""

from collections.abc import Mapping

import numpy as np
from numpy.typing import NDArray

from embank_kernels.records import Span
from embank_server.engine.tables.addressing import index_of
from embank_server.engine.tables.descriptors import Partition
from embank_server.store.log.commits import TableEntry
from embank_server.store.tables.bases import Base
from embank_server.store.tables.key_index import EMPTY, build_index, keys_by_row

_NO_KEYS = np.full((1, 2), EMPTY, np.int64)


class MappedPartitions:
    """Partitions as the CPU reads them: from their mapped files, which all workers share."""

    def __init__(self, entry: TableEntry, bases: Mapping[int, Base]) -> None:
        """`bases` are by the partition's number. The other partitions have no rows."""
        self.bases = bases
        absent = Partition(keys=index_of(_NO_KEYS if entry.keyed else None))
        self.directory = Span.of(Partition, [absent] * len(entry.partitions))
        first_row = 0
        for number, base in bases.items():
            self.directory[number] = Partition(
                origin=base.rows.ctypes.data - first_row * entry.stride,
                first_row=first_row,
                rows=len(base.rows),
                keys=index_of(base.index),
            )
            first_row += len(base.rows)


def merge_bases(entry: TableEntry, bases: Mapping[int, Base]) -> Base:
    """For a device that copies its rows anyway: one base, which is dense only if it is all of a
    dense table."""
    rows = np.empty((sum(len(base.rows) for base in bases.values()), entry.stride), np.uint8)
    count, index = len(entry.partitions), None
    if entry.keyed or len(bases) < count:
        np.concatenate([rows[:0], *(base.rows for base in bases.values())], out=rows)
        index = build_index(entry.name, [_ids(base) for base in bases.values()])
    else:
        for number, base in bases.items():
            rows[number::count] = base.rows
    for base in bases.values():
        if base.file:
            base.file.check_unchanged()
    return Base(rows, index)


def _ids(base: Base) -> NDArray[np.int64]:
    if base.index is None:
        return base.partition + base.partitions * np.arange(len(base.rows))
    return keys_by_row(base.index, len(base.rows))

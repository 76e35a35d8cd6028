"""Which partition of a table an id belongs to. This is part of the store's format.

A keyed table is split by a hash of the id. A dense one is dealt out in turn: of P partitions, id
goes to row id // P of partition id % P, so it still needs no index.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from embank_kernels.cpu.entry import EntryPoint, Int64s
from embank_kernels.cpu.jit import kernel
from embank_server.store.log.changes import Change
from embank_server.store.tables.key_index import home_slot


@kernel(inline="always")
def partition_of(id: int, count: int, keyed: bool) -> Any:
    """For use inside kernels. Every 64-bit id has one, whether or not the table has the id."""
    if keyed:  # The complement keeps this hash apart from that of an index with `count` slots.
        return home_slot(~id, count)
    return np.int64(np.uint64(id) % np.uint64(count))


def share_of(count: int, place: tuple[int, int]) -> range:
    """The partitions of shard I of N. Every shard has a table that is not partitioned."""
    shard, shards = place
    return range(1) if count == 1 else range(shard * count // shards, (shard + 1) * count // shards)


def partitions_of(ids: NDArray[np.int64], count: int, keyed: bool) -> NDArray[np.int64]:
    numbers = np.empty(len(ids), np.int64)
    _number(np.require(ids, np.int64, ["C", "A"]), len(ids), count, keyed, numbers)
    return numbers


@EntryPoint
def _number(ids: Int64s, length: int, count: int, keyed: bool, numbers: Int64s) -> None:
    for i in range(length):
        numbers[i] = partition_of(ids[i], count, keyed)


def group(ids: NDArray[np.int64], count: int, keyed: bool) -> dict[int, NDArray[np.intp]]:
    """For each partition that has some of the ids, their ascending positions."""
    numbers = partitions_of(ids, count, keyed).astype(
        np.uint16
    )  # Which NumPy sorts in linear time.
    sizes = np.bincount(numbers, minlength=count)
    used = np.flatnonzero(sizes)
    groups = np.split(np.argsort(numbers, kind="stable"), np.cumsum(sizes[used]))
    return dict(zip(used.tolist(), groups, strict=False))


def split_ids(ids: NDArray[np.int64], count: int, keyed: bool) -> dict[int, NDArray[np.int64]]:
    if count == 1:
        return {0: ids} if len(ids) else {}
    return {number: ids[own] for number, own in group(ids, count, keyed).items()}


def split_change(change: Change, count: int, keyed: bool) -> dict[int, Change]:
    """For each partition that the change touches, its part of it."""
    if count == 1:
        return {0: change}
    written, deleted = group(change.ids, count, keyed), group(change.deleted, count, keyed)
    none = np.empty(0, np.intp)
    return {
        number: Change(
            change.ids[own := written.get(number, none)],
            change.rows[own],
            change.deleted[deleted.get(number, none)],
        )
        for number in written.keys() | deleted.keys()
    }


def change_within(change: Change, share: range, count: int, keyed: bool) -> Change:
    """What the change does to some neighbouring partitions."""
    if len(share) == count:
        return change
    written, deleted = (
        (numbers >= share.start) & (numbers < share.stop)
        for numbers in (partitions_of(ids, count, keyed) for ids in (change.ids, change.deleted))
    )
    return Change(change.ids[written], change.rows[written], change.deleted[deleted])

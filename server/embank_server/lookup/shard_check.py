"""Refuses requests for an id whose partition is on another shard. Such an id is not missing."""

from typing import Any

from embank_kernels.cpu.entry import EntryPoint
from embank_kernels.cpu.jit import routine
from embank_kernels.cpu.memory import load_int32
from embank_server.engine.tables.addressing import Matrix
from embank_server.lookup import features as fs
from embank_server.lookup import workspace as ws
from embank_server.lookup.raw_memory import load_unaligned_int64
from embank_server.lookup.rebatch import check_lengths
from embank_server.store.tables.partitions import partition_of

_PARTITIONS, _KEYED, _FIRST, _END = range(4)  # As in `catalog.Share`.


@routine
def id_at(request: Any, position: int) -> int:
    if request[ws.ID_BYTES] == 8:
        return int(load_unaligned_int64(request[ws.IDS] + 8 * position))
    return int(load_int32(request[ws.IDS] + 4 * position))


@EntryPoint
def check_shares(
    requests: Matrix, rows: int, group: int, options: Matrix, shares: Matrix, tallies: Matrix
) -> None:
    """`shares` has a row for each feature. Bad lengths are left for `rebatch` to report."""
    for row in range(rows):
        request = requests[row]
        is_member = request[ws.GROUP] == group and request[ws.STATE] == ws.OK
        if is_member and check_lengths(request, options, tallies, 0) == ws.OK:
            _check_ids(request, options, shares, tallies)


@routine
def _check_ids(request: Any, options: Any, shares: Any, tallies: Any) -> None:
    for feature in range(len(options)):
        option, share = options[feature], shares[feature]
        if share[_END] - share[_FIRST] == share[_PARTITIONS]:
            continue
        end = tallies[feature + 1, ws.ID]
        for at in range(tallies[feature, ws.ID], end + (option[fs.POLICY] == fs.FALLBACK)):
            id = id_at(request, at) if at < end else option[fs.FALLBACK_ID]
            is_padding = at < end and option[fs.PADDING] != 0 and id == option[fs.PADDING_ID]
            partition = partition_of(id, share[_PARTITIONS], share[_KEYED] != 0)
            if not (share[_FIRST] <= partition < share[_END] or is_padding):
                request[ws.STATE] = ws.WRONG_SHARD
                request[ws.DETAIL], request[ws.DETAIL_2] = feature, id
                return

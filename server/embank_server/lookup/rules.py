"""What a feature's options mean for an id and for a bag. A server and a router both go by these.

A GPU applies the same rules to each id in `gpu/kernels.py`, and the tests hold both to one model.
"""

from embank_kernels.backend import ZERO_ROW
from embank_kernels.cpu.entry import subroutine
from embank_kernels.cpu.memory import load_int32
from embank_server.lookup.raw_memory import load_unaligned_int64
from embank_server.lookup.records import Buffer, Options, Padding, Policy, Range, Request, Tally

LEFT_OUT = -2  # In place of the address of an id that its bag loses.


@subroutine
def size(stretch: Range) -> int:
    return stretch.end - stretch.start


@subroutine
def integer_at(buffer: Buffer, index: int) -> int:
    if buffer.item_bytes == 8:
        return int(load_unaligned_int64(buffer.address + 8 * index))
    return int(load_int32(buffer.address + 4 * index))


@subroutine
def length_at(request: Request, bag: int) -> int:
    """Of a request that has been checked, so that the low half of a length is all of it."""
    return int(load_int32(request.lengths.address + request.lengths.item_bytes * bag))


@subroutine
def is_padding(feature: Options, id: int) -> bool:
    return feature.padding != Padding.UNSET and id == feature.padding_id


@subroutine
def is_erased(feature: Options, missing_id: int) -> bool:
    """A dense table has every id below its number of rows, until one is erased. Such an id fails
    no request, so that a model which knows nothing of the erasure goes on being served."""
    return 0 <= missing_id < feature.dense_rows


@subroutine
def stand_in(feature: Options, missing_id: int, fallback_address: int) -> int:
    """The address to read in place of a missing id's, or LEFT_OUT."""
    if feature.missing == Policy.FALLBACK:
        return fallback_address
    is_unranked = feature.top_k != 0 and is_erased(feature, missing_id)
    return LEFT_OUT if feature.missing == Policy.SKIP or is_unranked else ZERO_ROW


@subroutine
def kept_length(feature: Options, length: int) -> int:
    """Of a bag from which what is left out has gone."""
    return min(length, feature.max_length) if feature.max_length else length


@subroutine
def returned_length(feature: Options, length: int) -> int:
    kept = kept_length(feature, length)
    return min(kept, feature.top_k) if feature.top_k else kept


@subroutine
def sought_end(feature: Options, tally: Tally) -> int:
    """The ids that a feature looks for have the positions from `tally.ids.start` up to this. They
    are those that were sent, and then its fallback id."""
    return tally.ids.end + (feature.missing == Policy.FALLBACK)


@subroutine
def sought_id(request: Request, feature: Options, tally: Tally, at: int) -> tuple[int, bool]:
    """The id at one of those positions, and whether its row is needed."""
    if at == tally.ids.end:
        return feature.fallback_id, True
    id = integer_at(request.ids, at)
    return id, not is_padding(feature, id)

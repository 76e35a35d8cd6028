"""Reads a shard's reply where it lies. A reply has a field for each sequence, and Python would
take longer to walk those than the shard took to write them."""

from embank.v1.lookup_pb2 import LookupResponse
from embank_kernels.cpu.entry import Address, EntryPoint
from embank_kernels.cpu.jit import routine
from embank_server.lookup.protobuf.wire import VARINT, key_of, read_field

_VERSION = key_of(LookupResponse, "version", VARINT)
_ERASED_AT = key_of(LookupResponse, "erased_at", VARINT)


@routine
def find_field(at: int, size_bytes: int, wanted: int) -> tuple[int, int]:
    """Of a message's field, where its bytes start and its value or size. 0 twice without it."""
    end = at + size_bytes
    while at < end:
        key, value, at = read_field(at, end)
        if key == wanted:
            return at - value, value
    return 0, 0


@EntryPoint
def find_versions(reply: Address, size_bytes: int) -> tuple[int, int, int]:
    """The reply's address, its `version` and its `erased_at`."""
    at = reply + 0
    return at, find_field(at, size_bytes, _VERSION)[1], find_field(at, size_bytes, _ERASED_AT)[1]

"""Reads a shard's reply where it lies. A reply has a field for each sequence, and Python would
take longer to walk those than the shard took to write them."""

import numpy as np

from embank.v1.lookup_pb2 import LookupResponse
from embank_kernels.cpu.entry import Address, EntryPoint
from embank_server.lookup.wire import VARINT, key_of, read_field, routine
from embank_server.transport.seam import Bytes

_VERSION = key_of(LookupResponse, "version", VARINT)
_UINT64 = 2**64 - 1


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
def find_version(reply: Address, size_bytes: int) -> int:
    return find_field(reply + 0, size_bytes, _VERSION)[1]


def version_of(reply: Bytes) -> int:
    return int(find_version(np.frombuffer(reply, np.uint8), len(reply))) & _UINT64

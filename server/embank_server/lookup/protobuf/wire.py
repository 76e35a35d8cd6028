"""Protobuf's wire format, for kernels. Positions are addresses; writing goes from back to front.

Protobuf's own parser would cost more than the rest of a small lookup, and copy its ids twice. It
remains the judge: whatever these do not recognize is left to it.
"""

from typing import Any

from embank_kernels.cpu.jit import routine
from embank_server.lookup.raw_memory import load_byte, store_byte

VARINT, FIXED_64, SIZED, GROUP_START, GROUP_END, FIXED_32 = range(6)
MALFORMED = 0  # No key is 0.


def key_of(message: Any, field: str, kind: int) -> int:
    return int(message.DESCRIPTOR.fields_by_name[field].number) << 3 | kind


@routine
def read_varint(at: int, end: int) -> tuple[int, int]:
    """The value, and the position after it, which is past `end` if it is malformed."""
    value = 0
    for count in range(min(end - at, 10)):
        byte = load_byte(at + count)
        value |= (byte & 0x7F) << 7 * count
        if byte < 0x80:
            return value, at + count + 1
    return 0, end + 1


@routine
def read_field(at: int, end: int) -> tuple[int, int, int]:
    """The key or MALFORMED, the value or the size, and the position after the field."""
    key, at = read_varint(at, end)
    kind, value = key & 7, 0
    if kind in (VARINT, SIZED):
        value, at = read_varint(at, end)
    size = value if kind == SIZED else 8 if kind == FIXED_64 else 4 if kind == FIXED_32 else 0
    if not (8 <= key < 1 << 32 and kind <= FIXED_32 and 0 <= size <= end - at):
        return MALFORMED, 0, end
    return key, value, at + size


@routine
def write_varint(at: int, value: int, is_dry: bool) -> int:
    """Writes the bytes that end at `at`, and returns where they start. `value` is unsigned."""
    size = 10 if value < 0 else 1
    while size < 9 and value >> 7 * size:
        size += 1
    if not is_dry:
        for index in range(size - 1):
            store_byte(at - size + index, value >> 7 * index | 0x80)
        store_byte(at - 1, value >> 7 * (size - 1) & (1 if size == 10 else 0x7F))
    return at - size


@routine
def write_field(at: int, key: int, value: int, is_dry: bool) -> int:
    """A key, and after it a varint: the field's value, or the size of the bytes from `at` on."""
    return write_varint(write_varint(at, value, is_dry), key, is_dry)

"""Counts a message's fields before protobuf parses it.

Parsed, a tiny field takes up to fifty times its bytes, and nothing can interrupt the parser.
"""

import functools
from typing import Any

import numpy as np
from google.protobuf.descriptor import FieldDescriptor

from embank_kernels.cpu.entry import EntryPoint, Int64s
from embank_kernels.cpu.records import stack_ints
from embank_server.errors import too_large
from embank_server.limits import Limits
from embank_server.lookup.protobuf.wire import MALFORMED, SIZED, read_field
from embank_server.lookup.raw_memory import load_byte
from embank_server.transport.inbox import address_of
from embank_server.transport.interface import Bytes

_UNCOUNTED_BYTES = 256
_FIELDS_PER_FEATURE = 32
_FIELD_BYTES, _NUMBER_BYTES = 128, 24  # Of memory, once parsed and converted.
_DEFAULTS = Limits()

# What a field is, unless it is the row of a message type.
TENSOR_DATA, OTHER, _VARINTS, _FLOATS = -1, -2, -3, -4
FIELD_NUMBERS, DEPTH = 32, 16


def parsed_bytes(data: Bytes, message_type: Any, limits: Limits) -> int:
    """About the memory that parsing takes. Refuses a message that is far past the limits; one that
    is near them is left to the checks that can say more."""
    if len(data) <= _UNCOUNTED_BYTES:
        return 0
    most_fields = _FIELDS_PER_FEATURE * max(limits.max_features, _DEFAULTS.max_features)
    most_numbers = max(limits.max_ids, _DEFAULTS.max_ids)
    fields, numbers, longest = count_fields(
        address_of(data),
        len(data),
        field_kinds(message_type.DESCRIPTOR),
        most_fields,
        most_numbers,
    )
    if fields > most_fields:
        raise too_large("the request has at least {} fields", fields, "max_features", most_fields)
    if longest > most_numbers:
        raise too_large("a tensor lists at least {} numbers", longest, "max_ids", most_numbers)
    if numbers > 3 * most_numbers:
        raise too_large(
            "the request lists at least {} numbers", numbers, "max_ids", 3 * most_numbers
        )
    return int(2 * len(data) + _FIELD_BYTES * fields + _NUMBER_BYTES * numbers)


@functools.cache
def field_kinds(root: Any) -> Any:
    """What each field number is, in each message type that `root` can hold."""
    types, rows = [root], []
    for message_type in types:
        rows.append([OTHER] * FIELD_NUMBERS)
        for field in message_type.fields:
            if field.message_type is not None:
                types += [field.message_type] * (field.message_type not in types)
                rows[-1][field.number] = types.index(field.message_type)
            elif field.full_name == "embank.v1.Tensor.data":
                rows[-1][field.number] = TENSOR_DATA
            elif field.is_packed:
                is_float = field.type == FieldDescriptor.TYPE_FLOAT
                rows[-1][field.number] = _FLOATS if is_float else _VARINTS
    return np.array(rows, np.int64)


@EntryPoint
def count_fields(
    at: int, size: int, table: Int64s, most_fields: int, most_numbers: int
) -> tuple[int, int, int]:
    """The fields, the listed numbers, and the most of those in a row. It stops past a limit, and at
    bytes that the parser will refuse."""
    end, row, depth, stack = at + size, 0, 0, stack_ints()
    fields = numbers = run = 0
    while fields <= most_fields and run <= most_numbers and numbers <= 3 * most_numbers:
        if at == end:
            if depth == 0:
                break
            depth -= 2
            end, row, run = stack[depth], stack[depth + 1], 0
            continue
        key, value, after = read_field(at, end)
        if key == MALFORMED:
            break
        kind = table[row * FIELD_NUMBERS + (key >> 3)] if key >> 3 < FIELD_NUMBERS else OTHER
        is_sized, count = key & 7 == SIZED, int(kind < OTHER)
        fields += is_sized or not count
        at = after
        if is_sized and kind >= 0:
            stack[depth], stack[depth + 1] = end, row
            at, end, row, depth = after - value, after, kind, depth + 2
        elif is_sized and kind == _FLOATS:
            count = value // 4
        elif is_sized and kind == _VARINTS:
            count = 0
            for address in range(after - value, after):
                count += load_byte(address) < 0x80
        numbers, run = numbers + count, run + count
    return fields, numbers, run

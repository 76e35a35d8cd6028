"""Changes to a message: to its bytes, or to its fields, which leaves it a message."""

import contextlib
import math

import numpy as np

from embank.protobuf.wire import DTYPES
from embank.v1.tensor_pb2 import Tensor
from tests.server.rpc.model import ROWS

_POWERS = [2**bits + step for bits in (7, 8, 16, 24, 31, 32, 47, 62, 63) for step in (-1, 0, 1)]
INTEGERS = [*range(-2, 10), ROWS - 1, ROWS, 63, 64, 65, *_POWERS, -(2**31), -(2**63), 2**64 - 1]
_FLOATS = [0.0, -0.0, -1.0, 1e-45, 1e-38, 465.0, 65520.0, 3.4e38, -3.4e38, math.inf, math.nan]
_TEXTS = ["", "f0", "{}", "%s", "\0", "../x", "\N{SNOWMAN}" * 400]


def mutant(message, rng):
    """The bytes of a changed copy. `rng` is a `random.Random`."""
    if rng.random() < 0.25:
        return mutate_bytes(message.SerializeToString(), rng)
    copy = type(message)()
    copy.CopyFrom(message)
    for _ in range(rng.choice([1, 1, 1, 2, 3])):
        part = rng.choice(list(_parts(copy)))
        with contextlib.suppress(ValueError):  # The field cannot hold the number that was drawn.
            if isinstance(part, Tensor) and part.dtype in DTYPES and rng.random() < 0.8:
                _mutate_tensor(part, rng)
            else:
                _mutate_field(part, rng)
    return copy.SerializeToString(deterministic=True)


def mutate_bytes(data, rng):
    data = bytearray(data)
    for _ in range(rng.choice([1, 1, 2, 4])):
        at, other = rng.randrange(len(data) + 1), rng.randrange(len(data) + 1)
        size = rng.randint(1, 8)
        replaced, replacement = rng.choice(
            [
                (1, bytes(byte ^ 1 << size - 1 for byte in data[at : at + 1])),
                (1, bytes([rng.choice([0, 1, 0x7F, 0x80, 0xFF])])),
                (size, rng.randbytes(size)),
                (size, data[other : other + size]),
                rng.choice([(size, b""), (len(data), b""), (0, b"\xff" * size), (0, data[other:])]),
            ]
        )
        data[at : at + replaced] = replacement
    return bytes(data)


def _parts(message):
    yield message
    for field, value in message.ListFields():
        if field.message_type and not _is_map(field):
            for child in value if field.is_repeated else [value]:
                yield from _parts(child)


def _is_map(field):
    return field.message_type is not None and field.message_type.GetOptions().map_entry


def _mutate_field(message, rng):
    if not (fields := list(message.DESCRIPTOR.fields)):
        return
    field = rng.choice(fields)
    value = getattr(message, field.name)
    if rng.random() < 0.15:
        message.ClearField(field.name)
    elif _is_map(field):
        value[rng.choice(_TEXTS)] = rng.choice(_TEXTS) * rng.choice([1, 100])
    elif field.is_repeated and value and rng.random() < 0.7:
        at = rng.randrange(len(value))
        if field.message_type:
            value.append(value[at]) if rng.random() < 0.5 else value.pop(at)
        else:
            value[at] = _scalar(field, rng)
    elif field.is_repeated:
        value.add() if field.message_type else value.append(_scalar(field, rng))
    elif field.message_type:
        value.SetInParent()
    else:
        setattr(message, field.name, _scalar(field, rng))


def _scalar(field, rng):
    match field.type:
        case field.TYPE_BOOL:
            return rng.random() < 0.5
        case field.TYPE_STRING:
            return rng.choice(_TEXTS)
        case field.TYPE_BYTES:
            return rng.randbytes(rng.choice([1, 4, 7, 8, 64]))
        case field.TYPE_FLOAT:
            return rng.choice(_FLOATS)
        case field.TYPE_ENUM:
            return rng.randint(-1, len(field.enum_type.values))
    return rng.choice(INTEGERS)


def _mutate_tensor(tensor, rng):
    """Keeps dtype, shape and data in agreement, so that the tensor gets past decoding."""
    elements = np.frombuffer(tensor.data, DTYPES[tensor.dtype]).copy()
    shape, whole = list(tensor.shape) or [len(elements)], elements.dtype.kind in "iub"
    at, other = (rng.randrange(len(elements) or 1) for _ in range(2))
    with np.errstate(all="ignore"):
        match rng.choice(["extreme", "extreme", "shift", "cast", "reshape", "hollow", "typed"]):
            case "extreme":
                number = np.uint64(rng.choice(INTEGERS) % 2**64) if whole else rng.choice(_FLOATS)
                elements[at : at + rng.choice([1, 1, 4])] = np.array(number).astype(elements.dtype)
            case "shift" if elements.dtype.kind == "i":  # Lengths keep their sum.
                amount = np.array(rng.choice([1, 2, 2**31, 2**62])).astype(elements.dtype)
                elements[at : at + 1] += amount
                elements[other : other + 1] -= amount
            case "cast":
                tensor.dtype = rng.choice(list(DTYPES))
                elements = elements.astype(np.float64).astype(DTYPES[tensor.dtype])
            case "reshape":
                shape = rng.choice([shape[::-1], [1, *shape], [*shape, 1], [], [1] * 7 + shape])
            case "hollow":  # No data, so any size fits the other axes.
                shape = rng.choice([shape, [*shape, 1]])
                shape[rng.randrange(len(shape))] = abs(rng.choice(INTEGERS))
                shape[rng.choice([0, -1])], elements = 0, elements[:0]
            case "typed":
                numbers = elements.astype(np.int64 if whole else np.float32).tolist()
                (tensor.ints if whole else tensor.floats).extend(numbers)
                elements = elements[:0]
    tensor.shape[:], tensor.data = shape, elements.tobytes()

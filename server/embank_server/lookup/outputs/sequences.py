"""Every row of a feature's bags, as values or as codes: jagged, or padded to one length."""

from collections.abc import Sequence
from time import monotonic_ns
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from embank.v1 import lookup_pb2 as pb
from embank.v1.tensor_pb2 import QuantizedTensor
from embank.wire import FORMAT_NUMBERS
from embank_kernels import cpu
from embank_kernels.cpu.arrays import plain_format
from embank_kernels.cpu.entry import EntryPoint
from embank_server.engine.tables import table
from embank_server.engine.tables.addressing import COUNTERS, Matrix, Vector
from embank_server.engine.tables.catalog import TableShape
from embank_server.errors import quoted
from embank_server.lookup import workspace as ws
from embank_server.lookup.features import Feature
from embank_server.lookup.outputs.output import Source
from embank_server.lookup.protobuf import template as tp
from embank_server.lookup.raw_memory import clear, store_int32
from embank_server.lookup.resolve import add_to_counter
from embank_server.lookup.workspace import Workspace

_INT32, _FLOAT32 = np.dtype(np.int32), np.dtype(np.float32)
LENGTHS_PART = 3  # Of the tally. Those before it are the values, or codes, scales and biases.
_CODE_FIELDS = (
    QuantizedTensor.CODES_FIELD_NUMBER,
    QuantizedTensor.SCALES_FIELD_NUMBER,
    QuantizedTensor.BIASES_FIELD_NUMBER,
)


class _Sequence:
    field = pb.LookupResponse.SEQUENCES_FIELD_NUMBER

    @staticmethod
    def problem(feature: Feature, shape: TableShape) -> str | None:
        if feature.weighted:
            return f"weighted does not apply to output {feature.output}"
        if feature.quantized and not shape.format.header_values:
            table = f"{quoted(feature.table)}, which is {shape.format.name}"
            return f"quantized does not apply to table {table}"
        return None

    @classmethod
    def outputs(cls, sources: Sequence[Source], dtype: np.dtype[Any]) -> list[Self]:
        return [cls(source, dtype) for source in sources]

    def __init__(self, source: Source, dtype: np.dtype[Any], padded_length: int = 0) -> None:
        feature, (_, format, dim), position = source[:3]
        self.source, self._padded_length = source, padded_length
        self.dtype = plain_format("dtype", np.empty(0, dtype))
        bags = tp.ONE if feature.shared else tp.SAMPLES
        count, axes = (bags, [padded_length]) if padded_length else (position, [])
        if feature.quantized:
            parts = [(np.dtype(format.dtype), format.code_bytes(dim))]
            parts += [(_FLOAT32, 1)] * format.header_values
            rows: list[tp.Piece] = [
                QuantizedTensor(format=FORMAT_NUMBERS[format.name], dim=dim).SerializeToString()
            ]
            for part, (kind, width) in enumerate(parts):
                rows += tp.tensor(_CODE_FIELDS[part], kind, count, [*axes, width], position, part)
            rows = tp.nested(pb.Sequence.QUANTIZED_FIELD_NUMBER, rows)
        else:
            parts = [(dtype, dim)]
            field = pb.Sequence.VALUES_FIELD_NUMBER
            rows = tp.tensor(field, dtype, count, [*axes, dim], position, 0)
        sizes = [kind.itemsize * width for kind, width in parts]
        self._row_bytes = np.array([*sizes, 0, 0][: 3 if feature.quantized else 1], np.int64)
        self.pieces = self._with_rows(rows)

    def _with_rows(self, rows: list[tp.Piece]) -> list[tp.Piece]:
        feature, position = self.source.feature, self.source.position
        name = pb.Sequence(name=feature.name).SerializeToString()
        bags = tp.ONE if feature.shared else tp.SAMPLES
        lengths = tp.tensor(
            pb.Sequence.LENGTHS_FIELD_NUMBER, _INT32, bags, [], position, LENGTHS_PART
        )
        return tp.nested(self.field, [name, *lengths, *rows])

    def launch(self, work: Workspace, descriptors: NDArray[np.int64]) -> None:
        source, started = self.source, monotonic_ns()
        feature, (table_position, format, dim) = source[:2]
        first, bags = source.bags(work)
        bounds = work.offsets[first : first + bags + 1]
        targets = work.targets[: len(self._row_bytes) * bags]
        _place.compiled(
            *(work.tallies, source.position, source.tally_step, work.count, bounds),
            *(self._row_bytes, self._padded_length, feature.side == "left", targets),
            descriptors[table_position],
        )
        if self._padded_length:
            work.pad_ns += monotonic_ns() - started
        if feature.quantized:
            cpu.gather_codes_to(work.addresses, format, dim, bounds, targets.reshape(bags, 3))
        else:
            cpu.gather_to(work.addresses, format, dim, self.dtype, bounds, targets)


class Jagged(_Sequence):
    @staticmethod
    def problem(feature: Feature, shape: TableShape) -> str | None:
        if feature.side:
            return f"side {feature.side} applies to output padded, not to {feature.output}"
        return _Sequence.problem(feature, shape)


class Padded(_Sequence):
    @staticmethod
    def problem(feature: Feature, shape: TableShape) -> str | None:
        if not feature.max_length:
            return "output padded needs max_length"
        return _Sequence.problem(feature, shape)

    def __init__(self, source: Source, dtype: np.dtype[Any]) -> None:
        super().__init__(source, dtype, source.feature.max_length or 0)


@EntryPoint
def _place(
    tallies: Matrix,
    feature: int,
    step: int,
    members: int,
    bounds: Vector,
    row_bytes: Vector,
    padded_length: int,
    pads_left: bool,
    targets: Vector,
    descriptor: Vector,
) -> None:
    """Writes the lengths and the padding, and notes where each part of each bag's rows goes."""
    bag, parts = 0, len(row_bytes)
    for own in range(feature, members * step, step):
        row = 0
        for index in range(tallies[own + 1, ws.BAG] - tallies[own, ws.BAG]):
            length = bounds[bag + 1] - bounds[bag]
            padding = max(padded_length - length, 0)
            store_int32(tallies[own, ws.PAYLOAD + LENGTHS_PART] + 4 * index, length)
            for part in range(parts):
                size = row_bytes[part]
                start = tallies[own, ws.PAYLOAD + part] + row * size if size else 0
                targets[bag * parts + part] = start + padding * size * pads_left
                if padding * size:
                    clear(start if pads_left else start + length * size, padding * size)
            row += length + padding
            bag += 1
    if padded_length:
        slots = bag * padded_length
        add_to_counter(descriptor[COUNTERS], table.PADDED_SLOTS, slots)
        add_to_counter(descriptor[COUNTERS], table.EMPTY_SLOTS, slots - (bounds[bag] - bounds[0]))

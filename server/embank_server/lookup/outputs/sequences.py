"""Every row of a feature's bags, as values or as codes: jagged, or padded to one length."""

from collections.abc import Sequence
from typing import Any, Self

import numpy as np

from embank.protobuf.wire import FORMAT_NUMBERS
from embank.v1 import lookup_pb2 as pb
from embank.v1.tensor_pb2 import QuantizedTensor
from embank_kernels.backend import ZERO_ROW
from embank_kernels.cpu.entry import EntryPoint
from embank_kernels.cpu.jit import routine
from embank_kernels.cpu.ops.coding import Coder, Sink, code_rows
from embank_kernels.cpu.ops.gathering import gather_into, gather_rows, split_rows
from embank_kernels.cpu.records import stack_ints
from embank_kernels.formats import FP32, RowFormat
from embank_kernels.records import Span
from embank_server.engine.tables.catalog import TableShape
from embank_server.engine.tables.descriptors import Counter, Descriptor, add_to_counter
from embank_server.errors import quoted
from embank_server.lookup.features import Feature
from embank_server.lookup.outputs.coded import close_sinks, open_sinks, reply_format
from embank_server.lookup.outputs.output import Source
from embank_server.lookup.protobuf.template import Stretch, nested, tensor
from embank_server.lookup.raw_memory import clear, now_ns, store_int32
from embank_server.lookup.rebatch import bounds_of
from embank_server.lookup.records import ROW_PARTS, Options, OutputKind, Part, Work
from embank_server.lookup.rules import size

_INT32, _FLOAT32 = np.dtype(np.int32), np.dtype(np.float32)
_FP32 = FP32.number
_CODE_FIELDS = {
    Part.VALUES: QuantizedTensor.CODES_FIELD_NUMBER,
    Part.SCALES: QuantizedTensor.SCALES_FIELD_NUMBER,
    Part.BIASES: QuantizedTensor.BIASES_FIELD_NUMBER,
}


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

    def __init__(self, source: Source, dtype: np.dtype[Any]) -> None:
        self.source, self.dtype = source, reply_format(dtype)
        options, dim = source.options, source.shape.dim
        options.reply_format = self.dtype.number
        if source.feature.quantized:
            options.kind, rows = OutputKind.CODES, self._codes(source.shape.format)
        elif self.dtype.header_values:
            options.kind, rows = OutputKind.RECODED, self._codes(self.dtype)
        else:
            options.kind = OutputKind.VALUES
            rows = self._rows(pb.Sequence.VALUES_FIELD_NUMBER, Part.VALUES, dtype, dim)
        self.template = self._with_lengths(rows)

    def _codes(self, format: RowFormat) -> list[Stretch]:
        dim = self.source.shape.dim
        shapes = [(np.dtype(format.dtype), format.code_bytes(dim))]
        shapes += [(_FLOAT32, 1)] * format.header_values
        head = QuantizedTensor(format=FORMAT_NUMBERS[format.name], dim=dim)
        rows: list[Stretch] = [head.SerializeToString()]
        for (part, field), (dtype, width) in zip(_CODE_FIELDS.items(), shapes, strict=False):
            rows += self._rows(field, part, dtype, width)
        return nested(pb.Sequence.QUANTIZED_FIELD_NUMBER, rows)

    def _rows(self, field: int, part: Part, dtype: np.dtype[Any], width: int) -> list[Stretch]:
        source = self.source
        source.options.row_bytes[part] = dtype.itemsize * width
        if length := source.options.padded_length:
            return tensor(field, dtype, source.per_bag(part), [length, width])
        return tensor(field, dtype, source.per_row(part), [width])

    def _with_lengths(self, rows: list[Stretch]) -> list[Stretch]:
        name = pb.Sequence(name=self.source.feature.name).SerializeToString()
        slot = self.source.per_bag(Part.LENGTHS)
        lengths = tensor(pb.Sequence.LENGTHS_FIELD_NUMBER, _INT32, slot)
        return nested(self.field, [name, *lengths, *rows])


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
        source.options.padded_length = source.options.max_length
        source.options.pads_left = source.feature.side == "left"
        super().__init__(source, dtype)


@EntryPoint
def gather(work: Work, feature: Options, position: int, table: Descriptor) -> None:
    bounds, started = bounds_of(work, feature), now_ns() if feature.padded_length else 0
    bags = len(bounds) - 1
    _place(work, feature, position, bounds)
    if feature.padded_length:
        count_padding(table, bags * feature.padded_length, bounds[bags] - bounds[0])
        work.moments.pad_ns += now_ns() - started
    row_bytes = feature.row_bytes[Part.VALUES]
    if feature.kind == OutputKind.CODES:
        split_rows(work.addresses, bounds, bags, work.targets, code_bytes=row_bytes)
    elif feature.kind == OutputKind.RECODED:
        _recode(work, feature, position, bounds)
    else:
        work.past_fp16 |= gather_rows(
            addresses=work.addresses,
            bounds=bounds,
            runs=bags,
            targets=work.targets,
            format=feature.format,
            row_bytes=feature.stride,
            dim=feature.dim,
            dtype=feature.reply_format,
        )


@routine
def count_padding(table: Descriptor, slots: int, filled: int) -> None:
    add_to_counter(table, Counter.PADDED_SLOTS, slots)
    add_to_counter(table, Counter.EMPTY_SLOTS, slots - filled)


@routine
def _place(work: Work, feature: Options, position: int, bounds: Span[int]) -> None:
    """Writes the lengths and the padding, and notes where each part of each bag's rows goes."""
    bag, parts = 0, ROW_PARTS if feature.kind == OutputKind.CODES else 1
    if feature.kind == OutputKind.RECODED:
        parts = 0  # Its padding is coded like any other row.
    for request in work.members[: work.member_count]:
        tally, row = request.tallies[position], 0
        for index in range(size(tally.bags)):
            length = bounds[bag + 1] - bounds[bag]
            padding = max(feature.padded_length - length, 0)
            store_int32(tally.parts[Part.LENGTHS] + 4 * index, length)
            for part in range(parts):
                width = feature.row_bytes[part]
                start = tally.parts[part] + row * width if width else 0
                work.targets[bag * parts + part] = start + padding * width * feature.pads_left
                if padding * width:
                    clear(start if feature.pads_left else start + length * width, padding * width)
            row += length + padding
            bag += 1


@routine
def _recode(work: Work, feature: Options, position: int, bounds: Span[int]) -> None:
    """Decodes a few dozen rows at a time, padding among them, and codes them for their sink."""
    coder, addresses, bag = open_sinks(work, feature, position), stack_ints(), 0
    coder.feature, coder.first_column, coder.dim = 0, 0, feature.dim
    most = min(len(addresses), len(coder.values) // feature.dim)
    for member, request in enumerate(work.members[: work.member_count]):
        sink, row, count = coder.sinks[member], 0, 0
        for _ in range(size(request.tallies[position].bags)):
            start, end = bounds[bag], bounds[bag + 1]
            padding = max(feature.padded_length - (end - start), 0)
            first = start - padding * feature.pads_left
            for i in range(first, first + end - start + padding):
                addresses[count] = work.addresses[i] if start <= i < end else ZERO_ROW
                count += 1
                if count == most or row + count == sink.rows:
                    _recode_rows(coder, feature, addresses[:count], sink, row)
                    row, count = row + count, 0
            bag += 1
    addresses[0] = position
    close_sinks(work, addresses)


@routine
def _recode_rows(
    coder: Coder, feature: Options, addresses: Span[int], sink: Sink, first_row: int
) -> None:
    gather_into(
        addresses=addresses,
        count=len(addresses),
        format=feature.format,
        row_bytes=feature.stride,
        dim=feature.dim,
        dtype=_FP32,
        out=coder.values,
    )
    code_rows(coder, sink, first_row, len(addresses))

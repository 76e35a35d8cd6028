"""Every row of a feature's bags, byte for byte as the store has it. A router asks for these."""

from typing import Any

import numpy as np

from embank.protobuf.wire import FORMAT_NUMBERS
from embank.v1 import lookup_pb2 as pb
from embank_kernels.formats import FP32
from embank_server.engine.tables.catalog import TableShape
from embank_server.lookup.features import Feature
from embank_server.lookup.outputs.output import Source
from embank_server.lookup.outputs.sequences import Jagged
from embank_server.lookup.protobuf.template import Gap, nested
from embank_server.lookup.records import Counted, Part


class Stored(Jagged):
    """The output of raw rows.

    To the kernels a row is fp32 values, which they copy to an fp32 reply without a change.
    """

    @staticmethod
    def problem(feature: Feature, shape: TableShape) -> str | None:
        if feature.quantized:
            return f"quantized does not apply to output {feature.output}"
        return Jagged.problem(feature, shape)

    def __init__(self, source: Source, dtype: np.dtype[Any]) -> None:
        shape, stride = source.shape, source.shape.format.stride(source.shape.dim)
        as_fp32 = shape._replace(format=FP32, dim=stride // 4)
        source.options.format, source.options.dim = FP32.number, as_fp32.dim
        super().__init__(source._replace(shape=as_fp32), np.dtype(np.float32))
        head = pb.StoredRows(
            format=FORMAT_NUMBERS[shape.format.name], dim=shape.dim, dense_rows=shape.dense_rows
        )
        gap = Gap(Counted.RETURNED, source.position, Part.VALUES, stride)
        rows = [head.SerializeToString(), *nested(pb.StoredRows.DATA_FIELD_NUMBER, [gap])]
        self.template = self._with_lengths(nested(pb.Sequence.STORED_FIELD_NUMBER, rows))

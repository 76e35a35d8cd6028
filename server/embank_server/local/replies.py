"""The SDK's reply, made of the very tensors that the kernels have written."""

from typing import Any

from embank.inputs.features import Schema
from embank.results.quantized import Quantized
from embank.results.replies import Reply
from embank_server.lookup.outputs.coded import reply_format
from embank_server.lookup.outputs.pooled import Pooled
from embank_server.lookup.outputs.sequences import Jagged, Padded
from embank_server.lookup.records import Part
from embank_server.lookup.solo import Tensors


class LocalReply(Reply):
    def __init__(self, schema: Schema, tensors: Tensors, seed: int | None) -> None:
        self.version, plan, parts, self._missing = tensors
        self._schema, self._offsets, self._sequences, self.lengths = schema, [], {}, {}

        def coded(position: int, format: str, dim: int, widths: Any = None) -> Any:
            values = parts[position, Part.VALUES]
            if (scales := parts.get((position, Part.SCALES))) is None:
                return values
            biases = parts.get((position, Part.BIASES))
            own_seed = None if plan.schema[position].quantized else seed
            return Quantized(format, dim, values, scales, biases, own_seed, widths)

        asked = reply_format(plan.value_dtype).name
        for output in plan.outputs:
            if isinstance(output, Pooled):
                layout, is_shared = output.layout, output.source.feature.shared
                pooled = coded(output.source.position, asked, layout.total_dim, output.widths)
                setattr(self, "shared_pooled" if is_shared else "pooled", pooled)
                names = schema.shared_pooled if is_shared else schema.pooled
                self._offsets.append((names, layout.column_offsets))
            elif isinstance(output, Jagged | Padded):
                feature, shape, position, _ = output.source
                format = shape.format.name if feature.quantized else asked
                self._sequences[feature.name] = coded(position, format, shape.dim)
                self.lengths[feature.name] = parts[position, Part.LENGTHS]
        if schema.reports_missing:
            lists = (parts[position, Part.MISSING_IDS] for position in range(len(schema.names)))
            self.missing_ids = dict(zip(schema.names, lists, strict=True))

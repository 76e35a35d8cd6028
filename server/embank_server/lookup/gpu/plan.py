"""The launches that a plan takes on a GPU. They depend only on formats and kinds of output."""

from collections.abc import Callable, Hashable

import numpy as np

from embank_kernels.formats import FORMATS, FP32, RowFormat
from embank_kernels.gpu import coding, gathering, pooling, scoring
from embank_kernels.gpu.codecs import code_limits
from embank_kernels.gpu.launching.commands import LAUNCH_WORDS, MAX_PARAMETERS, Binary
from embank_kernels.gpu.launching.jit import Kernel
from embank_kernels.records import Span
from embank_server.lookup.gpu import kernels
from embank_server.lookup.gpu.records import (
    Coded,
    CodeLimits,
    Gathered,
    Gathering,
    GpuPlanRecord,
    Origin,
    Pooling,
    Tensor,
)
from embank_server.lookup.outputs.coded import reply_format
from embank_server.lookup.outputs.pooled import Pooled
from embank_server.lookup.outputs.sequences import Jagged, Padded
from embank_server.lookup.plan import Plan
from embank_server.lookup.records import Op, OutputKind, Part, Range

Load = Callable[[Kernel, Hashable], Binary]

# For each format, sums and maxima of two tensors and gathers to two dtypes. The rest are few.
_MOST_LAUNCHES, _OTHER_COMMANDS = 6 * len(FORMATS), 16
COMMAND_WORDS = (_MOST_LAUNCHES + _OTHER_COMMANDS) * (LAUNCH_WORDS + MAX_PARAMETERS)


class GpuPlan(GpuPlanRecord):
    """Holds no reference to its `plan`, so that it can be cached under that."""

    def __init__(self, plan: Plan, load: Load) -> None:
        self.find, self.rebatch = load(kernels.find, None), load(kernels.rebatch, None)
        self.pad, self.move = load(kernels.pad, None), load(kernels.move, None)
        self.tensors = _tensors(plan)
        format = reply_format(plan.value_dtype)
        self._add_poolings([e for e in plan.outputs if isinstance(e, Pooled)], format, load)
        self._add_gatherings([e for e in plan.outputs if isinstance(e, Jagged | Padded)], load)
        assert len(self.poolings) + len(self.gatherings) <= _MOST_LAUNCHES
        if plan.is_coded:
            largest, bits, power = code_limits(format)
            self.limits = CodeLimits(largest=largest, fraction_bits=bits, lowest_power=power)
            self.coded, self.code = _coded(plan), load(coding.code_rows, format.name)
        if plan.has_scores:
            candidates = plan.features[0]
            [format] = [each for each in FORMATS.values() if each.number == candidates.format]
            self.query_pitch = scoring.query_pitch(candidates.dim)
            self.prepare_queries = load(scoring.prepare_queries, None)
            self.score = load(scoring.score_rows, format.name)

    def _add_poolings(self, outputs: list[Pooled], dtype: RowFormat, load: Load) -> None:
        poolings, entries = [], np.empty(0, pooling.Entry.dtype)
        for output in outputs:
            launches = pooling.launches_of(output.layout)
            for group in launches.groups:
                start = len(entries) + group.first_entry
                poolings.append(
                    Pooling(
                        binary=load(group.kernel, group.format),
                        first=output.source.position,
                        total_dim=output.layout.total_dim,
                        entries=Range(start=start, end=start + group.features),
                        most_words=group.most_words,
                        value_format=_written(dtype).number,
                    )
                )
            entries = np.concatenate([entries, launches.entries])
        self.poolings, self.pool_entries = Span.of(Pooling, poolings), Span(entries, pooling.Entry)

    def _add_gatherings(self, outputs: list[Jagged | Padded], load: Load) -> None:
        alike: dict[tuple[RowFormat | None, RowFormat], list[Gathered]] = {}
        for output in outputs:
            feature, shape = output.source.feature, output.source.shape
            job = gathering.job_shape(shape.format, shape.dim, as_codes=feature.quantized)
            key = None if feature.quantized else shape.format, _written(output.dtype)
            own = Gathered(position=output.source.position, **job._asdict())
            alike.setdefault(key, []).append(own)
        gatherings: list[Gathering] = []
        gathered: list[Gathered] = []
        for (format, dtype), features in alike.items():
            kernel = gathering.gather_values if format else gathering.gather_stored
            gatherings.append(
                Gathering(
                    binary=load(kernel, format and format.name),
                    keeps_codes=format is None,
                    value_format=dtype.number,
                    features=Range(start=len(gathered), end=len(gathered) + len(features)),
                )
            )
            gathered += features
        self.gatherings, self.gathered = Span.of(Gathering, gatherings), Span.of(Gathered, gathered)


def _written(dtype: RowFormat) -> RowFormat:
    """What pooling and gathering write for a reply of this dtype."""
    return dtype if dtype.kind == "plain" else FP32


def _coded(plan: Plan) -> Span[Coded]:
    """In the order in which the CPU codes them, so that both blame the same feature."""
    coded, order = [], plan.order.array.tolist()
    for output in plan.outputs:
        if isinstance(output, Pooled):
            first, columns = output.source.position, output.layout.column_offsets[:-1]
            positions = order[order.index(first) :]
            for number, (position, column) in enumerate(zip(positions, columns, strict=False)):
                coded.append(
                    Coded(position=position, first=first, column=column, scale_column=number)
                )
    recoded = np.flatnonzero(plan.features.array["kind"] == OutputKind.RECODED).tolist()
    return Span.of(Coded, coded + [Coded(position=each, first=each) for each in recoded])


def _tensors(plan: Plan) -> Span[Tensor]:
    gaps = plan.pieces.array[plan.pieces.array["op"] == Op.GAP]
    tensors = Span.zeros(Tensor, len(gaps))
    tensors.array["piece"], origins = gaps, tensors.array["origin"]
    origins[gaps["part"] == Part.LENGTHS] = Origin.KEPT_LENGTHS
    origins[(gaps["feature"] == 0) & plan.has_scores] = Origin.HOST
    origins[gaps["part"] == Part.MISSING_IDS] = Origin.MISSING_IDS
    return tensors

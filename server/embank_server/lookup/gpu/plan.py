"""What a GPU needs to know of a plan, worked out once."""

from typing import NamedTuple

import numpy as np

from embank_kernels.formats import RowFormat
from embank_kernels.gpu.gathering import job_words
from embank_server.lookup import features as fs
from embank_server.lookup.gpu import columns as cs
from embank_server.lookup.outputs import missing, sequences
from embank_server.lookup.outputs.output import Source
from embank_server.lookup.outputs.pooled import Pooled
from embank_server.lookup.outputs.scores import Scores
from embank_server.lookup.outputs.sequences import Jagged, Padded
from embank_server.lookup.plan import KINDS, Plan
from embank_server.lookup.protobuf import template as tp

# The columns of `GpuPlan.tensors`, after those of a `template.Gap`.
COUNTED_BY, UNIT_BYTES, FEATURE, PART, TALLY_COLUMN, ORIGIN = range(6)
# The columns of `GpuPlan.gathers`. The first is its feature's position.
POSITION, LAUNCH, ROW_WORDS, PROGRAM_WORDS, WIDTH = range(5)


class Gather(NamedTuple):
    """One launch, for all the jagged and padded features that it can serve."""

    format: RowFormat | None  # None for those that keep their codes.
    dtype: RowFormat
    first_job: int
    jobs: int


class GpuPlan:
    """A plan as the arrays that the GPU's kernels read.

    Holds no reference to its `plan`, so that it can be cached under that.
    """

    def __init__(self, plan: Plan) -> None:
        self.pooled = [each for each in plan.outputs if isinstance(each, Pooled)]
        self.scores = next((each for each in plan.outputs if isinstance(each, Scores)), None)
        gathered = [each for each in plan.outputs if isinstance(each, Jagged | Padded)]

        self.features = np.zeros((len(plan.features), cs.FEATURE_COLUMNS), np.int64)
        self.features[:, : fs.OPTION_COLUMNS] = plan.options
        for row, feature in zip(self.features, plan.features, strict=True):
            row[cs.PADDED_LENGTH] = row[fs.MAX_LENGTH] * (feature.output == "padded")
            row[cs.PADS_LEFT] = feature.side == "left"
            row[cs.HAS_SLOTS] = KINDS[feature.output] is not Pooled
        self.tensors = np.array([(*gap, self._origin(gap)) for gap in plan.template.gaps], np.int64)

        alike: dict[tuple[RowFormat | None, RowFormat], list[Source]] = {}
        for output in gathered:
            feature, shape = output.source[:2]
            kernel = None if feature.quantized else shape.format, output.dtype
            alike.setdefault(kernel, []).append(output.source)
        self.launches: list[Gather] = []
        jobs: list[tuple[int, ...]] = []
        for launch, ((format, dtype), sources) in enumerate(alike.items()):
            self.launches.append(Gather(format, dtype, len(jobs), len(sources)))
            for source in sources:
                shape = source.shape
                words = job_words(shape.format, shape.dim, as_codes=format is None)
                jobs.append((source.position, launch, *words))
        self.gathers = np.array(jobs, np.int64).reshape(-1, WIDTH + 1)

    def _origin(self, gap: tp.Gap) -> int:
        if gap.part == missing.PART:
            return cs.MISSING_IDS
        if self.scores is not None and gap.feature == self.scores.source.position:
            return cs.FROM_HOST
        return cs.KEPT_LENGTHS if gap.part == sequences.LENGTHS_PART else cs.TENSORS

"""What every kind of output provides."""

from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from embank_server.engine.tables.catalog import TableShape
from embank_server.lookup.features import Feature
from embank_server.lookup.protobuf.template import Piece
from embank_server.lookup.workspace import Workspace


class Source(NamedTuple):
    """A feature in its plan."""

    feature: Feature
    shape: TableShape
    position: int  # In the schema.
    tally_step: int  # From one member's tallies to the next's.
    # How many features of each sort have their bags ahead of this one's in a batch.
    per_sample_ahead: int
    shared_ahead: int

    def bags(self, work: Workspace) -> tuple[int, int]:
        """The first of its bags in the batch, and how many it has."""
        first = self.per_sample_ahead * work.samples + self.shared_ahead * work.count
        return first, work.count if self.feature.shared else work.samples


class Output(Protocol):
    """One field of a reply. It holds no reference to a table's memory."""

    field: int  # Of LookupResponse. Outputs are written in the order of their fields.
    pieces: list[Piece]

    def launch(self, work: Workspace, descriptors: NDArray[np.int64]) -> None:
        """Fills this output's gaps in the batch's replies, on the CPU. See also `gpu/plan.py`."""


class Kind(Protocol):
    """The class of an output."""

    @staticmethod
    def problem(feature: Feature, shape: TableShape) -> str | None:
        """What is wrong with the options that only some outputs have."""

    @classmethod
    def outputs(cls, sources: Sequence[Source], dtype: np.dtype[Any]) -> Sequence[Output]:
        """For features of this kind whose bags are neighbours in a batch."""

"""What every kind of output provides."""

from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np

from embank_server.engine.tables.catalog import TableShape
from embank_server.lookup.features import Feature
from embank_server.lookup.protobuf.template import Slot, Stretch
from embank_server.lookup.records import Counted, Options, Part


class Source(NamedTuple):
    """A feature in its plan."""

    feature: Feature
    shape: TableShape
    position: int  # In the schema.
    options: Options  # Its output completes them.

    def per_bag(self, part: Part) -> Slot:
        return Slot(Counted.ONE if self.feature.shared else Counted.SAMPLES, self.position, part)

    def per_row(self, part: Part) -> Slot:
        return Slot(Counted.RETURNED, self.position, part)


class Output(Protocol):
    """One field of a reply. It holds no reference to a table's memory."""

    field: int  # Of LookupResponse. Outputs are written in the order of their fields.
    template: list[Stretch]


class Kind(Protocol):
    """The class of an output."""

    @staticmethod
    def problem(feature: Feature, shape: TableShape) -> str | None:
        """What is wrong with the options that only some outputs have."""

    @classmethod
    def outputs(cls, sources: Sequence[Source], dtype: np.dtype[Any]) -> Sequence[Output]:
        """For features of this kind whose bags are neighbours in a batch."""

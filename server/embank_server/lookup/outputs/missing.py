"""The ids that a table lacks, for the features that ask to be told."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from embank.v1 import lookup_pb2 as pb
from embank_kernels.cpu.entry import Address, EntryPoint
from embank_server.engine.tables.addressing import Matrix, Vector
from embank_server.lookup import workspace as ws
from embank_server.lookup.features import Feature
from embank_server.lookup.protobuf import template as tp
from embank_server.lookup.raw_memory import copy
from embank_server.lookup.workspace import Workspace

PART = 4  # Of a feature's tally. Those before it belong to the feature's own output.


class MissingIds:
    field = pb.LookupResponse.MISSING_IDS_FIELD_NUMBER

    def __init__(self, features: Sequence[Feature]) -> None:
        positions = [at for at, feature in enumerate(features) if feature.report_missing]
        self._positions, self._tally_step = np.array(positions, np.int64), len(features) + 1
        self.pieces: list[tp.Piece] = []
        for at in positions:
            name = pb.MissingIds(name=features[at].name).SerializeToString()
            ids = pb.MissingIds.IDS_FIELD_NUMBER, np.dtype(np.int64), at, (), at, PART, ws.MISSED
            self.pieces += tp.nested(self.field, [name, *tp.tensor(*ids)])

    def launch(self, work: Workspace, descriptors: NDArray[np.int64]) -> None:
        _copy_ids.compiled(
            work.tallies, self._positions, self._tally_step, work.count, work.missing_ids
        )


@EntryPoint
def _copy_ids(tallies: Matrix, features: Vector, step: int, members: int, ids: Address) -> None:
    for member in range(members):
        for index in range(len(features)):
            own = member * step + features[index]
            source = ids + 8 * tallies[own, ws.MISSED_AT]
            copy(tallies[own, ws.PAYLOAD + PART], source, 8 * tallies[own, ws.MISSED])

"""The ids that a table lacks, for the features that ask to be told."""

from collections.abc import Sequence

import numpy as np

from embank.v1 import lookup_pb2 as pb
from embank_kernels.cpu.entry import EntryPoint
from embank_server.lookup.features import Feature
from embank_server.lookup.protobuf.template import Slot, Stretch, nested, tensor
from embank_server.lookup.raw_memory import copy
from embank_server.lookup.records import Counted, Part, Work


class MissingIds:
    field = pb.LookupResponse.MISSING_IDS_FIELD_NUMBER

    def __init__(self, features: Sequence[Feature]) -> None:
        self.template: list[Stretch] = []
        for position, feature in enumerate(features):
            if feature.report_missing:
                name = pb.MissingIds(name=feature.name).SerializeToString()
                slot = Slot(Counted.MISSED, position, Part.MISSING_IDS)
                ids = tensor(pb.MissingIds.IDS_FIELD_NUMBER, np.dtype(np.int64), slot)
                self.template += nested(self.field, [name, *ids])


@EntryPoint
def list_missing_ids(work: Work, position: int) -> None:
    for request in work.members[: work.member_count]:
        tally = request.tallies[position]
        ids = work.missing_ids[tally.first_missing : tally.first_missing + tally.found.missed]
        copy(tally.parts[Part.MISSING_IDS], ids.address, 8 * len(ids))

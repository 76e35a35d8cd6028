"""The shards' replies, joined into the very bytes that one server would send."""

from collections.abc import Iterator, Sequence
from itertools import accumulate, groupby
from typing import Any, NamedTuple

import numpy as np

from embank.fields import read_fields, read_integers
from embank.v1.lookup_pb2 import LookupResponse, Pooled, StageTime
from embank.v1.tensor_pb2 import Tensor
from embank_server.lookup.outputs import pooled
from embank_server.lookup.plan import KINDS
from embank_server.router.route import Route
from embank_server.rpc.pieces import Pieces, nested, tensor

_SHARED_POOLED = LookupResponse.SHARED_POOLED_FIELD_NUMBER
_POOLED = LookupResponse.POOLED_FIELD_NUMBER
_SEQUENCES = LookupResponse.SEQUENCES_FIELD_NUMBER
_VERSION = LookupResponse.VERSION_FIELD_NUMBER
_MISSING_COUNTS = LookupResponse.MISSING_COUNTS_FIELD_NUMBER
_STAGE_TIMES = LookupResponse.STAGE_TIMES_FIELD_NUMBER
_COLUMN_OFFSETS = Pooled.COLUMN_OFFSETS_FIELD_NUMBER
_VALUES = Pooled.VALUES_FIELD_NUMBER
_DATA = Tensor.DATA_FIELD_NUMBER

Fields = dict[int, list[Any]]  # Of one message, as `read_fields` gives them.
_Place = tuple[int, int]  # A part, and a position among that part's features of the same kind.


class _Columns(NamedTuple):
    """Where the columns of one pooled tensor come from, in runs of neighbours."""

    given: dict[int, bytes]  # Each part's own column offsets, for which the rest holds.
    widths: dict[int, int]
    offsets_field: bytes
    parts: list[int]
    cuts: list[tuple[slice, slice]]


class Joiner:
    """For the replies of one route. May be used from any thread."""

    def __init__(self, route: Route) -> None:
        self.route = route
        places: dict[int, list[tuple[int, _Place]]] = {}
        for number, part in enumerate(route.parts):
            counts: dict[int, int] = {}
            for at in part.features:
                feature = route.plan.features[at]
                field, is_pooled = _SEQUENCES, KINDS[feature.output] is pooled.Pooled
                if is_pooled and feature.shared:
                    field = _SHARED_POOLED
                elif is_pooled:
                    field = _POOLED
                counts[field] = counts.get(field, -1) + 1
                places.setdefault(field, []).append((at, (number, counts[field])))
        self._places = {
            field: [place for _, place in sorted(places[field])] for field in sorted(places)
        }
        self._columns: dict[int, _Columns] = {}

    def join(self, replies: Sequence[Fields], batch_size: int) -> Pieces:
        """`replies` are of one version, in the order of the route's parts."""
        pieces: Pieces = []
        for field, places in self._places.items():
            if field == _SEQUENCES:
                for part, position in places:
                    pieces += nested(field, [replies[part][field][position]])
            else:
                bags = batch_size if field == _POOLED else 1
                pieces += nested(field, self._pooled(field, replies, bags))
        rest = LookupResponse(
            version=version_of(replies[0]),
            missing_counts=self._missing_counts(replies),
            stage_times=_slowest_stages(replies),
        )
        return [*pieces, rest.SerializeToString()]

    def _pooled(self, field: int, replies: Sequence[Fields], bags: int) -> Pieces:
        """Widths come from the replies: a table may have been replaced since it was listed."""
        found = {
            at: read_fields(each[field][0]) for at, each in enumerate(replies) if field in each
        }
        given = {at: bytes(each[_COLUMN_OFFSETS][0]) for at, each in found.items()}
        columns = self._columns.get(field)
        if columns is None or columns.given != given:
            columns = self._columns[field] = _columns(self._places[field], given)
        arrays = {}
        for at, fields in found.items():
            values = read_fields(fields[_VALUES][0])
            data = values.get(_DATA, [b""])[0]
            arrays[at] = np.ndarray((bags, columns.widths[at]), self.route.plan.dtype, data)
        runs: Iterator[Any] = map(
            np.ndarray.__getitem__, map(arrays.__getitem__, columns.parts), columns.cuts
        )
        joined = np.concatenate(list(runs), axis=1)
        return [columns.offsets_field, *tensor(_VALUES, joined)]

    def _missing_counts(self, replies: Sequence[Fields]) -> list[int] | None:
        counts = None
        for part, reply in zip(self.route.parts, replies, strict=True):
            if packed := reply.get(_MISSING_COUNTS):
                counts = np.zeros(len(self.route.plan.features), int) if counts is None else counts
                field = b"".join(nested(_MISSING_COUNTS, packed))
                counts[part.features] = list(LookupResponse.FromString(field).missing_counts)
        return None if counts is None else list(counts.tolist())


def version_of(reply: Fields) -> int:
    return int(reply[_VERSION][-1])


def _columns(places: Sequence[_Place], given: dict[int, bytes]) -> _Columns:
    offsets = {part: read_integers([memoryview(packed)]) for part, packed in given.items()}
    dims = [offsets[part][position + 1] - offsets[part][position] for part, position in places]
    parts, cuts = [], []
    for part, neighbours in groupby(places, key=lambda place: place[0]):
        run = [position for _, position in neighbours]
        parts.append(part)
        cuts.append(np.s_[:, offsets[part][run[0]] : offsets[part][run[-1] + 1]])
    field = Pooled(column_offsets=[0, *accumulate(dims)]).SerializeToString()
    return _Columns(given, {part: each[-1] for part, each in offsets.items()}, field, parts, cuts)


def _slowest_stages(replies: Sequence[Fields]) -> list[StageTime]:
    """Shards work side by side, so the longest time of each stage is the one that counts."""
    seconds: dict[str, float] = {}
    for reply in replies:
        for message in reply.get(_STAGE_TIMES, ()):
            time = StageTime.FromString(bytes(message))
            seconds[time.stage] = max(seconds.get(time.stage, 0.0), time.seconds)
    return [StageTime(stage=stage, seconds=longest) for stage, longest in seconds.items()]

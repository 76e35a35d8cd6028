"""The shards' replies, joined into the very bytes that one server would send."""

import ctypes
from collections.abc import Callable, Sequence
from itertools import accumulate, groupby
from typing import Any, NamedTuple, cast

import numpy as np
from numpy.typing import NDArray

from embank.fields import read_fields, read_integers
from embank.v1.lookup_pb2 import LookupResponse, Pooled, StageTime
from embank.v1.tensor_pb2 import Tensor
from embank_server.lookup.outputs import pooled
from embank_server.lookup.plan import KINDS
from embank_server.router.route import Route
from embank_server.rpc.pieces import Pieces, Slot, nested, size_of, tensor
from embank_server.transport.inbox import address_of, new_bytes

_SHARED_POOLED = LookupResponse.SHARED_POOLED_FIELD_NUMBER
_POOLED = LookupResponse.POOLED_FIELD_NUMBER
_SEQUENCES = LookupResponse.SEQUENCES_FIELD_NUMBER
_MISSING_IDS = LookupResponse.MISSING_IDS_FIELD_NUMBER
_VERSION = LookupResponse.VERSION_FIELD_NUMBER
_MISSING_COUNTS = LookupResponse.MISSING_COUNTS_FIELD_NUMBER
_STAGE_TIMES = LookupResponse.STAGE_TIMES_FIELD_NUMBER
_COLUMN_OFFSETS = Pooled.COLUMN_OFFSETS_FIELD_NUMBER
_VALUES = Pooled.VALUES_FIELD_NUMBER
_DATA = Tensor.DATA_FIELD_NUMBER
_WRITABLE = 0x200
_view_memory = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.c_ssize_t, ctypes.c_int)(
    ("PyMemoryView_FromMemory", ctypes.pythonapi)
)

Fields = dict[int, list[Any]]  # Of one message, as `read_fields` gives them.
_Place = tuple[int, int]  # A part, and a position among that part's features of the same kind.


class _Columns(NamedTuple):
    """Where the bytes of one pooled tensor's rows come from, in runs of neighbouring features."""

    given: tuple[bytes, ...]  # Each part's own column offsets, for which the rest holds.
    bags: int
    head: bytes  # All of the field but the tensor's data.
    row_bytes: dict[int, int]  # By part.
    runs: list[tuple[int, tuple[slice, slice]]]  # A part, and a cut of its rows.


class _Pooled(NamedTuple):
    """A pooled tensor that is yet to be joined."""

    runs: list[NDArray[np.uint8]]
    shape: tuple[int, int]
    nbytes: int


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
                for each in (field, _MISSING_IDS) if feature.report_missing else (field,):
                    counts[each] = counts.get(each, -1) + 1
                    places.setdefault(each, []).append((at, (number, counts[each])))
        self._places = {
            field: [place for _, place in sorted(places[field])] for field in sorted(places)
        }
        self._columns: dict[int, _Columns] = {}

    def join(
        self, replies: Sequence[Fields], batch_size: int, envelope: Callable[[int], bytes]
    ) -> bytes:
        """`replies` are of one version, in the order of the route's parts. `envelope` gives what
        precedes a reply of that size. Each tensor is copied once, straight to its place."""
        pieces: Pieces = []
        for field, places in self._places.items():
            if field in (_SEQUENCES, _MISSING_IDS):
                for part, position in places:
                    pieces += nested(field, [replies[part][field][position]])
            else:
                bags = batch_size if field == _POOLED else 1
                pieces += self._pooled(field, replies, bags)
        rest = LookupResponse(
            version=replies[0][_VERSION][-1],
            missing_counts=self._missing_counts(replies),
            stage_times=_slowest_stages(replies),
        )
        pieces.append(rest.SerializeToString())
        size_bytes = size_of(pieces)
        head = envelope(size_bytes)
        return _write([head, *pieces], len(head) + size_bytes)

    def _pooled(self, field: int, replies: Sequence[Fields], bags: int) -> Pieces:
        """Widths come from the replies: a table may have been replaced since it was listed."""
        found = {
            at: read_fields(each[field][0]) for at, each in enumerate(replies) if field in each
        }
        given = tuple([bytes(each[_COLUMN_OFFSETS][0]) for each in found.values()])
        columns = self._columns.get(field)
        if columns is None or columns.given != given or columns.bags != bags:
            columns = self._columns[field] = self._lay_out(field, list(found), given, bags)
        arrays = {}
        for at, fields in found.items():
            data = read_fields(fields[_VALUES][0]).get(_DATA, [b""])[0]
            arrays[at] = np.ndarray((bags, columns.row_bytes[at]), np.uint8, data)
        row_bytes = sum(columns.row_bytes.values())
        runs = [arrays[part][cut] for part, cut in columns.runs]
        return [columns.head, _Pooled(runs, (bags, row_bytes), bags * row_bytes)]

    def _lay_out(
        self, field: int, parts: list[int], given: tuple[bytes, ...], bags: int
    ) -> _Columns:
        places, dtype = self._places[field], self.route.plan.dtype
        offsets = {
            part: read_integers([memoryview(packed)])
            for part, packed in zip(parts, given, strict=True)
        }
        dims = [offsets[part][position + 1] - offsets[part][position] for part, position in places]
        runs = []
        for part, neighbours in groupby(places, key=lambda place: place[0]):
            run = [position for _, position in neighbours]
            start, end = (offsets[part][at] * dtype.itemsize for at in (run[0], run[-1] + 1))
            runs.append((part, np.s_[:, start:end]))
        joined_offsets = Pooled(column_offsets=[0, *accumulate(dims)]).SerializeToString()
        *head, _ = nested(field, [joined_offsets, *tensor(_VALUES, Slot(dtype, (bags, sum(dims))))])
        row_bytes = {part: each[-1] * dtype.itemsize for part, each in offsets.items()}
        return _Columns(given, bags, b"".join(head), row_bytes, runs)

    def _missing_counts(self, replies: Sequence[Fields]) -> list[int] | None:
        counts = None
        for part, reply in zip(self.route.parts, replies, strict=True):
            if packed := reply.get(_MISSING_COUNTS):
                counts = np.zeros(len(self.route.plan.features), int) if counts is None else counts
                field = b"".join(nested(_MISSING_COUNTS, packed))
                counts[part.features] = list(LookupResponse.FromString(field).missing_counts)
        return None if counts is None else list(counts.tolist())


def _write(pieces: Pieces, size_bytes: int) -> bytes:
    message = new_bytes(None, size_bytes)
    view, at = _view_memory(address_of(message), size_bytes, _WRITABLE), 0
    for piece in pieces:
        if isinstance(piece, _Pooled):
            np.concatenate(piece.runs, axis=1, out=np.ndarray(piece.shape, np.uint8, view, at))
            at += piece.nbytes
        else:
            view[at : at + len(piece)] = piece
            at += len(piece)
    return cast(bytes, message)


def _slowest_stages(replies: Sequence[Fields]) -> list[StageTime]:
    """Shards work side by side, so the longest time of each stage is the one that counts."""
    seconds: dict[str, float] = {}
    for reply in replies:
        for message in reply.get(_STAGE_TIMES, ()):
            time = StageTime.FromString(bytes(message))
            seconds[time.stage] = max(seconds.get(time.stage, 0.0), time.seconds)
    return [StageTime(stage=stage, seconds=longest) for stage, longest in seconds.items()]

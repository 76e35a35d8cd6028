"""One search, from its arrival to its reply. Its queries may take several scans."""

import time
from concurrent.futures import Future
from typing import NamedTuple

import numpy as np

from embank.v1 import lookup_pb2 as pb
from embank_kernels.backend import METRICS
from embank_server.engine.tables.snapshot import Snapshot
from embank_server.engine.tables.table import LoadedTable
from embank_server.errors import Refusal, invalid, quoted
from embank_server.limits import Limits
from embank_server.lookup.features import Feature
from embank_server.lookup.plan import Plan
from embank_server.lookup.solo import Question, SoloSteps, TooEarly
from embank_server.search.messages import Found, SearchRequest, write_reply

# If the table has this many rows for each of `within`, the scan reads only those of its ids.
_FEW_WITHIN = 24


class Target(NamedTuple):
    """What a scan reads. Jobs that agree in its `key` share one."""

    snapshot: Snapshot
    table: LoadedTable
    only_within: LoadedTable | None

    @property
    def key(self) -> tuple[int, int, int]:
        return self.snapshot.version, id(self.table), id(self.only_within)

    @property
    def size_bytes(self) -> int:
        return (self.only_within or self.table).rows * self.table.entry.stride


class _OneVersion(NamedTuple):
    newest: Snapshot

    def find(self, version: int, min_version: int) -> Snapshot:
        return self.newest


class Job:
    """Raises the request's Refusal, or TooEarly. Cancelling `reply` calls it off.

    Until it is started, it reads the newest version that its request allows, and so can join any
    scan of its table.
    """

    target: Target

    def __init__(self, question: Question, limits: Limits, caller: int = 0) -> None:
        self.caller, self.arrived_at = caller, time.monotonic()
        self.reply: Future[bytes] = Future()
        self.request = SearchRequest(question.body)
        self.queries_left, self.is_started = self.request.batch_size, False
        self._question, self._limits, self._schema = question, limits, self.request.schema()
        self._parts: list[Found] = []
        self._plan: Plan | None = None
        self.aim()

    def aim(self) -> None:
        """Finds its tables as they are now."""
        request, question = self.request, self._question
        snapshot = question.versions.find(request.version, request.min_version)
        if snapshot is None:
            raise TooEarly(request.version, request.min_version)
        plan = question.plan(self._schema, request.key.reply_dtype, snapshot.catalog)
        if plan is self._plan and snapshot is self.target.snapshot:
            return
        if plan is not self._plan:
            self.reply_bytes, self._plan = request.read(plan, self._limits), plan
        feature, search = plan.schema[0], plan.features[0]
        tables = [*snapshot.tables.values()]
        table, self.within = tables[search.table], None
        _check_share(feature, table)
        if len(request.exclusions) and table.entry.has_string_ids and not feature.string_ids:
            raise invalid(
                f"table {quoted(feature.table)} has string ids, and those to exclude are integers; "
                "give the strings (--strings), or if these are their hashes say so: Hashed(ids), "
                "--hashed or string_ids"
            )
        if feature.within:
            self.within = tables[plan.within]
            _check_within(feature, table, self.within)
        is_few = self.within is not None and self.within.rows * _FEW_WITHIN < table.rows
        self.target = Target(snapshot, table, self.within if is_few else None)
        self.metric, self.top_k = METRICS.index(feature.metric or "dot"), search.top_k
        self._is_pooled = len(plan.schema) > 1

    def start(self, steps: SoloSteps) -> None:
        """Settles on the version of its last `aim`, and makes its queries ready."""
        request, self._pooled = self.request, None
        self.is_started, self._started_at = True, time.monotonic()
        if self._is_pooled:
            versions = _OneVersion(self.target.snapshot)
            reply = steps.message(Question(request.pooling(), versions, self._question.plan))
            self._pooled = pb.LookupResponse.FromString(reply)
        self.vectors = request.vectors(self._pooled).reshape(-1, self.target.table.entry.dim)
        ids, lengths = request.exclusions, request.exclusion_lengths
        if len(ids):  # Each query's must ascend.
            ids = ids[np.lexsort((ids, np.arange(len(lengths)).repeat(lengths)))]
            self.exclusion_addresses = ids.ctypes.data + 8 * (lengths.cumsum() - lengths)
        self.exclusions = ids

    def add(self, found: Found) -> None:
        """The results of its next queries."""
        self._parts.append(found)
        self.queries_left -= len(found.lengths)

    def answer(self) -> bytes:
        waited_s, took_s = self._started_at - self.arrived_at, time.monotonic() - self._started_at
        seconds = {"queue": waited_s, "search": took_s} if self.request.wants_times else None
        read = self.target.snapshot
        return write_reply(read.version, read.later_erasure, self._parts, self._pooled, seconds)


def _check_share(feature: Feature, table: LoadedTable) -> None:
    """The best of a part of the table must never pass for the best of it all."""
    count, share = len(table.entry.partitions), table.share
    asked_count, first, end = feature.partitions or (count, 0, count)
    if table.is_partial and not (
        asked_count == count and share.start <= first and end <= share.stop
    ):
        message = (
            f"this shard has only {len(share)} of the {count} partitions of table "
            f"{quoted(feature.table)}; search through a router that has all of the shards"
        )
        where = {"partitions": count, "keyed": int(table.entry.keyed)}
        raise Refusal("WRONG_SHARD", message, feature=feature.name, table=feature.table, **where)


def _check_within(feature: Feature, table: LoadedTable, within: LoadedTable) -> None:
    own, other = table.entry, within.entry
    names = f"table {quoted(feature.table)} and its `within` {quoted(feature.within or '')}"
    if {own.has_string_ids, other.has_string_ids} == {True, False}:
        raise invalid(f"of {names}, one has string ids and the other integers")
    is_alike = (len(own.partitions), own.keyed) == (len(other.partitions), other.keyed)
    if within.is_partial and not is_alike:
        raise invalid(
            f"{names} are split among the shards in different ways; import the second without "
            "partitions, or with as many as the first and keyed or dense as that is"
        )

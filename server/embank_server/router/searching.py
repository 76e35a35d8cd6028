"""A search through a router: the shares of a table are searched side by side, and merged."""

from collections.abc import Awaitable, Callable, Sequence

import numpy as np

from embank.v1 import lookup_pb2 as pb
from embank_server.errors import Refusal, invalid, quoted
from embank_server.lookup.plan import Plan
from embank_server.lookup.request import LoneRequest
from embank_server.router.fan_out import Answer, Lag, Question
from embank_server.router.shards.shard import Shard
from embank_server.router.shards.table_map import NOBODY, TableMap
from embank_server.search.messages import Found, SearchRequest, tensor_fields, write_reply

_ATTEMPTS = 8  # At having the query's shards and the table's agree on a version.
_FIELDS = pb.LookupRequest

Pool = Callable[[LoneRequest], Awaitable[pb.LookupResponse]]
Ask = Callable[[list[Question], int, int], Awaitable[list[Answer]]]  # With the two versions.


class Shares:
    """Which shards search a schema's table, and what each is asked."""

    def __init__(self, schema: bytes, plan: Plan, tables: TableMap) -> None:
        self.plan, feature = plan, plan.schema[0]
        sent = pb.Schema.FromString(schema).features[0]
        sent.real_table = tables.real_table(feature.table)
        sent.real_within = feature.within and tables.real_table(feature.within)
        self.schemas: dict[Shard, bytes] = {}
        for shard, partitions in _searchers(feature.table, feature.within, tables).items():
            if partitions is not None:
                sent.partitions.CopyFrom(partitions)
            request = pb.LookupRequest(schema=pb.Schema(features=[sent]))
            self.schemas[shard] = request.SerializeToString()

    async def search(
        self, request: SearchRequest, pool: Pool, ask: Ask, lag: Lag, deadline: float
    ) -> tuple[list[Answer], pb.LookupResponse | None]:
        """The shards' answers, and the lookup of the queries if they are bags."""
        version, least, shards = request.version, request.min_version, list(self.schemas)
        if len(self.plan.schema) == 1:
            return await ask(self._questions(request, None), version, least), None
        pooling, attempts, erased_at = LoneRequest(request.pooling()), _ATTEMPTS, 0
        while True:  # Both rounds must read one version, with the same erasures.
            if not version and lag.is_among(shards):
                version = lowest if (lowest := min(s.version for s in shards)) >= least else 0
            pooling.version, pooling.min_version = version, max(version, least, erased_at)
            try:
                pooled = await pool(pooling)
                wanted, version = 0 if version else pooled.version, pooled.version
                erased_at = max(version, pooled.erased_at, pooling.min_version)
                async with lag.patience(shards, least, deadline, wanted):
                    return await ask(self._questions(request, pooled), version, erased_at), pooled
            except TimeoutError:
                lag.note(shards, version)
                version = erased_at = 0
            except Refusal as error:
                attempts, told = attempts - 1, error.metadata
                is_pinned = request.version and (request.min_version or "erased_at" not in told)
                if error.reason != "VERSION_EXPIRED" or is_pinned or not attempts:
                    raise
                if "erased_at" in told:
                    erased_at = int(str(told["erased_at"]))
                else:
                    version, least, erased_at = 0, int(str(told["version"])), 0

    def merge(
        self, request: SearchRequest, answers: Sequence[Answer], pooled: pb.LookupResponse | None
    ) -> bytes:
        replies = [pb.LookupResponse.FromString(bytes(each.reply)) for each in answers]
        seconds: dict[str, float] = {}
        for time in (time for reply in replies for time in reply.stage_times):
            seconds[time.stage] = max(time.seconds, seconds.get(time.stage, 0))
        feature, parts = self.plan.schema[0], [_found_in(each.scores) for each in replies]
        if len(parts) > 1:
            parts = [_best_of(parts, feature.top_k or 0, is_least_best=feature.metric == "l2")]
        return write_reply(answers[0].version, answers[0].erased_at, parts, pooled, seconds)

    def _questions(
        self, request: SearchRequest, pooled: pb.LookupResponse | None
    ) -> list[Question]:
        head = pb.LookupRequest(
            batch_size=request.batch_size, report_stage_times=bool(request.wants_times)
        )
        tensors = {
            _FIELDS.IDS_FIELD_NUMBER: request.exclusions,
            _FIELDS.LENGTHS_FIELD_NUMBER: request.exclusion_lengths,
            _FIELDS.QUERIES_FIELD_NUMBER: request.vectors(pooled),
        }
        pieces = [head.SerializeToString(), *tensor_fields(tensors)]
        return [Question(shard, [schema, *pieces]) for shard, schema in self.schemas.items()]


def _searchers(table: str, within: str, tables: TableMap) -> dict[Shard, pb.Partitions | None]:
    """With the partitions that each must cover, unless it has them all."""
    whole, owners = tables.whole_holders(table), tables.owners(table)
    if able := [shard for shard in whole if not within or shard in tables.whole_holders(within)]:
        return {able[0]: None}
    if len(lost := np.flatnonzero(owners == NOBODY)):
        where = f"partition {lost[0]} of the {len(owners)} of table {quoted(table)}"
        raise Refusal("NOT_SERVING", f"no shard holds {where}; see `serve --partition`")
    searchers: dict[Shard, pb.Partitions | None] = {}
    for number in np.unique(owners).tolist():
        shard, own = tables.shards[number], np.flatnonzero(owners == number).tolist()
        if within and shard not in tables.holders(within):
            raise invalid(
                f"a shard of table {quoted(table)} does not hold its `within` {quoted(within)}; "
                "add that to the shard's --tables"
            )
        searchers[shard] = pb.Partitions(count=len(owners), first=own[0], end=own[-1] + 1)
    return searchers


def _found_in(scores: pb.Scores) -> Found:
    lengths, ids = np.frombuffer(scores.lengths.data, np.int32), scores.ids.data
    return Found(lengths, np.frombuffer(ids, np.int64), np.frombuffer(scores.values.data, "f4"))


def _best_of(parts: Sequence[Found], top_k: int, is_least_best: bool) -> Found:
    """NumPy sorts as a server does: NaN last, and both zeros alike."""
    count = len(parts[0].lengths)
    queries = np.concatenate([np.arange(count).repeat(part.lengths) for part in parts])
    ids = np.concatenate([part.ids for part in parts])
    scores = np.concatenate([part.scores for part in parts])
    order = np.lexsort((ids, queries))
    is_new = np.ones(len(order), bool)  # Shares may overlap.
    is_new[1:] = (np.diff(queries[order]) != 0) | (np.diff(ids[order]) != 0)
    order = order[is_new]
    order = order[np.lexsort((scores[order] if is_least_best else -scores[order], queries[order]))]
    lengths = np.bincount(queries[order], minlength=count)
    order = order[np.arange(len(order)) - (lengths.cumsum() - lengths).repeat(lengths) < top_k]
    return Found(np.minimum(lengths, top_k).astype(np.int32), ids[order], scores[order])

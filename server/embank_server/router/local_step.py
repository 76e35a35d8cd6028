"""Runs a server's own step in the router, over rows that were fetched from the shards.

So pooling, scores, `missing` and every error come out as on one server, by the same code.
"""

from typing import Self

from embank_kernels.records import Span
from embank_server.engine.tables.catalog import Catalog
from embank_server.engine.tables.descriptors import Descriptor
from embank_server.engine.tables.snapshot import Snapshot
from embank_server.lookup.plan import Plan
from embank_server.lookup.request import LoneRequest
from embank_server.lookup.solo import Question, SoloSteps
from embank_server.router.fan_out import Answer
from embank_server.router.fetching import Fetch, Sources


class _Fetched(Snapshot):
    """All that a step reads of a snapshot. It is the only version, since the shards have seen to
    the request's wishes."""

    def __init__(self, read: Answer, catalog: Catalog, descriptors: Span[Descriptor]) -> None:
        self.version, self.erased_at = read.version, read.erased_at
        self.catalog, self.descriptors = catalog, descriptors

    @property
    def newest(self) -> Self:
        return self

    def find(self, version: int, min_version: int) -> Self:
        return self


class LocalPlan:
    """A schema compiled against fetched tables of certain shapes."""

    def __init__(self, sources: Sources, fetch: Fetch) -> None:
        shapes = fetch.shapes()
        self.catalog = Catalog(shapes)
        self.plan = Plan(sources.plan.schema, self.catalog, sources.plan.value_dtype)
        strides = [each.format.stride(each.dim) for each in shapes.values()]
        self.strides, self.widest_stride = Span.of(int, strides), max(strides)

    def answer(
        self, steps: SoloSteps, request: LoneRequest, tag: int | None, fetch: Fetch, read: Answer
    ) -> bytes:
        """The whole message for the caller, with the versions of `read`. Raises its Refusal."""
        fetch.collect(self.strides)
        tables = _Fetched(read, self.catalog, fetch.descriptors)
        return steps.message(Question(request.source, tables, lambda *_: self.plan, tag))

"""The step in this process, on one snapshot, without a transport or an event loop."""

from time import monotonic_ns
from types import SimpleNamespace

from embank_server.lookup.plan import Plan
from embank_server.lookup.step import Step
from embank_server.monitoring.metrics import ServerMetrics
from embank_server.rpc import decoding
from embank_server.transport import interface
from embank_server.transport.inbox import ObjectBatch


class Stepper:
    def __init__(self, device, limits, new_batch=ObjectBatch):
        self._limits, self._new_batch = limits, new_batch
        self._versions = SimpleNamespace(newest=None, find=lambda *_: None)
        self.step = Step(self, self._versions, device, limits, ServerMetrics())

    def outcomes(self, snapshot, requests, kind=interface.Kind.UNARY):
        """For each message, its replies, its errors, and None for each request set aside."""
        self._versions.newest = snapshot
        waiting = lookups = [_Lookup(each, kind) for each in requests]
        while waiting:
            batch = self._new_batch(self.step, waiting)
            batch.run()
            batch.settle()
            waiting = [each for each in waiting if each.is_open]
        return [each.outcomes for each in lookups]

    def plan(self, schema, dtype, catalog):
        features = decoding.decode_schema(schema, self._limits)
        return Plan(features, catalog, decoding.reply_dtype(dtype))

    def check_schema_size(self, size_bytes):
        decoding.check_schema_size(size_bytes, self._limits)

    def refuse(self, batch, request, error):
        batch.message(request.reply.message).outcomes.append(error)

    def set_aside(self, batch, request):
        assert request.state.is_set_aside
        self.refuse(batch, request, None)


class _Lookup:
    offset = tag = caller = 0
    is_gone, is_open = False, True
    deadline_ns = interface.NO_DEADLINE

    def __init__(self, body, kind):
        self.body, self.kind, self.outcomes = body, kind, []
        self.send = self.outcomes.append
        self.read_ns = monotonic_ns()
        self.queued_ns = self.read_ns + 10**12  # Never shed.

    def reserve(self, size_bytes):
        return True

    def resume(self, offset):
        self.offset = offset

    def close(self):
        self.is_open = False

"""A request outside a step, as a router or a search reads it: by the step's decoder and checks."""

import ctypes

from embank_kernels.cpu.entry import EntryPoint
from embank_kernels.records import Span
from embank_server.limits import Limits
from embank_server.lookup.checks import check_request
from embank_server.lookup.errors import explain
from embank_server.lookup.plan import Plan
from embank_server.lookup.protobuf.decode import read_request
from embank_server.lookup.protobuf.frame import forecast
from embank_server.lookup.records import PlanRecord, Request, Tally
from embank_server.transport.inbox import address_of
from embank_server.transport.interface import Bytes

_UINT64 = 2**64 - 1


class LoneRequest(Request):
    """One lookup, decoded in place.

    Unless it `is_usual`, protobuf must parse it, and nothing else here is valid.
    """

    def __init__(self, body: Bytes) -> None:
        self.source = body  # The buffers point into it.
        self.body.address, self.body.count = address_of(body), len(body)
        self.is_usual = read_request(self)
        self.version, self.min_version = self.key.version & _UINT64, self.key.min_version & _UINT64

    def schema(self) -> bytes:
        return ctypes.string_at(self.key.schema.address, self.key.schema.count)

    def check(self, plan: Plan, limits: Limits) -> int:
        """Refuses what a server would refuse before it looks at an id. Returns the most bytes that
        the reply's tensors can have."""
        self.tallies = Span.empty(Tally, len(plan.schema))
        if not _check(self, plan, limits.max_ids) and (refusal := explain(self, plan, limits)):
            raise refusal
        return int(self.tensor_bytes)


@EntryPoint
def _check(request: Request, plan: PlanRecord, max_ids: int) -> bool:
    is_good = check_request(request, plan, max_ids)
    if is_good:
        forecast(request, plan, 0)
    return is_good

"""The limits that a transport enforces, and the messages of its refusals."""

import os
import resource

from embank_server.access.callers import UNKNOWN_TOKEN
from embank_server.errors import OVERLOADS, Refusal, no_room
from embank_server.limits import MIB
from embank_server.rpc.hosting.methods import METHODS
from embank_server.rpc.hosting.watchdog import FATAL_TICKS, TICK_S
from embank_server.settings import HostSettings
from embank_server.transport.interface import Held, Rules

PING_AFTER_S, PING_TIMEOUT_S = 18.0, 10.0
_FILES_KEPT_FREE = 256  # For the store, the metrics port and the connections to shards.

REFUSALS = {name: no_room(name) for name in OVERLOADS} | {
    "starting": Refusal("NOT_SERVING", "the server is starting"),
    "stopping": Refusal("NOT_SERVING", "the server is stopping"),
    "age": Refusal("NOT_SERVING", "the stream has reached its age; open a new one"),
    "no_token": Refusal("BAD_TOKEN", "this call needs the header `authorization: Bearer TOKEN`"),
    "unknown_token": Refusal("BAD_TOKEN", UNKNOWN_TOKEN),
}


def rules_of(settings: HostSettings) -> Rules:
    limits = settings.limits
    files = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    traced = "" if "OTEL_TRACES_SAMPLER" in os.environ else "traceparent"
    return Rules(
        methods=list(METHODS.values()),
        request_bytes=limits.max_request_bytes,
        held=Held(limits.max_queued_bytes, limits.max_queued_requests, limits.max_streams),
        held_by_health=Held(64 * MIB, 16_384, 0),
        overhead_bytes=1024,
        stream_bytes=limits.stream_bytes,
        stream_messages=min(1024, limits.max_queued_requests // 4 + 1),
        bundle_bytes=MIB,
        window_bytes=min(max(limits.max_queued_bytes // 1024, 64 << 10), 4 * MIB),
        connections=min(files - min(files // 2, _FILES_KEPT_FREE), 1 << 20),
        stall_s=limits.max_stream_stall_s,
        backlog_s=limits.backlog_s,
        ping_after_s=PING_AFTER_S,
        ping_timeout_s=PING_TIMEOUT_S,
        frozen_s=FATAL_TICKS * TICK_S,
        age_s=settings.max_connection_age_s,
        traced=None if settings.trace_endpoint is None else traced,
    )

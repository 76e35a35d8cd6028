"""What one process accepts. Each field is a flag of the same name."""

from dataclasses import dataclass, field
from typing import Any

MIB = 1 << 20
_MESSAGE = 2047 * MIB  # Protobuf allows 2 GiB.


def _limit(default: int, meaning: str, most: int | None = None) -> Any:
    return field(default=default, metadata={"help": meaning, "most": most})


@dataclass(frozen=True)
class Limits:
    max_request_bytes: int = _limit(
        128 * MIB, "The largest message that the server reads.", _MESSAGE
    )
    max_reply_bytes: int = _limit(256 * MIB, "The most tensor bytes in one reply.", _MESSAGE)
    max_ids: int = _limit(1 << 23, "The most ids, or bags, in one lookup or upsert.")
    max_features: int = _limit(4096, "The most features in one schema, or tables in one upsert.")
    max_queued_requests: int = _limit(8192, "The most requests accepted and not yet answered.")
    max_queued_bytes: int = _limit(
        1024 * MIB, "The most bytes that accepted requests and their replies take."
    )
    max_queue_wait_ms: int = _limit(500, "Refuse lookups that would wait longer for the engine.")
    max_streams: int = _limit(1024, "The most open lookup streams.")
    max_stream_bytes: int = _limit(
        32 * MIB,
        "Stop reading a stream with this much unanswered, or an eighth of --max-queued-bytes.",
    )
    max_stream_stall_s: int = _limit(
        10, "End a call whose client sends or reads under 64 KiB of a message in this time."
    )

    @property
    def backlog_s(self) -> float:
        """A lookup that is expected to wait for longer than this is refused at once."""
        return self.max_queue_wait_ms / 2000

    @property
    def plan_bytes(self) -> int:
        """The memory for compiled schemas."""
        return self.max_queued_bytes // 4

    @property
    def stream_bytes(self) -> int:
        """A stream that merely runs ahead is slowed down well before its share would refuse it."""
        return min(self.max_stream_bytes, self.max_queued_bytes // 8)

"""The lookups that wait for a step, in a queue for each caller.

The next turn goes to the caller that has used the least of the engine's time, divided by its share.
Time is measured, so large requests and failing ones count for what they cost. A caller that was
idle has saved nothing up: it starts level with the one that had the last turn.

A caller's connections take turns by bytes. A message's position is that of its connection's last
one, or else the front of the queue, plus its size. With the front at 0, three messages of 100 bytes
from one connection get 100, 200 and 300, and then one of 150 from another goes second. The rest
of a stream's message moves back only by the size of the part that was answered.

A new message's expected wait is the bytes ahead of it, at the pace that the queue has moved while
it has stood. So a burst that an idle engine gets is never refused on the strength of old figures.

The native transport does the same, in `queue.rs`.
"""

import heapq
import itertools
from collections import defaultdict
from collections.abc import Collection, Hashable
from dataclasses import dataclass, field
from time import monotonic_ns
from typing import Generic, Protocol, TypeVar

_PACE_WINDOW_NS = 10**9


class Queued(Protocol):
    place: tuple[int, int]  # Its position, and a serial number that breaks ties.
    queued_ns: int

    @property
    def caller(self) -> int: ...
    @property
    def connection_id(self) -> Hashable: ...
    @property
    def offset(self) -> int: ...
    @property
    def turn_bytes(self) -> int:
        """The size that it counts for."""

    def park(self) -> bool:
        """True if its stream has no room for answers, and will submit it again when it has."""


Waiting = TypeVar("Waiting", bound=Queued)


@dataclass
class _CallerQueue(Generic[Waiting]):
    waiting: list[tuple[tuple[int, int], Waiting]] = field(default_factory=list)  # A heap.
    # The position of the message that began the last turn, and of each connection's newest.
    front: int = 0
    backs: dict[Hashable, int] = field(default_factory=dict)
    used: float = 0.0
    # Since when the queue has stood, and the bytes that have been answered since.
    since_ns: int | None = None
    answered_bytes: int = 0

    def position(self, message: Waiting) -> int:
        return max(self.front, self.backs.get(message.connection_id, 0)) + message.turn_bytes


class FairQueue(Generic[Waiting]):
    def __init__(self) -> None:
        self._queues: dict[int, _CallerQueue[Waiting]] = defaultdict(_CallerQueue)
        self._least_used = 0.0
        self._serials = itertools.count()
        self._length = 0

    def __len__(self) -> int:
        return self._length

    def push(self, message: Waiting) -> None:
        queue, message.queued_ns = self._queues[message.caller], monotonic_ns()
        queue.used = max(queue.used, self._least_used)
        if queue.since_ns is None:
            queue.since_ns = message.queued_ns
        position = max(message.place[0], queue.front) if message.offset else queue.position(message)
        message.place = position, next(self._serials)
        self.put_back(message)

    def put_back(self, message: Waiting) -> None:
        """Gives a message that was taken its place again."""
        queue, connection = self._queues[message.caller], message.connection_id
        queue.backs[connection] = max(message.place[0], queue.backs.get(connection, 0))
        heapq.heappush(queue.waiting, (message.place, message))
        self._length += 1

    def next_caller(self, skipped: Collection[int] = ()) -> int | None:
        """Begins a turn."""
        queues = self._queues.items()
        ready = [(each.used, at) for at, each in queues if each.waiting and at not in skipped]
        if not ready:
            return None
        used, caller = min(ready)
        self._least_used = max(self._least_used, used)
        (self._queues[caller].front, _), _ = self._queues[caller].waiting[0]
        return caller

    def pop(self, caller: int) -> Waiting | None:
        """The caller's next message. Those of streams that have no room for answers are parked."""
        queue = self._queues[caller]
        while queue.waiting:
            (position, _), message = heapq.heappop(queue.waiting)
            self._length -= 1
            if queue.backs.get(message.connection_id) == position:
                del queue.backs[message.connection_id]
            if not message.park():
                return message
        return None

    def charge(self, caller: int, used: float, answered_bytes: int) -> None:
        """Ends a turn. `used` is its cost, divided by the caller's share."""
        queue, now_ns = self._queues[caller], monotonic_ns()
        queue.used += used
        queue.answered_bytes += answered_bytes
        if not queue.waiting:
            queue.since_ns, queue.answered_bytes = None, 0
        elif queue.since_ns is None:
            queue.since_ns = now_ns
        elif now_ns - queue.since_ns > _PACE_WINDOW_NS:
            queue.since_ns += (now_ns - queue.since_ns) // 2
            queue.answered_bytes //= 2

    def would_wait(self, message: Waiting, most_ns: int) -> bool:
        """Whether a message that is not yet queued is expected to wait for longer."""
        queue, now_ns = self._queues[message.caller], monotonic_ns()
        if not queue.waiting or queue.since_ns is None:
            return False
        _, first = queue.waiting[0]
        if now_ns - first.queued_ns < most_ns // 4:
            return False
        position = queue.position(message)
        ahead = sum(max(min(position, back) - queue.front, 0) for back in queue.backs.values())
        answered = max(queue.answered_bytes, first.turn_bytes)
        return ahead / answered * (now_ns - queue.since_ns) > most_ns

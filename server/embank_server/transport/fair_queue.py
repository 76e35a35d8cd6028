"""The lookups that wait for the engine, in a queue for each caller.

The next turn goes to the caller that has used the least of the engine's time, divided by its share.
Time is measured, so large requests and failing ones count for what they cost. A caller that was
idle has saved nothing up: it starts level with the one that had the last turn.

The native transport does the same, in `queue.rs`.
"""

from collections import defaultdict, deque
from typing import Generic, TypeVar

Waiting = TypeVar("Waiting")


class FairQueue(Generic[Waiting]):
    def __init__(self) -> None:
        self._queues: dict[int, deque[Waiting]] = defaultdict(deque)
        self._used_ns: dict[int, float] = defaultdict(float)
        self._least_used_ns = 0.0

    def of(self, caller: int) -> deque[Waiting]:
        """A caller's messages, oldest first."""
        if not (queue := self._queues[caller]):
            self._used_ns[caller] = max(self._used_ns[caller], self._least_used_ns)
        return queue

    def oldest(self, caller: int) -> Waiting | None:
        """The only method that another thread may use."""
        try:
            return self._queues.get(caller, deque())[0]
        except IndexError:
            return None

    def __bool__(self) -> bool:
        return any(self._queues.values())

    def next_caller(self) -> int:
        """Some message must be waiting."""
        waiting = (caller for caller, queue in self._queues.items() if queue)
        caller = min(waiting, key=self._used_ns.__getitem__)
        self._least_used_ns = self._used_ns[caller]
        return caller

    def charge(self, caller: int, used_ns: float) -> None:
        """`used_ns` is the time of a turn, divided by the caller's share."""
        self._used_ns[caller] += used_ns

"""Hedging: sends a slow call to further replicas, and takes the first answer.

gRPC repeats a call that fails, but waits for one that a frozen or lagging replica holds, and its
Python library has no hedging.
"""

import asyncio
from collections.abc import Callable, Coroutine
from time import perf_counter
from typing import Any, TypeVar

from embank_server.errors import Refusal

Reply = TypeVar("Reply")
Attempt = Callable[[], Coroutine[Any, Any, Reply | Refusal]]

_PATIENCE_S = 0.05
_SMOOTHING = 0.05  # The weight of one call in the typical time.
_MAX_HEDGES = 3
_HEDGE_ATTEMPTS = 2  # Back to back, so that round robin deals them to two replicas.

# The budget, in attempts. Time adds to it too, for when every caller is stuck and none calls.
_EARNED_PER_CALL = 0.1
_EARNED_PER_S = 1.0
_MAX_SAVED = 10.0


class Hedging:
    """When to hedge the calls of one shard. Hedges add about a tenth to a slow shard's load.

    A hedge that wins within 50 ms costs nothing from the budget. It shows that the shard has
    room and one replica is stuck, in which case half of all calls may need one.
    """

    def __init__(self) -> None:
        self.hedges = 0
        self._typical_s = 0.0
        self._saved = _MAX_SAVED
        self._earned_until = perf_counter()

    def patience_s(self, timeout_s: float) -> float:
        """How long a call may take before it is hedged."""
        return max(4 * self._typical_s, min(_PATIENCE_S, timeout_s / 4), 1e-3)

    def note_prompt_answer(self, seconds: float) -> None:
        """For a call that needed no `first_answer`."""
        self._earn(_EARNED_PER_CALL)
        self._typical_s += _SMOOTHING * (seconds - self._typical_s)

    async def first_answer(
        self, first: Attempt[Reply], again: Attempt[Reply], deadline: float, waited_s: float = 0.0
    ) -> Reply | Refusal:
        """`first` may wait for a call that was made `waited_s` ago."""
        started_at = hedged_at = perf_counter() - waited_s
        patience_s = self.patience_s(deadline - started_at)
        self._earn(_EARNED_PER_CALL)
        original = asyncio.create_task(first())
        pending = {original}
        hedges = 0
        try:
            while True:
                timeout_s = (
                    max(patience_s * 4**hedges - waited_s, 0) if hedges < _MAX_HEDGES else None
                )
                waited_s = 0.0
                done, pending = await asyncio.wait(
                    pending, timeout=timeout_s, return_when=asyncio.FIRST_COMPLETED
                )
                now = perf_counter()
                if original in done:
                    # Hedges would only add to the load of a shard that is slow as a whole.
                    took_s = min(now - started_at, patience_s)
                    self._typical_s += _SMOOTHING * (took_s - self._typical_s)
                answers = sorted((each.result() for each in done), key=_is_busy)
                if answers and not (pending and _is_busy(answers[0])):
                    if original in pending and now - hedged_at < _PATIENCE_S:
                        self._earn(_HEDGE_ATTEMPTS)
                    return answers[0]
                if not answers and self._pay_for_hedge(now):
                    hedges, hedged_at = hedges + 1, now
                    pending |= {asyncio.create_task(again()) for _ in range(_HEDGE_ATTEMPTS)}
        finally:
            for each in pending:
                each.cancel()

    def _earn(self, attempts: float) -> None:
        self._saved = min(self._saved + attempts, _MAX_SAVED)

    def _pay_for_hedge(self, now: float) -> bool:
        self._earn((now - self._earned_until) * _EARNED_PER_S)
        self._earned_until = now
        if self._saved < _HEDGE_ATTEMPTS:
            return False
        self._saved -= _HEDGE_ATTEMPTS
        self.hedges += 1
        return True


def _is_busy(answer: object) -> bool:
    return isinstance(answer, Refusal) and answer.reason == "OVERLOADED_RETRY"

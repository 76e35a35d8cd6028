import asyncio
from types import SimpleNamespace

from embank_server.router import turns
from embank_server.router.turns import MOST_OPEN, Turns


class Router:
    """Its lookups are answered when the test says so."""

    def __init__(self):
        self.waiting, self.started, self.turns = [], {1: [], 2: []}, Turns(self._start)

    async def receive(self, caller, count):
        self.waiting += [caller] * count
        self.turns.on_lookups(self._next)
        for _ in range(100):
            await asyncio.sleep(0)
        return len(self.started[caller])

    def _next(self, skipped):
        if caller := next((each for each in self.waiting if each not in skipped), None):
            self.waiting.remove(caller)
            return SimpleNamespace(caller=caller)
        return None

    def _start(self, message, most):
        self.started[message.caller].append(answer := asyncio.Future())
        return [answer]


def test_a_flood_stays_in_the_queue_and_moves_up_as_it_is_answered(monkeypatch):
    monkeypatch.setattr(turns, "_LEAST_PATIENCE_S", 600)
    monkeypatch.setattr(turns, "_MOST_PATIENCE_S", 600)

    async def run():
        router = Router()
        assert await router.receive(1, 500) == MOST_OPEN
        assert await router.receive(2, 3) == 3
        router.started[1][9].set_result(None)
        assert await router.receive(1, 0) == MOST_OPEN + 1
        router.started[1][0].cancel()
        assert await router.receive(1, 0) == MOST_OPEN + 2

    asyncio.run(run())


def test_lookups_start_even_if_none_is_ever_answered():
    async def run():
        router = Router()
        await router.receive(1, 5 * MOST_OPEN)
        async with asyncio.timeout(30):
            while router.waiting:
                await asyncio.sleep(0.001)
        return len(router.started[1])

    assert asyncio.run(run()) == 5 * MOST_OPEN

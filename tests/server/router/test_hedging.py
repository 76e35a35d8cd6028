"""Hedges get past a stuck replica, and add little to the load of slow ones."""

import asyncio
import itertools
import math
import time

import pytest

from embank_server.errors import Refusal
from embank_server.router.shards.hedging import Hedging

CALLERS, CALLS = 100, 5


def load(*replicas):
    """Deals attempts round robin. Returns every call's answer, the attempts and the seconds."""
    attempts = itertools.count()

    async def attempt():
        return await replicas[next(attempts) % len(replicas)]()

    async def run():
        hedging = Hedging()

        async def caller():
            return [await hedging.first_answer(attempt, attempt, math.inf) for _ in range(CALLS)]

        return await asyncio.wait_for(asyncio.gather(*(caller() for _ in range(CALLERS))), 30)

    started_at = time.monotonic()
    answers = list(itertools.chain(*asyncio.run(run())))
    return answers, next(attempts), time.monotonic() - started_at


def after(seconds):
    return lambda: asyncio.sleep(seconds, "rows")


async def busy():
    return Refusal("OVERLOADED_RETRY", "busy")


@pytest.mark.parametrize(
    "replicas",
    [[after(0.3)], [after(0.08), after(0.4)], [after(0.3), busy]],
    ids=["all slow", "unevenly slow", "slow and busy"],
)
def test_hedges_add_about_a_tenth_to_the_load_of_a_slow_shard(replicas):
    answers, attempts, seconds = load(*replicas)
    assert len(answers) < attempts <= 1.1 * len(answers) + 10 + seconds


def test_every_call_gets_past_a_frozen_replica():
    answers, _, _ = load(after(0), after(3600))
    assert answers == ["rows"] * CALLERS * CALLS

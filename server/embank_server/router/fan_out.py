"""Fan-out: sends each shard its part of a lookup, and has them all answer at one version."""

import asyncio
import math
from collections.abc import Sequence
from functools import lru_cache
from time import perf_counter
from typing import Any, NamedTuple

import numpy as np

from embank.fields import integer_field
from embank.v1.lookup_pb2 import LookupRequest
from embank_server.errors import Refusal
from embank_server.monitoring.metrics import RouterMetrics
from embank_server.router.channels import Headers
from embank_server.router.replies import find_version
from embank_server.router.shard import Reply, Shard
from embank_server.router.stream_pool import Sent

_VERSION = LookupRequest.VERSION_FIELD_NUMBER
_MIN_VERSION = LookupRequest.MIN_VERSION_FIELD_NUMBER
_PIN_S = 0.05  # Servers look at the store this often, so a pin is as fresh as they are.


class Question(NamedTuple):
    shard: Shard
    pieces: list[Any]  # Of a LookupRequest. The version fields that follow them prevail.


class Answer(NamedTuple):
    reply: memoryview
    address: int  # Of the reply.
    version: int


class FanOut:
    """Asks all for their newest, and those that lag again for exactly the highest.

    While upserts flow, shards seldom agree by chance. So after they have differed, the version
    that they settled on is pinned for a moment, and lookups take one round.
    """

    def __init__(self, metrics: RouterMetrics) -> None:
        self._metrics = metrics
        self._pin = 0
        self._pinned_until = -math.inf

    async def ask(
        self,
        questions: Sequence[Question],
        version: int,
        min_version: int,
        headers: Headers,
        deadline: float,
    ) -> list[Answer | Refusal]:
        """If none is a Refusal, all are of one version."""
        if version:
            return await _ask_all(questions, version, min_version, headers, deadline)
        # A replica that lags then waits, and is overtaken by a hedge.
        least = max(min_version, *(shard.version for shard, _ in questions))
        pinned = len(questions) > 1 and perf_counter() < self._pinned_until
        while True:
            if pinned:
                answers = await _ask_all(questions, max(least, self._pin), 0, headers, deadline)
            else:
                answers = await _ask_all(questions, 0, least, headers, deadline)
                await self._ask_laggards_again(questions, answers, headers, deadline)
            # A replica that has just started has no version but its newest.
            expired = [
                int(str(each.metadata["version"]))
                for each in answers
                if isinstance(each, Refusal) and each.reason == "VERSION_EXPIRED"
            ]
            if not expired:
                return answers
            least, pinned = max(least, *expired), False

    async def _ask_laggards_again(
        self,
        questions: Sequence[Question],
        answers: list[Answer | Refusal],
        headers: Headers,
        deadline: float,
    ) -> None:
        versions = [each.version for each in answers if isinstance(each, Answer)]
        if len(versions) < len(answers) or min(versions) == (highest := max(versions)):
            return
        self._pin, self._pinned_until = highest, perf_counter() + _PIN_S
        laggards = [at for at, version in enumerate(versions) if version < highest]
        for at in laggards:
            self._metrics.shard_reasks.values[questions[at].shard.address,] += 1
        again = await _ask_all([questions[at] for at in laggards], highest, 0, headers, deadline)
        for at, answer in zip(laggards, again, strict=True):
            answers[at] = answer


@lru_cache(16)
def _version_fields(version: int, min_version: int) -> bytes:
    return integer_field(_VERSION, version) + integer_field(_MIN_VERSION, min_version)


async def _ask_all(
    questions: Sequence[Question], version: int, min_version: int, headers: Headers, deadline: float
) -> list[Answer | Refusal]:
    tail = _version_fields(version, min_version)
    sent = [shard.send(b"".join([*pieces, tail]), headers, deadline) for shard, pieces in questions]
    try:
        # Nearly every lookup is answered by its stream in good time, and then takes no task.
        if all(each.stream for each in sent):
            await asyncio.wait(sent, timeout=min(each.patience_s for each in sent))
        replies: Sequence[Reply | Refusal | None]
        replies = [
            shard.prompt_reply(each) for (shard, _), each in zip(questions, sent, strict=True)
        ]
        if not all(replies):
            replies = await asyncio.gather(*map(_finish, questions, sent, replies))
    finally:
        for each in sent:
            each.close()
    return list(map(_read, questions, replies))


async def _finish(question: Question, sent: Sent, reply: Reply | Refusal | None) -> Reply | Refusal:
    return reply or await question.shard.late_reply(sent)


def _read(question: Question, reply: Reply | Refusal | None) -> Answer | Refusal:
    assert reply is not None
    if isinstance(reply, Refusal):
        return reply
    address, version = find_version(np.frombuffer(reply, np.uint8), len(reply))
    question.shard.saw(version)
    return Answer(memoryview(reply), address, version)

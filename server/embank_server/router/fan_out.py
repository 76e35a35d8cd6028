"""Fan-out: sends each shard its part of a lookup, and has them all answer at one version."""

import asyncio
import math
from collections.abc import Callable, Sequence
from contextlib import AbstractAsyncContextManager, nullcontext
from functools import lru_cache, partial
from time import perf_counter
from typing import Any, NamedTuple

import numpy as np

from embank.protobuf.fields import integer_field
from embank.v1.lookup_pb2 import LookupRequest
from embank_server.errors import Refusal
from embank_server.monitoring.metrics import RouterMetrics
from embank_server.router.alias_moves import version_told
from embank_server.router.replies import find_versions
from embank_server.router.shards.channels import Headers
from embank_server.router.shards.shard import Reply, Shard
from embank_server.router.shards.stream_pool import Sent

_VERSION = LookupRequest.VERSION_FIELD_NUMBER
_MIN_VERSION = LookupRequest.MIN_VERSION_FIELD_NUMBER
_CATCH_UP_S = 0.25  # How long a lookup waits for a shard that lags, before it does without.
_PIN_S = 0.05  # Servers look at the store this often, so a pin is as fresh as they are.
_NO_LIMIT = nullcontext()

Patience = Callable[[int], AbstractAsyncContextManager[object]]  # For a wait for that version.


class Question(NamedTuple):
    """A request for one shard, as buffers that are yet to be joined."""

    shard: Shard
    pieces: list[Any]  # Of a LookupRequest. The version fields that follow them prevail.


class Answer(NamedTuple):
    """A shard's serialized reply, and the version that it read."""

    reply: memoryview
    address: int  # Of the reply.
    version: int
    erased_at: int  # The last erasure after that version which it has taken, or 0.


class Lag:
    """The shards that have been waited for in vain, as they load a large import or cannot reach
    the store. A single server would go on with the version that it has, and so do they."""

    def __init__(self) -> None:
        self._unreached: dict[Shard, int] = {}

    def patience(
        self, shards: Sequence[Shard], min_version: int, deadline: float, wanted: int
    ) -> AbstractAsyncContextManager[object]:
        """Limits the wait for a version, if the caller would take one that all shards have."""
        if not max(min_version, 1) <= min(shard.version for shard in shards) < wanted:
            return _NO_LIMIT
        return asyncio.timeout(min(_CATCH_UP_S, (deadline - perf_counter()) / 4))

    def note(self, shards: Sequence[Shard], wanted: int) -> None:
        self._unreached |= {shard: wanted for shard in shards if shard.version < wanted}

    def is_among(self, shards: Sequence[Shard]) -> bool:
        return any(shard.version < self._unreached.get(shard, 0) for shard in shards)


class FanOut:
    """Asks all shards for their newest version, and those that lag again for the highest.

    While upserts flow, shards seldom agree by chance. So after they have differed, the version
    that they settled on is pinned for a moment, and lookups take one round.

    Lookups that need a shard which does not get there soon read the version that it has; see `Lag`.
    Later erasures apply to that version too, so the shards must also agree on the last of those.
    """

    def __init__(self, metrics: RouterMetrics) -> None:
        self._metrics = metrics
        self._pin = 0
        self._pinned_until = -math.inf
        self.lag = Lag()

    async def ask(
        self,
        questions: Sequence[Question],
        version: int,
        min_version: int,
        headers: Headers,
        deadline: float,
    ) -> list[Answer | Refusal]:
        """Sends the questions. If no result is a Refusal, all are of one version and have the same
        erasures."""
        if version and min_version:
            return await _ask_all(questions, version, min_version, headers, deadline)
        while True:
            if version:
                answers = await _ask_all(questions, version, 0, headers, deadline)
            else:
                answers = await self._ask_at_newest(questions, min_version, headers, deadline)
            read = [each for each in answers if isinstance(each, Answer)]
            if len(read) < len(answers) or len(erasures := {e.erased_at for e in read}) == 1:
                return answers
            answers = await _ask_all(questions, read[0].version, max(erasures), headers, deadline)
            # Meanwhile a shard may have taken yet another erasure, or let the version go.
            if not any(not version or "erased_at" in e.metadata for e in _expired(answers)):
                return answers

    async def _ask_at_newest(
        self, questions: Sequence[Question], min_version: int, headers: Headers, deadline: float
    ) -> list[Answer | Refusal]:
        # A replica that lags then waits, and is overtaken by a hedge.
        shards = [shard for shard, _ in questions]
        least = max(min_version, *(shard.version for shard in shards))
        if len(questions) == 1:
            return await _ask_all(questions, 0, least, headers, deadline)
        if not self.lag.is_among(shards):
            try:
                patience = partial(self.lag.patience, shards, min_version, deadline)
                return await self._ask_at_highest(questions, least, headers, deadline, patience)
            except TimeoutError:
                self.lag.note(shards, max(shard.version for shard in shards))
        last = min(shards, key=lambda shard: shard.version)
        if last.version >= max(min_version, 1):
            self._metrics.shard_holdbacks.values[last.address,] += 1
            answers = await _ask_all(questions, last.version, 0, headers, deadline)
            if not _expired(answers):
                return answers
        return await self._ask_at_highest(questions, least, headers, deadline)

    async def _ask_at_highest(
        self,
        questions: Sequence[Question],
        least: int,
        headers: Headers,
        deadline: float,
        patience: Patience = lambda _: _NO_LIMIT,
    ) -> list[Answer | Refusal]:
        pinned = perf_counter() < self._pinned_until
        while True:
            exact = max(least, self._pin) if pinned else 0
            async with patience(exact or least):
                answers = await _ask_all(questions, exact, exact or least, headers, deadline)
            versions = [_version_of(each, exact or least) for each in answers]
            if 0 < min(versions) < (highest := max(versions)):
                self._pin, self._pinned_until = highest, perf_counter() + _PIN_S
                laggards = [at for at, version in enumerate(versions) if version < highest]
                for at in laggards:
                    self._metrics.shard_reasks.values[questions[at].shard.address,] += 1
                async with patience(highest):
                    asked = [questions[at] for at in laggards]
                    again = await _ask_all(asked, highest, highest, headers, deadline)
                for at, answer in zip(laggards, again, strict=True):
                    answers[at] = answer
            # A replica that has just started has no version but its newest.
            if not (newest := _newest_of_expired(answers)):
                return answers
            least, pinned = max(least, newest), False


def _version_of(answer: Answer | Refusal, least: int) -> int:
    """0 for a refusal, but for a moved alias: the shards have to agree on that as on a reply."""
    if isinstance(answer, Answer):
        return answer.version
    return (told := version_told(answer)) and max(told, least)


def _expired(answers: Sequence[Answer | Refusal]) -> list[Refusal]:
    return [a for a in answers if isinstance(a, Refusal) and a.reason == "VERSION_EXPIRED"]


def _newest_of_expired(answers: Sequence[Answer | Refusal]) -> int:
    """The highest version of the shards that no longer have the one asked for, or 0."""
    return max([0, *(int(str(each.metadata["version"])) for each in _expired(answers))])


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
    address, version, erased_at = find_versions(np.frombuffer(reply, np.uint8), len(reply))
    question.shard.saw(version)
    return Answer(memoryview(reply), address, version, erased_at)

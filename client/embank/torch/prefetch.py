"""Merges the lookups of an eager forward, by guessing the later ones when the first is made.

The guesses come from the recipes of earlier forwards. A layer takes a guess's result only if its
own ids are the very same, and otherwise asks by itself, so a wrong guess costs nothing but time.
"""

import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from embank.errors import DeadlineExceeded, Overloaded, Unavailable
from embank.torch.reads import Plan, Read
from embank.torch.recipes import Call, Given, NotYet, Recorder, Size, follow, generalize
from embank.torch.versions import fetch_pinned

_MAX_IDLE_FORWARDS = 16  # A guess that was of no use for so long is dropped.
_MAX_PAUSE_FORWARDS = 2**16
# Entering a dispatch mode sets flags of the whole process, which two threads would leave wrong.
_recording = threading.Lock()


@dataclass(eq=False, slots=True)
class _Guess:
    """A read that a recorded forward made.

    Attributes:
        recipe: Its arguments make the read's tensors, and then its `bags_per_key`.
        sizes: Those of the recorded forward's inputs.
        idle_forwards: How many in a row have had no use for it.
    """

    client: str
    plan: Plan
    tensor_count: int
    recipe: Call
    sizes: dict[Size, int]
    idle_forwards: int = 0


class Habits:
    """What the forwards of one module have read. Threads share it, and a race only loses a guess.

    The first forward is recorded. So are the two after one that took more requests than it should
    have, with ever longer pauses, since recording is slow and some ids cannot be foreseen.
    """

    def __init__(self) -> None:
        self._guesses: list[_Guess] = []
        self._forwards = 0
        self._usual_requests = 1
        self._to_record = 1
        self._pause = 1
        self._pause_ends = 0

    def run(self, forward: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        self._forwards += 1
        guesses = self._guesses if len(self._guesses) > 1 else []  # One read has none to join.
        prefetch = Prefetch(guesses, (args, kwargs))
        try:
            _thread.prefetch = prefetch
            if self._to_record > 0 and is_unobserved() and _recording.acquire(blocking=False):
                try:
                    self._to_record -= 1
                    prefetch.recorder = Recorder((args, kwargs))
                    with prefetch.recorder:
                        result = forward(*args, **kwargs)
                finally:
                    _recording.release()
            else:
                result = forward(*args, **kwargs)
        finally:
            _thread.prefetch = None
        for guess in guesses:
            guess.idle_forwards = 0 if guess in prefetch.taken else guess.idle_forwards + 1
            if guess.idle_forwards > _MAX_IDLE_FORWARDS:
                self._guesses = [each for each in self._guesses if each is not guess]
        if prefetch.recorder:
            self._learn(prefetch.recorded)
        elif prefetch.requests > self._usual_requests and self._forwards >= self._pause_ends:
            self._to_record, self._pause_ends = 2, self._forwards + self._pause
            self._pause = min(self._pause * 4, _MAX_PAUSE_FORWARDS)
        return result

    def _learn(self, recorded: list[_Guess | None]) -> None:
        """Guesses that this forward did not confirm stay, as they may be another branch's."""
        learned = [guess for guess in recorded if guess]
        others = list(self._guesses)
        for new in learned:
            for old in others:
                same_read = (old.client, old.plan) == (new.client, new.plan)
                if same_read and generalize(new.recipe, new.sizes, old.recipe, old.sizes):
                    others.remove(old)
                    break
        self._guesses = learned + others
        self._usual_requests = 1 + recorded[1:].count(None)


@dataclass(slots=True)
class _Fetched:
    """A result, and the guesses that are yet to take it."""

    result: Tensor | None
    guesses: list[_Guess]


class Prefetch:
    """The guesses of one forward.

    Attributes:
        taken: The guesses that were right.
        recorded: While it is recorded, a guess for each read so far, or None if it has no recipe.
    """

    def __init__(self, guesses: list[_Guess], inputs: Any) -> None:
        self.requests = 0
        self.taken: set[_Guess] = set()
        self.recorder: Recorder | None = None
        self.recorded: list[_Guess | None] = []
        self._inputs = inputs
        self._unsent = guesses
        self._made: dict[Any, Any] = {}
        self._fetched: dict[Any, _Fetched] = {}  # By `_key`.

    def read(self, client: str, reads: Sequence[Read]) -> list[Tensor]:
        if self.recorder:
            self.recorded += [_guess_of(self.recorder, client, read) for read in reads]
        if not self._unsent and not self._fetched:
            self.requests += 1
            return fetch_pinned(client, reads)[0]
        results: list[Any] = []
        needed = {}
        for read in reads:
            key = _key(client, read)
            results.append(result := self._take(key))
            if result is None:
                needed[len(results) - 1] = key
        if needed:
            fetched = self._fetch(client, [reads[at] for at in needed], list(needed.values()))
            for at, result in zip(needed, fetched, strict=True):
                results[at] = result
        return results

    def _take(self, key: Any) -> Tensor | None:
        """The result is the layer's to change, so one that will be wanted again is copied."""
        fetched = self._fetched.pop(key, None)
        if fetched is None or (result := fetched.result) is None:
            return None
        self.taken.add(fetched.guesses.pop())
        if fetched.guesses:
            self._fetched[key] = fetched
        elif result.is_inference() == torch.is_inference_mode_enabled():
            return result
        return result.clone()

    def _fetch(self, client: str, needed: list[Read], keys: list[Any]) -> list[Tensor]:
        """The results of `needed`, from a request that also has all that can be foreseen by now."""
        for read in needed:
            self._made.setdefault(Given(read.plan), read.tensors[0])
        guessed = self._guess(client)
        for key in keys:
            if key in guessed and guessed[key][1]:
                self.taken.add(guessed[key][1].pop())
        guessed = {key: each for key, each in guessed.items() if each[1]}
        self.requests += 1
        try:
            results, _ = fetch_pinned(client, needed, [read for read, _ in guessed.values()])
        except Exception as error:
            if not guessed or isinstance(error, Unavailable | DeadlineExceeded | Overloaded):
                raise
            return fetch_pinned(client, needed)[0]  # The fault may have been a guess's.
        for (key, (_, guesses)), result in zip(
            guessed.items(), results[len(needed) :], strict=True
        ):
            self._fetched[key] = _Fetched(result, guesses)
        return results[: len(needed)]

    def _guess(self, client: str) -> dict[Any, tuple[Read, list[_Guess]]]:
        """By `_key`, each read that can be foreseen by now, and the guesses that lead to it."""
        guessed: dict[Any, tuple[Read, list[_Guess]]] = {}
        later = []
        for guess in self._unsent:
            if guess.client != client:
                later.append(guess)
                continue
            try:
                made = [follow(each, self._inputs, self._made) for each in guess.recipe.args]
                read = Read(guess.plan, made[: guess.tensor_count], made[guess.tensor_count :])
                guessed.setdefault(_key(client, read), (read, []))[1].append(guess)
            except NotYet:
                later.append(guess)
            except Exception:  # The recipe is not for inputs like these.
                pass
        self._unsent = later
        return guessed


def _guess_of(recorder: Recorder, client: str, read: Read) -> _Guess | None:
    recipe = recorder.call(Read, [*read.tensors, *read.bags_per_key], {})
    recorder.give(read.tensors[0], read.plan)
    if recipe is None:
        return None
    return _Guess(client, read.plan, len(read.tensors), recipe, recorder.sizes)


class _ThisThread(threading.local):
    def __init__(self) -> None:
        self.prefetch: Prefetch | None = None  # That of the outermost forward.


_thread = _ThisThread()


def current() -> Prefetch | None:
    return _thread.prefetch


def is_unobserved() -> bool:
    """Whether no tracer or mode, other than our recorder, has to see this thread's operations."""
    prefetch = _thread.prefetch
    return not (
        torch._C._len_torch_dispatch_stack() > bool(prefetch and prefetch.recorder)
        or torch._C._dispatch_tls_is_dispatch_key_included(torch._C.DispatchKey.PreDispatch)
        or torch._C._is_tracing()
        or torch._C._are_functorch_transforms_active()
    )


def _key(client: str, read: Read) -> tuple[Any, ...]:
    """Equal for two reads only if they have the same result."""
    plan, tensors, bags_per_key = read
    key = [client, plan, tensors[0].device, *bags_per_key]
    for tensor in tensors:
        array = tensor.numpy(force=True)
        key += array.dtype, array.shape, array.tobytes()
    return tuple(key)

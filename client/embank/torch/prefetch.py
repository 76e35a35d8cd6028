"""Merges the lookups of an eager forward, by guessing the later ones when the first is made.

The guesses come from the recipes of earlier forwards. A layer takes a guess's result only if its
own ids are the very same, and otherwise asks by itself, so a wrong guess costs nothing but time.
"""

import threading
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from embank.errors import DeadlineExceeded, EmbankError, Overloaded, Unavailable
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
        recipe: Makes the read's tensors, and then its `bags_per_key`.
        sizes: Those of the recorded forward's inputs.
        last_use: The number of the last forward that took its result.
    """

    client: str
    plan: Plan
    tensor_count: int
    recipe: Call
    sizes: dict[Size, int]
    last_use: int


class Habits:
    """What the forwards of one module have read. Threads share it, and a race only loses a guess.

    The first forward is recorded. So are the two after one that took more requests than it should
    have, with ever longer pauses, since recording is slow and some ids cannot be foreseen.
    """

    def __init__(self) -> None:
        self.guesses: list[_Guess] = []
        self.forwards = 0
        self._usual_requests = 1
        self._to_record = 1
        self._pause = 1
        self._pause_ends = 0

    def run(self, forward: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        self.forwards += 1
        prefetch = _thread.prefetch = Prefetch(self, (args, kwargs))
        try:
            if self._to_record > 0 and is_unobserved() and _recording.acquire(blocking=False):
                try:
                    prefetch.recorder = Recorder(prefetch.inputs)
                    with prefetch.recorder:
                        result = forward(*args, **kwargs)
                finally:
                    _recording.release()
                self._learn(prefetch)
            else:
                result = forward(*args, **kwargs)
                if prefetch.requests > self._usual_requests and self.forwards >= self._pause_ends:
                    self._to_record, self._pause_ends = 2, self.forwards + self._pause
                    self._pause = min(self._pause * 4, _MAX_PAUSE_FORWARDS)
        finally:
            _thread.prefetch = None
        oldest = self.forwards - _MAX_IDLE_FORWARDS
        if len(self.guesses) > 1 and any(guess.last_use < oldest for guess in self.guesses):
            self.guesses = [guess for guess in self.guesses if guess.last_use >= oldest]
        return result

    def _learn(self, prefetch: "Prefetch") -> None:
        """Guesses that this forward did not confirm stay, as they may be another branch's."""
        learned = [guess for guess in prefetch.recorded if guess]
        others = list(self.guesses)
        for new in learned:
            for old in others:
                same_read = (old.client, old.plan) == (new.client, new.plan)
                if same_read and generalize(new.recipe, new.sizes, old.recipe, old.sizes):
                    others.remove(old)
                    break
        self.guesses = learned + others
        self._usual_requests = 1 + prefetch.recorded[1:].count(None)
        self._to_record -= 1


class Prefetch:
    """The guesses of one forward.

    Attributes:
        recorded: While it is recorded, a guess for each read so far, or None if it has no recipe.
    """

    def __init__(self, habits: Habits, inputs: Any) -> None:
        self.inputs = inputs
        self.requests = 0
        self.recorder: Recorder | None = None
        self.recorded: list[_Guess | None] = []
        self._number = habits.forwards
        self._unsent = habits.guesses if len(habits.guesses) > 1 else []
        self._made: dict[Any, Any] = {}
        self._guessed: dict[Any, list[_Guess]] = defaultdict(list)  # By `_key`, as is `_ready`.
        self._ready: dict[Any, Tensor | None] = {}

    def read(self, client: str, reads: Sequence[Read]) -> list[Tensor]:
        if self.recorder:
            for read in reads:
                self._record(self.recorder, client, read)
        if not self._unsent and not self._ready:
            self.requests += 1
            return fetch_pinned(client, reads)[0]
        keys = [_key(client, read) for read in reads]
        if len(keys) == 1 and self._ready.get(keys[0]) is not None:
            return [self._take(keys[0], False)]
        if absent := {
            key: read for key, read in zip(keys, reads, strict=True) if self._ready.get(key) is None
        }:
            self._fetch(client, absent)
        return [self._take(key, key in keys[at + 1 :]) for at, key in enumerate(keys)]

    def _record(self, recorder: Recorder, client: str, read: Read) -> None:
        recipe = recorder.call(_as_tuple, [*read.tensors, *read.bags_per_key], {})
        recorder.give(read.tensors[0], read.plan)
        count = len(read.tensors)
        if recipe is None:
            self.recorded.append(None)
        else:
            guess = _Guess(client, read.plan, count, recipe, recorder.sizes, self._number)
            self.recorded.append(guess)

    def _fetch(self, client: str, needed: dict[Any, Read]) -> None:
        for read in needed.values():
            self._made.setdefault(Given(read.plan), read.tensors[0])
        guessed = {key: read for key, read in self._guess(client).items() if key not in needed}
        self.requests += 1
        try:
            results, _ = fetch_pinned(client, list(needed.values()), list(guessed.values()))
        except (Unavailable, DeadlineExceeded, Overloaded):
            raise
        except EmbankError:
            if not guessed:
                raise
            guessed = {}  # The fault may be that of a read which this forward never makes.
            results, _ = fetch_pinned(client, list(needed.values()))
        self._ready.update(zip([*needed, *guessed], results, strict=True))

    def _guess(self, client: str) -> dict[Any, Read]:
        """The reads that can be foreseen by now."""
        reads, later = {}, []
        for guess in self._unsent:
            if guess.client != client:
                later.append(guess)
                continue
            try:
                made = follow(guess.recipe, self.inputs, self._made)
                read = Read(guess.plan, made[: guess.tensor_count], made[guess.tensor_count :])
                key = _key(client, read)
            except NotYet:
                later.append(guess)
            except Exception:  # The recipe is not for inputs like these.
                continue
            else:
                reads[key] = read
                self._guessed[key].append(guess)
        self._unsent = later
        return reads

    def _take(self, key: Any, again: bool) -> Tensor:
        """The result is the layer's to change, so one that is wanted again is copied."""
        guesses = self._guessed[key]
        if guesses:
            guesses.pop(0).last_use = self._number
        result = self._ready.pop(key)
        assert result is not None
        if guesses or again:
            self._ready[key] = result
        elif result.is_inference() == torch.is_inference_mode_enabled():
            return result
        return result.clone()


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
    )


def _key(client: str, read: Read) -> tuple[Any, ...]:
    """Equal for two reads only if they have the same result."""
    plan, tensors, bags_per_key = read
    key = [client, plan, tensors[0].device, *bags_per_key]
    for tensor in tensors:
        array = tensor.numpy(force=True)
        key += array.dtype, array.shape, array.tobytes()
    return tuple(key)


def _as_tuple(*items: Any) -> tuple[Any, ...]:
    return items

"""Rank 0 leads an operation and the others answer it. A failure on any rank is raised on all."""

import pickle
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from embank_server.store.errors import StoreError

T = TypeVar("T")
_CPU = torch.device("cpu")
# A rank may wait for hours while others' tables are written. One that dies is noticed at once.
_PATIENCE = timedelta(days=1)


@dataclass(frozen=True)
class _Outcome:
    value: Any = None
    error: Exception | None = None

    def unwrap(self) -> Any:
        if self.error:
            raise self.error
        return self.value


class Ranks:
    """The messages between rank 0 and the other ranks.

    Without a `group`, it makes its own on gloo, so that its messages need no GPU and do not
    mix with those of training. Without torch.distributed there is one rank.
    """

    def __init__(self, group: dist.ProcessGroup | None) -> None:
        self._is_own = group is None and dist.is_initialized() and dist.get_world_size() > 1
        self._group: Any = group
        if self._is_own:
            self._group = dist.new_group(timeout=_PATIENCE, backend="gloo")
        self.rank: int = self._group.rank() if self._group else 0
        self.size: int = self._group.size() if self._group else 1

    def close(self) -> None:
        if self._is_own and dist.is_initialized():
            dist.destroy_process_group(self._group)
        self._is_own = False

    def run(self, lead: Callable[[], T], answer: Callable[[Any], Any]) -> T:
        """Returns on every rank what `lead` returns on rank 0. Meanwhile `lead` may `ask`."""
        if self.rank == 0:
            self._answer = answer
            outcome = self._attempt(lead)
            del self._answer
            for rank in range(1, self.size):
                self._send(self._portable(outcome), rank)
        else:
            while not isinstance(outcome := self._receive(0), _Outcome):
                self._send(self._portable(self._attempt(answer, outcome)), 0)
        result: T = outcome.unwrap()
        return result

    def ask(self, requests: Mapping[int, Any]) -> dict[int, Any]:
        """Each rank's answer to its request. They work at the same time."""
        others = [rank for rank in requests if rank]
        for rank in others:
            self._send(requests[rank], rank)
        outcomes = {0: self._attempt(self._answer, requests[0])} if 0 in requests else {}
        outcomes |= {rank: self._receive(rank) for rank in others}
        return {rank: outcome.unwrap() for rank, outcome in outcomes.items()}

    def ask_all(self, request: Any) -> dict[int, Any]:
        return self.ask(dict.fromkeys(range(self.size), request))

    def _attempt(self, function: Callable[..., Any], *arguments: Any) -> _Outcome:
        try:
            return _Outcome(function(*arguments))
        except Exception as error:
            if self.rank:
                error.add_note(f"This happened on rank {self.rank}.")
            return _Outcome(error=error)

    def _portable(self, outcome: _Outcome) -> _Outcome:
        try:
            pickle.loads(pickle.dumps(outcome.error))
        except Exception:
            return _Outcome(error=StoreError(f"rank {self.rank} failed: {outcome.error!r}"))
        return outcome

    def _send(self, message: Any, rank: int) -> None:
        dist.send_object_list([message], group=self._group, device=_CPU, group_dst=rank)

    def _receive(self, rank: int) -> Any:
        box = [None]
        dist.recv_object_list(box, group=self._group, device=_CPU, group_src=rank)
        return box[0]

"""Doing several slow reads or writes at once."""

import threading
from collections import deque
from collections.abc import Callable, Iterable
from typing import TypeVar

T = TypeVar("T")
WIDTH = 8


def in_parallel(work: Callable[[T], object], items: Iterable[T], width: int = WIDTH) -> None:
    """Takes the items in order, and starts no more after an error, which it raises.

    Unlike with an executor, a process that exits does not wait for the rest.
    """
    waiting, errors = deque(items), list[BaseException]()

    def run() -> None:
        while not errors:
            try:
                item = waiting.popleft()
            except IndexError:
                return
            try:
                work(item)
            except BaseException as error:
                errors.append(error)

    others = [
        threading.Thread(target=run, daemon=True) for _ in range(min(width, len(waiting)) - 1)
    ]
    for thread in others:
        thread.start()
    run()
    for thread in others:
        thread.join()
    if errors:
        raise errors[0]

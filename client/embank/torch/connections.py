"""The client that an offloaded layer calls, under a name that a graph or a saved file can hold."""

import json
import os
from dataclasses import asdict
from functools import cache
from itertools import count
from typing import Any, Self
from weakref import WeakValueDictionary

from embank.channels import Tls
from embank.client import Client

_numbers = count(1)  # Two clients may differ in nothing but their tokens.
_given: WeakValueDictionary[str, Client] = WeakValueDictionary()


class Connection:
    """A client with a name.

    Copies share the client. A pickle has its arguments, without the token.

    Attributes:
        name: What `client_named` takes.
    """

    def __init__(self, arguments: dict[str, Any], client: Client | None = None) -> None:
        self.address: str = arguments["address"]
        self.name = json.dumps([next(_numbers) if client else 0, arguments])
        self._arguments = arguments
        self._client = client  # Keeps it in `_given`.
        if client:
            _given[self.name] = client

    @classmethod
    def through(cls, client: Client) -> Self:
        tls = client._tls and {
            option: value and os.fspath(value) for option, value in asdict(client._tls).items()
        }
        arguments = {
            "address": client._endpoint.address,
            "timeout_s": client._timeout_s,
            "max_retries": client._max_retries,
            "connections": client._connections,
            "stream": client._stream,
            "tls": tls,
        }
        return cls(arguments, client)

    def __deepcopy__(self, memo: object) -> Self:
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        return Connection, (self._arguments,)


def client_named(name: str) -> Client:
    """The client that `offload` was given or, in another process, one with the same arguments."""
    return _given.get(name) or _connect(name)


@cache
def _connect(name: str) -> Client:
    _, arguments = json.loads(name)
    tls = arguments.pop("tls")
    return Client(**arguments, tls=tls and Tls(**tls), token=os.environ.get("EMBANK_TOKEN") or None)

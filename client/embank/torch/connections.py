"""All that offloading asks of a client, and a name for it that a graph or a saved file can hold."""

import json
import os
from dataclasses import asdict
from functools import cache
from itertools import count
from typing import Any, Self
from weakref import WeakValueDictionary

import numpy as np
import torch
from torch import Tensor

from embank.batches import Batch
from embank.channels import Tls
from embank.client import Client
from embank.errors import FailedPrecondition, InvalidRequest
from embank.features import Feature
from embank.replies import Reply, TableInfo

_numbers = count(1)  # Two clients may differ in nothing but their tokens.
_given: WeakValueDictionary[str, Client] = WeakValueDictionary()
_REPLY_DTYPES = {torch.float16: "fp16", torch.bfloat16: "bf16"}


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
        if not isinstance(client, Client):
            raise InvalidRequest(f"the client is a {type(client).__name__}; pass an embank.Client")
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

    def tables(self) -> dict[str, TableInfo]:
        return client_named(self.name).tables()

    def row(self, table: str, id: int) -> Tensor | None:
        features = [Feature(table, missing="zero")]
        reply = lookup(self.name, features, Batch([id], [1]), torch.float32, None)
        return None if reply.missing_counts[table] else as_tensor(reply[table])[0]

    def __deepcopy__(self, memo: object) -> Self:
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        return Connection, (self._arguments,)


def lookup(
    name: str, features: list[Feature], batch: Batch, dtype: torch.dtype, version: int | None
) -> Reply:
    """One request. Its values are in `dtype` if a reply can have that, and else in fp32."""
    try:
        return client_named(name).lookup(
            features, batch, dtype=_REPLY_DTYPES.get(dtype, "fp32"), version=version
        )
    except FailedPrecondition as error:
        if error.reason != "VERSION_EXPIRED":
            raise
        message = f"the version that this forward began with has expired, so run it again: {error}"
        raise FailedPrecondition(message, error.code, error.reason, error.metadata) from None


def as_tensor(values: Any) -> Tensor:
    """Values of a reply, without a copy."""
    if values.dtype.kind != "f":  # bf16, which torch does not take from NumPy.
        return torch.from_numpy(values.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(values)


@cache
def address_of(name: str) -> str:
    address: str = json.loads(name)[1]["address"]
    return address


def client_named(name: str) -> Client:
    """The client that `offload` was given or, in another process, one with the same arguments."""
    return _given.get(name) or _connect(name)


@cache
def _connect(name: str) -> Client:
    _, arguments = json.loads(name)
    tls = arguments.pop("tls")
    return Client(**arguments, tls=tls and Tls(**tls), token=os.environ.get("EMBANK_TOKEN") or None)

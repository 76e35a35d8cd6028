"""All that offloading asks of a client, and a name for it that a graph or a saved file can hold."""

import importlib
import json
import os
from functools import cache
from itertools import count
from typing import Any, Self
from weakref import WeakValueDictionary

import torch
from torch import Tensor

from embank.async_client import AsyncClient
from embank.client import Client
from embank.errors import FailedPrecondition, InvalidRequest
from embank.inputs.arrays import CODE_DTYPES, REPLY_DTYPES
from embank.inputs.batches import Batch
from embank.inputs.features import Feature
from embank.inputs.options import choose
from embank.methods.table_calls import STOCHASTIC, Rounding
from embank.results.quantized import Quantized
from embank.results.replies import Reply, TableInfo
from embank.torch.decoding import as_tensor
from embank.transport.calls import Session
from embank.transport.channels import Tls

_numbers = count(1)  # Two clients may differ in nothing but their tokens.
_given: WeakValueDictionary[str, Any] = WeakValueDictionary()
_REPLY_DTYPES = {torch.float16: "fp16", torch.bfloat16: "bf16"}


class Connection:
    """A client, or a store that is open in this process, with a name.

    Copies share the client. A pickle has its arguments, without the token.

    Attributes:
        name: What `client_named` takes.
    """

    def __init__(
        self, arguments: dict[str, Any], replies: dict[str, str], client: Session | None = None
    ) -> None:
        """`replies` are the arguments of `lookup` that say how its values travel."""
        self.name = json.dumps([next(_numbers) if client else 0, arguments, replies])
        self.address = address_of(self.name)
        self._arguments, self._replies = arguments, replies
        self._client = client  # Keeps it in `_given`.
        if client:
            _given[self.name] = client

    @classmethod
    def through(
        cls, client: Session, dtype: str | None = None, rounding: Rounding = "nearest"
    ) -> Self:
        if isinstance(client, AsyncClient) or not isinstance(client, Session):
            raise InvalidRequest(
                f"the client is a {type(client).__name__}; pass an embank.Client, or what "
                "embank_server.open returns"
            )
        replies = {} if dtype is None else {"dtype": dtype, "rounding": rounding}
        choose("reply_dtype", dtype or "fp32", REPLY_DTYPES)
        if choose("rounding", rounding, STOCHASTIC) and dtype not in CODE_DTYPES:
            raise InvalidRequest("rounding applies to a reply_dtype of 8 bits")
        return cls(client._arguments(), replies, client)

    def tables(self) -> dict[str, TableInfo]:
        tables: dict[str, TableInfo] = client_named(self.name).tables()
        return tables

    def row(self, table: str, id: int) -> Tensor | None:
        features = [Feature(table, missing="zero")]
        reply = client_named(self.name).lookup(features, Batch([id], [1]))
        return None if reply.missing_counts[table] else as_tensor(reply[table])[0].cpu()

    def __deepcopy__(self, memo: object) -> Self:
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        return Connection, (self._arguments, self._replies)


def lookup(
    name: str, features: list[Feature], batch: Batch, dtype: torch.dtype, version: int | None
) -> Reply:
    """One request. Unless the connection says otherwise, its values are in `dtype` if a reply can
    have that, and else in fp32."""
    replies = _parsed(name)[1] or {"dtype": _REPLY_DTYPES.get(dtype, "fp32")}
    try:
        reply: Reply = client_named(name).lookup(features, batch, version=version, **replies)
        return reply
    except FailedPrecondition as error:
        if error.reason != "VERSION_EXPIRED":
            raise
        message = f"the version that this forward began with has expired, so run it again: {error}"
        raise FailedPrecondition(message, error.code, error.reason, error.metadata) from None


def decoded(values: Any, device: torch.device) -> Tensor:
    """Values of a reply, without a copy. Only codes go to the device, to be decoded there."""
    tensor: Tensor = values.to_torch(device) if isinstance(values, Quantized) else as_tensor(values)
    return tensor


def address_of(name: str) -> str:
    arguments = _parsed(name)[0]
    return str(arguments.get("address") or arguments["store"])


def client_named(name: str) -> Any:
    """The client that `offload` was given or, in another process, one with the same arguments."""
    return _given.get(name) or _connect(name)


@cache
def _parsed(name: str) -> tuple[dict[str, Any], dict[str, str]]:
    _, arguments, replies = json.loads(name)
    return arguments, replies


@cache
def _connect(name: str) -> Any:
    arguments = dict(_parsed(name)[0])
    if "store" in arguments:  # The SDK alone does not need the server's packages.
        return importlib.import_module("embank_server").open(**arguments)
    tls = arguments.pop("tls")
    return Client(**arguments, tls=tls and Tls(**tls), token=os.environ.get("EMBANK_TOKEN") or None)

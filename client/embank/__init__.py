"""The Embank SDK. Names load on first use, so that commands start without gRPC and NumPy."""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from embank.async_client import AsyncClient
    from embank.client import Client
    from embank.errors import (
        AccessDenied,
        DeadlineExceeded,
        EmbankError,
        FailedPrecondition,
        InvalidRequest,
        NotFound,
        Overloaded,
        Unavailable,
    )
    from embank.inputs.batches import Batch
    from embank.inputs.features import Feature
    from embank.inputs.ids import Hashed, StringIds, hash_id
    from embank.methods.scoring import Bag, Scores
    from embank.results.quantized import Quantized
    from embank.results.replies import Erasure, Reply, TableInfo
    from embank.transport.channels import Tls

__version__ = "0.3.0"
__all__ = [
    "AccessDenied",
    "AsyncClient",
    "Bag",
    "Batch",
    "Client",
    "DeadlineExceeded",
    "EmbankError",
    "Erasure",
    "FailedPrecondition",
    "Feature",
    "Hashed",
    "InvalidRequest",
    "NotFound",
    "Overloaded",
    "Quantized",
    "Reply",
    "Scores",
    "StringIds",
    "TableInfo",
    "Tls",
    "Unavailable",
    "hash_id",
]

# The other names are errors.
_MODULES = {
    "AsyncClient": "async_client",
    "Bag": "methods.scoring",
    "Batch": "inputs.batches",
    "Client": "client",
    "Erasure": "results.replies",
    "Feature": "inputs.features",
    "Hashed": "inputs.ids",
    "Quantized": "results.quantized",
    "Reply": "results.replies",
    "Scores": "methods.scoring",
    "StringIds": "inputs.ids",
    "TableInfo": "results.replies",
    "Tls": "transport.channels",
    "hash_id": "inputs.ids",
}

if not TYPE_CHECKING:

    def __getattr__(name):
        if name not in __all__:
            raise AttributeError(f"module 'embank' has no attribute {name!r}")
        return getattr(import_module(f"embank.{_MODULES.get(name, 'errors')}"), name)

    def __dir__():
        return __all__

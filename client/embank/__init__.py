"""The Embank SDK. Names load on first use, so that commands start without gRPC and NumPy."""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from embank.async_client import AsyncClient
    from embank.batches import Batch
    from embank.channels import Tls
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
    from embank.features import Feature
    from embank.ids import Hashed, StringIds, hash_id
    from embank.quantized import Quantized
    from embank.replies import Erasure, Reply, TableInfo
    from embank.scoring import Bag, Scores

__version__ = "0.2.0"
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
    "Bag": "scoring",
    "Batch": "batches",
    "Client": "client",
    "Erasure": "replies",
    "Feature": "features",
    "Hashed": "ids",
    "Quantized": "quantized",
    "Reply": "replies",
    "Scores": "scoring",
    "StringIds": "ids",
    "TableInfo": "replies",
    "Tls": "channels",
    "hash_id": "ids",
}

if not TYPE_CHECKING:

    def __getattr__(name):
        if name not in __all__:
            raise AttributeError(f"module 'embank' has no attribute {name!r}")
        return getattr(import_module(f"embank.{_MODULES.get(name, 'errors')}"), name)

    def __dir__():
        return __all__

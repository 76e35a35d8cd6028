"""Tells a transport which methods need a token, and whose each token is."""

from embank.transport.calls import WRITES
from embank_server.access.callers import Callers
from embank_server.rpc.hosting.methods import METHODS, rpc_name
from embank_server.transport.interface import Verdicts


def verdicts(callers: Callers) -> dict[str, Verdicts]:
    """By a method's path. Any caller's token passes: what it may do is decided by its rights."""
    known: Verdicts = {b"": "no_token", **callers.by_digest}
    return {
        path: known
        for path, method in METHODS.items()
        if not method.is_health
        and (callers.guards_writes if rpc_name(path) in WRITES else callers.guards_reads)
    }

"""Records in a commit's metadata which caller made it."""

from collections.abc import Mapping

from embank_server.access.file import NAME
from embank_server.errors import invalid
from embank_server.rpc.calls import Call
from embank_server.store.names import CALLER_KEY

# A router with --access names its caller in this header, and never passes a caller's own on.
CALLER_HEADER = "embank-caller"


def with_author(metadata: Mapping[str, str], call: Call) -> dict[str, str]:
    """A server with --access goes by the token alone. One without lets every writer write every
    table, and so also takes its word for who is calling."""
    if CALLER_KEY in metadata:
        raise invalid(f"the metadata key {CALLER_KEY!r} is set by the server; use another")
    name = call.rights().name
    if call.calls.callers.path is None:
        name = dict(call.message.headers()).get(CALLER_HEADER)
        if name is not None and not NAME.fullmatch(name):
            raise invalid(f"the header {CALLER_HEADER} does not hold a caller's name")
    return dict(metadata) if name is None else {**metadata, CALLER_KEY: name}

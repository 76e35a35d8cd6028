"""A client's channels and streams, used round robin."""

from collections.abc import Callable
from functools import partial
from itertools import cycle
from typing import Any, Generic, Protocol, TypeVar

from embank.transport.bundles import Bundles
from embank.transport.calls import RPCS
from embank.transport.channels import SERVICE, Endpoint


class Stream(Protocol):
    bundles: Bundles


S = TypeVar("S", bound=Stream)


class Pool(Generic[S]):
    """Channels from `library`, grpc or grpc.aio, whose messages are plain bytes both ways."""

    def __init__(
        self, endpoint: Endpoint, size: int, library: Any, open_stream: Callable[[Any], S]
    ) -> None:
        self.channels = [endpoint.open(library) for _ in range(size)]
        self.streams: dict[int, S] = {}
        self._headers = endpoint.headers
        self._open_stream = open_stream
        self._methods = {
            rpc: cycle([channel.unary_unary(SERVICE + rpc) for channel in self.channels])
            for rpc in RPCS
        }
        self._turn = 0

    def method(self, rpc: str) -> Any:
        return next(self._methods[rpc])

    def stream(self) -> S:
        """The stream that is about to send a message, or else the next one. Not thread-safe."""
        stream = self.streams.get(self._turn)
        if stream is None or not stream.bundles.about_to_send:
            self._turn = (self._turn + 1) % len(self.channels)
            stream = self.streams.get(self._turn)
        if stream is None or stream.bundles.ended:
            method = self.channels[self._turn].stream_stream(SERVICE + "LookupStream")
            stream = self._open_stream(partial(method, metadata=self._headers))
            self.streams[self._turn] = stream
        return stream

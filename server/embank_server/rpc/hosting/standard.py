"""gRPC's standard services, health and reflection, answered alike on every transport.

grpcio's HealthServicer would work on only one of the two transports.
"""

from google.protobuf.message import DecodeError
from grpc import StatusCode
from grpc_health.v1.health_pb2 import HealthCheckRequest, HealthCheckResponse
from grpc_reflection.v1alpha.reflection import ReflectionServicer
from grpc_reflection.v1alpha.reflection_pb2 import ServerReflectionRequest

from embank_server.errors import no_room
from embank_server.rpc.hosting.methods import HEALTH, SERVICE, WATCH
from embank_server.rpc.status import as_refusal, status_of
from embank_server.transport.interface import Message, Status

_KNOWN = "", SERVICE
_UNKNOWN_SERVICE = Status(StatusCode.NOT_FOUND.value[0], "")
_STOPPED = Status(StatusCode.UNAVAILABLE.value[0], "the server has stopped")
_LONGEST_QUESTION_BYTES = 1 << 16
_reflection = ReflectionServicer([SERVICE, HEALTH])


class Health:
    """Answers Check and Watch. Belongs to the event loop."""

    def __init__(self) -> None:
        self.is_serving = False
        self._watchers: dict[int, tuple[Message, bool]] = {}  # With whether its service is known.

    def set(self, is_serving: bool) -> None:
        if is_serving != self.is_serving:
            self.is_serving = is_serving
            for message, is_known in self._watchers.values():
                if is_known:
                    message.send(self._response(is_known))

    def answer(self, message: Message) -> None:
        try:
            is_known = HealthCheckRequest.FromString(bytes(message.body)).service in _KNOWN
        except DecodeError as error:
            message.fail(status_of(as_refusal(error)))
        else:
            if message.path != WATCH and not is_known:
                message.fail(_UNKNOWN_SERVICE)
            else:
                message.send(self._response(is_known))
            if message.path == WATCH and not message.is_gone:
                self._watchers[message.call_id] = message, is_known
                return
        message.close()

    def on_gone(self, call_id: int) -> None:
        if watcher := self._watchers.pop(call_id, None):
            watcher[0].close()

    def end_watches(self) -> None:
        for call_id, (message, _) in list(self._watchers.items()):
            message.fail(_STOPPED)
            self.on_gone(call_id)

    def _response(self, is_known: bool) -> bytes:
        status = "SERVING" if self.is_serving else "NOT_SERVING"
        response = HealthCheckResponse(status=status if is_known else "SERVICE_UNKNOWN")
        return bytes(response.SerializeToString())


def reflect(message: Message) -> None:
    try:
        if len(message.body) > _LONGEST_QUESTION_BYTES:
            raise DecodeError("it is too long for a question about names")
        request = ServerReflectionRequest.FromString(bytes(message.body))
    except DecodeError as error:
        message.fail(status_of(as_refusal(error)))
    else:
        for response in _reflection.ServerReflectionInfo([request], None):
            if message.reserve(response.ByteSize()):
                message.send(response.SerializeToString())
            else:
                message.fail(status_of(no_room("bytes")))
    message.close()

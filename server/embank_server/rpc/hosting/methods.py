"""The methods that a server or a router answers."""

from google.protobuf.message_factory import GetMessageClass

from embank.transport.calls import WRITES
from embank.v1 import embeddings_pb2
from embank_server.transport.interface import Method

_DESCRIPTOR = embeddings_pb2.DESCRIPTOR.services_by_name["Embeddings"]

SERVICE: str = _DESCRIPTOR.full_name
HEALTH = "grpc.health.v1.Health"
WATCH = f"/{HEALTH}/Watch"
REFLECTION = "/grpc.reflection.v1alpha.ServerReflection/ServerReflectionInfo"

REQUEST_TYPES = {each.name: GetMessageClass(each.input_type) for each in _DESCRIPTOR.methods}

METHODS = {
    method.path: method
    for method in [
        *(Method(f"/{SERVICE}/{rpc}", is_lookup=True) for rpc in ("Lookup", "Score", "Search")),
        Method(f"/{SERVICE}/LookupStream", reads_stream=True, writes_stream=True, is_lookup=True),
        *(Method(f"/{SERVICE}/{rpc}") for rpc in ("Convert", "Rebatch", "Pad", "ListTables")),
        *(Method(f"/{SERVICE}/{rpc}") for rpc in WRITES),
        Method(f"/{HEALTH}/Check", is_health=True),
        Method(WATCH, writes_stream=True, is_health=True),
        Method(REFLECTION, reads_stream=True, writes_stream=True),
    ]
}


def rpc_name(path: str) -> str:
    return "Reflection" if path == REFLECTION else path.rpartition("/")[2]

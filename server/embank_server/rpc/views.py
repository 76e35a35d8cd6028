"""A lookup request as protobuf parses it for us, with the schema left as bytes.

Parsing a schema would cost more than the rest of a small request. As bytes, it keys the plan cache.
"""

from typing import Any

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

from embank.v1 import error_pb2, lookup_pb2, tensor_pb2

# Like LookupRequest, but `schema` is a list of bytes. Protobuf merges the repeats of a message
# field, and so does joining these. Slice it first: iterating costs three times as much.
LookupView = Any


def _view_classes() -> dict[str, Any]:
    files = [
        descriptor_pb2.FileDescriptorProto.FromString(module.DESCRIPTOR.serialized_pb)
        for module in (tensor_pb2, error_pb2, lookup_pb2)
    ]
    [request] = [each for each in files[-1].message_type if each.name == "LookupRequest"]
    [schema] = [each for each in request.field if each.name == "schema"]
    schema.type, schema.label = schema.TYPE_BYTES, schema.LABEL_REPEATED
    schema.ClearField("type_name")
    return message_factory.GetMessages(files, descriptor_pool.DescriptorPool())


parse_lookup = _view_classes()["embank.v1.LookupRequest"].FromString

"""The relay of grpcio, whichever release is installed. __init__.py has the protocol."""

import sys
import threading
from base64 import b64decode, b64encode

import grpc
from google.rpc import status_pb2

COMPRESSIONS = {"identity": grpc.Compression.NoCompression, "gzip": grpc.Compression.Gzip}
printing = threading.Lock()


def call(channel, number, rpc, timeout_ms, compression, ending, *requests):
    def messages():
        yield from map(b64decode, requests)
        if ending == "hold":
            ended.wait()

    ended = threading.Event()
    path = f"/embank.v1.Embeddings/{rpc}"
    options = {"timeout": int(timeout_ms) / 1000, "compression": COMPRESSIONS[compression]}
    code, message, info, replies = 0, "", b"", []
    try:
        if rpc == "Lookup":
            replies.append(channel.unary_unary(path)(*messages(), **options))
        else:
            replies.extend(channel.stream_stream(path)(messages(), **options))
    except grpc.RpcError as error:
        code, message = error.code().value[0], error.details()
        details = dict(error.trailing_metadata()).get("grpc-status-details-bin", b"")
        info = b"".join(each.value for each in status_pb2.Status.FromString(details).details)
    ended.set()
    words = [b64encode(each).decode() for each in (message.encode(), info, *replies)]
    with printing:
        print(number, code, *words, flush=True)


if __name__ == "__main__":
    with grpc.insecure_channel(sys.argv[1], [("grpc.max_receive_message_length", -1)]) as channel:
        for line in sys.stdin:
            threading.Thread(target=call, args=[channel, *line.rstrip("\n").split(" ")]).start()

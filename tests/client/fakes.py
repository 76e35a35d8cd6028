"""A gRPC server in this process, for the faults that a real one does not make on request."""

import asyncio
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import cache

import grpc
import numpy as np
from google.rpc import error_details_pb2, status_pb2

from embank import AsyncClient, Client
from embank.protobuf.wire import decode_tensor, encode_tensor
from embank.v1 import embeddings_pb2_grpc, lookup_pb2, table_pb2


class Echo(embeddings_pb2_grpc.EmbeddingsServicer):
    """The row of an id is [id]. A unary call first raises the next of `faults`, if there is one."""

    def __init__(self, faults=()):
        self.faults = iter(faults)
        self.version = 1
        self.requests = []
        self.headers = []
        self.peers = set()
        self.bundles = []

    def Lookup(self, request, context):
        self.receive(request, context)
        return self.answer(request)

    def Upsert(self, request, context):
        self.receive(request, context)
        return table_pb2.UpsertResponse(version=self.version)

    def Erase(self, request, context):
        self.receive(request, context)
        return table_pb2.EraseResponse(version=self.version)

    def LookupStream(self, messages, context):
        self.peers.add(context.peer())
        self.headers.append(dict(context.invocation_metadata()))
        for message in messages:
            self.bundles.append(message.requests)
            yield from self.answer_bundle(message.requests, context)

    def answer_bundle(self, requests, context):
        responses = [{"tag": r.tag, "response": self.answer(r.request)} for r in reversed(requests)]
        yield lookup_pb2.LookupStreamResponse(responses=responses)

    def receive(self, request, context):
        self.requests.append(request)
        self.headers.append(dict(context.invocation_metadata()))
        self.peers.add(context.peer())
        if fault := next(self.faults, None):
            fail(context, *fault)

    def answer(self, request):
        rows = decode_tensor(request.ids, "ids").astype(np.float32)[:, None]
        sequence = lookup_pb2.Sequence(
            name=request.schema.features[0].name,
            lengths=request.lengths,
            values=encode_tensor(rows),
        )
        return lookup_pb2.LookupResponse(version=self.version, sequences=[sequence])


def fail(context, code, reason=None):
    if reason:
        status = status_pb2.Status(code=code.value[0])
        status.details.add().Pack(error_details_pb2.ErrorInfo(reason=reason, domain="embank"))
        context.set_trailing_metadata([("grpc-status-details-bin", status.SerializeToString())])
    context.abort(code, "a planned fault")


@contextmanager
def serving(servicer, address="127.0.0.1:0"):
    with ThreadPoolExecutor(16) as threads:
        server = grpc.server(threads)
        embeddings_pb2_grpc.add_EmbeddingsServicer_to_server(servicer, server)
        port = server.add_insecure_port(address)
        server.start()
        try:
            yield address if address.startswith("unix:") else f"127.0.0.1:{port}"
        finally:
            server.stop(None).wait()


@cache
def background_loop():
    """One for all: gRPC logs errors while several loops wait in it."""
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, daemon=True).start()
    return loop


class Awaited:
    """An AsyncClient on another thread's loop, called like a Client, so one test covers both."""

    def __init__(self, *args, **kwargs):
        self._client = AsyncClient(*args, **kwargs)
        self._loop = background_loop()  # Now, or threads that call at once would each make one.

    def __getattr__(self, name):
        member = getattr(self._client, name)
        if not callable(member):
            return member
        return lambda *args, **kwargs: asyncio.run_coroutine_threadsafe(
            member(*args, **kwargs), self._loop
        ).result()

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.close()


CLIENTS = [Client, Awaited]

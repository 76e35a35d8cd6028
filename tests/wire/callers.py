"""One way to call a server through each of several gRPC libraries."""

import itertools
import json
import subprocess
import sys
import threading
from base64 import b64decode, b64encode
from concurrent.futures import Future, ThreadPoolExecutor
from typing import NamedTuple

from google.protobuf import json_format
from google.rpc import error_details_pb2, status_pb2
from grpc import StatusCode

from embank.v1 import lookup_pb2 as pb
from harness.servers import ROOT
from harness.tools import tool
from tests.wire import builds

CODES = {code.value[0]: code.name for code in StatusCode}
REPLIES = {"Lookup": pb.LookupResponse, "LookupStream": pb.LookupStreamResponse}
PIPES = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}


class Outcome(NamedTuple):
    code: str
    message: str
    info: error_details_pb2.ErrorInfo
    replies: list


class Relay:
    """Calls over one lasting channel, through a program of relays/."""

    def __init__(self, command, address):
        self._process = subprocess.Popen([*command, address], **PIPES)
        self._numbers = itertools.count()
        self._open = {}
        self._reader = threading.Thread(target=self._read)
        self._reader.start()

    def start(self, rpc, *requests, timeout_s=60, compression="identity", hold=False):
        """Returns the future Outcome."""
        number, outcome = next(self._numbers), Future()
        self._open[number] = rpc, outcome
        head = f"{number} {rpc} {int(timeout_s * 1000)} {compression} {'hold' if hold else 'close'}"
        words = [head.encode(), *(b64encode(each.SerializeToString()) for each in requests)]
        self._process.stdin.write(b" ".join(words) + b"\n")
        self._process.stdin.flush()
        return outcome

    def close(self):
        self._process.kill()
        self._reader.join()
        self._process.communicate()

    def _read(self):
        for line in self._process.stdout:
            number, code, *words = line.rstrip(b"\n").split(b" ")
            message, info, *replies = map(b64decode, words)
            rpc, outcome = self._open.pop(int(number))
            info = error_details_pb2.ErrorInfo.FromString(info)
            replies = list(map(REPLIES[rpc].FromString, replies))
            outcome.set_result(Outcome(CODES[int(code)], message.decode(), info, replies))
        for _, outcome in self._open.values():
            outcome.set_exception(RuntimeError("the relay has ended"))


class Grpcurl:
    """A process for each call, which learns the messages by reflection."""

    def __init__(self, address):
        self._command = [tool("grpcurl"), "-plaintext", "-format-error", "-d", "@"]
        self._address = address
        self._threads = ThreadPoolExecutor(4)

    def start(self, rpc, *requests, timeout_s=60, hold=False):
        """grpcurl would not end while its input is open, so it cannot `hold` a stream."""
        return self._threads.submit(self._call, rpc, requests, timeout_s)

    def close(self):
        self._threads.shutdown()

    def _call(self, rpc, requests, timeout_s):
        limits = "-max-time", str(timeout_s), "-max-msg-sz", str(2**30)
        command = [*self._command, *limits, self._address, f"embank.v1.Embeddings/{rpc}"]
        text = "".join(map(json_format.MessageToJson, requests))
        ended = subprocess.run(command, input=text, capture_output=True, text=True)
        status, info = status_pb2.Status(), error_details_pb2.ErrorInfo()
        if ended.returncode:
            assert ended.stderr.startswith("{"), ended.stderr
            json_format.Parse(ended.stderr, status)
        for detail in status.details:
            assert detail.Unpack(info)
        # Each reply ends with a line that is a closing brace.
        objects = json.loads("[" + ended.stdout.replace("\n}\n{", "\n},\n{") + "]")
        replies = [json_format.ParseDict(each, REPLIES[rpc]()) for each in objects]
        return Outcome(CODES[status.code], status.message, info, replies)


def _grpcio(python):
    return lambda address: Relay([python, builds.RELAYS / "relay.py"], address)


# Each takes an address, and skips the test if its tools are missing.
LIBRARIES = {
    "grpcio": _grpcio(sys.executable),
    "oldest grpcio": _grpcio(ROOT / ".venv-oldest/bin/python"),
    "grpc-go": lambda address: Relay(builds.go().relay, address),
    "grpc-java": lambda address: Relay(builds.java().relay, address),
    "grpcurl": Grpcurl,
}

"""A client in a forked process works, or says at once why it cannot."""

import subprocess
import sys

import pytest

from harness.servers import ROOT
from tests.client.test_package import OLDEST

# Prints, for each state of the parent, what became of an inherited and of a new client.
PARENT = """
import asyncio, os, signal, sys, threading, urllib.request
import embank
from embank.transport import forks

address, direct = sys.argv[1], urllib.request.build_opener(urllib.request.ProxyHandler({}))
client = embank.Client(address)

def outcome(make, tries=5):
    if not (child := os.fork()):
        signal.alarm(30)
        try:
            with make() as own:
                os._exit(0 if own.rows("dense", [1]).shape[0] == 1 else 1)
        except embank.FailedPrecondition as error:
            os._exit(2 if "was forked" in str(error) else 1)
    status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    # After a busy fork, the threads that gRPC restarts now and then crash the child on their own.
    if forks.busy and tries and -status in (signal.SIGSEGV, signal.SIGABRT):
        return outcome(make, tries - 1)
    return {0: "works", 2: "refused"}.get(status, status)

def report(state):
    print(state, outcome(lambda: client), outcome(lambda: embank.Client(address)), flush=True)

async def with_asyncio():
    async with embank.AsyncClient(address) as other:
        await other.tables()
        report("asyncio")

def wait_in_a_call():
    try:
        waiting.tables(min_version=2**40)
    except embank.EmbankError:
        pass

report("unused")
with embank.Client(address) as other:
    other.tables()
report("closed")
client.tables()
report("idle")
with embank.Client(address, stream=True) as other:
    other.rows("dense", [0])
    report("stream")
asyncio.run(with_asyncio())
with embank.Client(address) as waiting:
    (thread := threading.Thread(target=wait_in_a_call)).start()
    while "\\nembank_queue_requests 1" not in direct.open(sys.argv[2]).read().decode():
        os.sched_yield()
    report("call")
thread.join()
client.tables()
"""


@pytest.mark.parametrize(
    ("python", "usable"), [(sys.executable, 3), (OLDEST, 1)], ids=["newest", "oldest"]
)
def test_a_forked_client_works_unless_grpc_was_busy(server, python, usable):
    command = [python, "-c", PARENT, server.address, server.metrics_url]
    printed = subprocess.check_output(command, cwd=ROOT / "client", text=True, timeout=200)
    states = ["unused", "closed", "idle", "stream", "asyncio", "call"]
    assert printed.splitlines() == [
        *(f"{state} works works" for state in states[:usable]),
        *(f"{state} refused refused" for state in states[usable:]),
    ]

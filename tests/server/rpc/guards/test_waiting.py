"""Who gets the room for calls that wait, when there is too little of it."""

import asyncio
import contextlib
from types import SimpleNamespace

import grpc
import pytest

from embank.v1.table_pb2 import ListTablesRequest
from embank_server import publish, upsert
from embank_server.errors import Refusal
from embank_server.limits import Limits
from embank_server.rpc.waiting import WaitingRoom
from harness import hogs
from harness.frames import prefixed, pump_until
from harness.raw import connect, lookup_request
from harness.servers import launch, serve, wait_until

MIB = 1 << 20


def early(ids, version):
    return lookup_request([{"name": hogs.TABLE}], [0] * ids, [ids], min_version=version)


@pytest.mark.parametrize("ids", [1, 4000], ids=["small calls", "large calls"])
@pytest.mark.parametrize("routed", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_connections_that_wait_for_ever_leave_room_to_wait_for_a_write(
    tmp_path, transport, ids, routed
):
    version = publish(tmp_path, hogs.hogged_table())
    flags = "--transport", transport, "--max-queued-bytes", 6 * MIB
    flags += "--max-queued-requests", 3 * 64 if ids == 1 else 8192
    with contextlib.ExitStack() as stack:
        server = shard = stack.enter_context(serve(tmp_path, *flags))
        if routed:
            server = stack.enter_context(launch("route", "--shard", shard.address, *flags))
        connections = stack.enter_context(hogs.Scene(server, tmp_path, 6 * MIB).connections(10))
        stub = stack.enter_context(connect(server.address))
        calls, for_ever = [], prefixed(early(ids, hogs.FAR_VERSION))

        def are_all_settled():
            still_open = sum(not each.has_ended for each in calls)
            return calls[-1].has_ended and still_open == server.metric("embank_queue_requests")

        for connection in connections:
            calls.extend(connection.start("Lookup", for_ever) for _ in range(40))
            pump_until(connections, are_all_settled)
        assert {each.outcome for each in calls if each.has_ended} == {"RESOURCE_EXHAUSTED"}

        with pytest.raises(grpc.RpcError, match=f"version {version + 1} was not reached"):
            stub.ListTables(ListTablesRequest(min_version=version + 1), timeout=1)
        waiting = stub.Lookup.future(early(ids, version + 1))
        with pytest.raises(grpc.FutureTimeoutError):  # It has not been refused.
            waiting.result(0.3)
        assert upsert(tmp_path, {hogs.TABLE: ([0], [[2.0] * hogs.DIM])}) == version + 1
        assert waiting.result(30).version == version + 1
        for connection in connections:
            connection.socket.close()
        wait_until(lambda: not shard.metric("embank_queue_requests"))
    assert "Traceback" not in server.log()


def outcomes(among, arrivals, shares):
    """Calls of these callers and connections come in turn to a room for eight, and stay."""

    async def wait(room, caller, connection):
        with contextlib.suppress(Refusal):
            async with room.holding(SimpleNamespace(caller=caller, connection_id=connection), 1):
                await asyncio.Event().wait()

    async def run():
        room, tasks = WaitingRoom(among, Limits(max_queued_requests=24), shares), []
        for each in arrivals:
            tasks.append(asyncio.create_task(wait(room, *each)))
            await asyncio.sleep(0.001)
        return "".join("x" if task.done() else "." for task in tasks)

    return asyncio.run(run())


CROWD = [(0, "a")] * 4 + [(0, "b")] * 2 + [(0, "c"), (0, "d"), (0, "e")]


def test_the_newest_call_of_the_connection_that_holds_the_most_gives_way():
    assert outcomes("waiters", CROWD, {}) == "...x....."


def test_a_write_keeps_its_place():
    assert outcomes("writers", CROWD, {}) == "........x"


def test_a_named_caller_displaces_no_other_callers_calls():
    arrivals = [(1, "a")] * 4 + [(2, connection) for connection in "bcde"]
    assert outcomes("waiters", arrivals, {1: 1, 2: 1}) == "......xx"

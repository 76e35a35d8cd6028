"""What clients that hog a server cost it, and cost a caller who makes small lookups meanwhile."""

import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from benchmarks.measure import print_table
from benchmarks.serving import hogs
from benchmarks.serving.meters import MIB, cpu_seconds, peak_mib, reset_peak
from embank_server import publish
from tests.support.frames import Connection, prefixed
from tests.support.servers import launch, serve, wait_until


@contextmanager
def _store() -> Iterator[Path]:
    with tempfile.TemporaryDirectory() as folder:
        publish(store := Path(folder, "store"), hogs.hogged_table())
        yield store


def run_hogs(transport: str, quick: bool) -> None:
    """Each has a new server, so that none finds memory that another has left free."""
    limit_bytes, rows = (16 if quick else 64) * MIB, []
    flags = "--allow-writes", "--max-queued-bytes", limit_bytes, "--max-stream-stall-s", 2
    with _store() as store:
        for hog in hogs.HOGS:
            with serve(store, "--transport", transport, *flags) as server:
                scene = hogs.Scene(server, store, limit_bytes)
                with scene.bystander.calling(server.address):
                    before_mib = reset_peak(server.process.pid)
                    outcomes = hog(scene)
                wait_until(lambda: not server.metric("embank_queue_bytes"))
                bystander = scene.bystander
                rows.append(
                    (
                        hog.__name__.replace("_", " "),
                        f"{peak_mib(server.process.pid) - before_mib:,.0f}",
                        f"{bystander.failures.total()} of {bystander.answers}",
                        f"{bystander.slowest_s * 1e3:,.0f}",
                        "; ".join(f"{count:,} {what}" for what, count in outcomes.most_common()),
                    )
                )
    others = "another caller's failures", "its slowest, ms"
    print_table(
        (f"limit {limit_bytes // MIB} MiB", "growth, MiB", *others, "the hog's calls"), rows
    )


def run_tiny_elements(transport: str, quick: bool) -> None:
    """CPU time includes reading the message. Growth is from before the first."""
    size_bytes, flags = (16 if quick else 60) * MIB, ("--transport", transport, "--allow-writes")
    rows = {name: [name] for name in hogs.tiny_elements(0)}
    with (
        _store() as store,
        serve(store, *flags) as server,
        launch("route", "--shard", server.address, *flags) as router,
    ):
        for each in server, router:
            pid, before_mib = each.process.pid, reset_peak(each.process.pid)
            for name, (rpc, data) in hogs.tiny_elements(size_bytes).items():
                with Connection(each.address) as connection:
                    before_s = cpu_seconds(pid)
                    if connection.call(rpc, prefixed(data)).outcome != "RESOURCE_EXHAUSTED":
                        raise RuntimeError(f"a message of {name} was not refused")
                cpu_ms, growth_mib = 1e3 * (cpu_seconds(pid) - before_s), peak_mib(pid) - before_mib
                rows[name] += f"{cpu_ms:.0f}", f"{growth_mib:.0f}"
    columns = "server CPU, ms", "growth, MiB", "router CPU, ms", "growth, MiB"
    print_table((f"{size_bytes // MIB} MiB of", *columns), rows.values())


def run_vanishing(transport: str, quick: bool) -> None:
    """The client leaves a call open and then reads nothing, not even pings."""
    with (
        _store() as store,
        serve(store, "--transport", transport) as server,
        Connection(server.address) as connection,
    ):
        connection.start("LookupStream", closes=False)
        connection.wait(lambda: server.metric("embank_streams"))
        vanished_at = time.monotonic()
        while server.metric("embank_streams"):
            time.sleep(0.25)
        print_table(["a vanished client is held, s"], [[f"{time.monotonic() - vanished_at:.0f}"]])

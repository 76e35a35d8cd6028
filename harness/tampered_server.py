"""`embank-server`, after the functions of this module that $TAMPER names."""

import ctypes
import os
import resource
import sys
import time
from pathlib import Path

from embank_server.cli import main
from embank_server.engine.following.loader import Loader
from embank_server.engine.following.served import Served
from embank_server.engine.tables.versions import Versions
from embank_server.lookup.step import Step
from embank_server.rpc import decoding
from embank_server.rpc.hosting import rules, watchdog
from embank_server.rpc.lookups import Lookups
from embank_server.search import searcher


def faults():
    """A lookup of a table with one of these names has that effect on the engine."""
    plan, refuse = Lookups.plan, Lookups.refuse

    def faulty_plan(lookups, schema, *others):
        while b"stuck" in schema and not Path(os.environ["UNSTUCK_BY"]).exists():
            time.sleep(0.01)
        if b"frozen" in schema:
            ctypes.PyDLL(None).sleep(600)  # It keeps the GIL.
        return plan(lookups, schema, *others)

    def faulty_refuse(lookups, batch, request, error):
        assert "buggy" not in str(error)
        refuse(lookups, batch, request, error)

    Lookups.plan, Lookups.refuse = faulty_plan, faulty_refuse
    watchdog.UNHEALTHY_TICKS = 2


def slow_steps():
    """A step takes one request, and 20 ms of no CPU. The log tells how many run at once."""
    step, running = Step.__call__, []

    def slow_step(self, batch, count, most=1, visible=None):
        running.append(self)
        sys.stderr.write(f"steps at once: {len(running)}\n")
        time.sleep(0.02)
        running.remove(self)
        return step(self, batch, count, 1, visible)

    Step.__call__ = slow_step


def endless_scans():
    """A search's scan goes on until it is stopped. The log tells when it begins and ends."""

    def endless(scanner, scan, parts):
        print("scan begun", flush=True)
        while not scan.is_stopped:
            time.sleep(0.01)
        print("scan stopped", flush=True)

    searcher.run_scan = endless


def two_permits():
    """Fewer than threads, as on a GPU."""
    start = Lookups.__init__

    def with_two_permits(lookups, *arguments):
        start(lookups, *arguments)
        engine = lookups.for_transport
        lookups.for_transport = engine._replace(usual=engine.usual._replace(permits=2))

    Lookups.__init__ = with_two_permits


def stuck_compiler():
    """A schema with the word "stuck" compiles only once $UNSTUCK_BY exists."""
    decode = decoding.decode_schema

    def slow_decode(schema, limits):
        while b"stuck" in schema and not Path(os.environ["UNSTUCK_BY"]).exists():
            time.sleep(0.01)
        return decode(schema, limits)

    decoding.decode_schema = slow_decode


def stuck_follower():
    """It loads no table while $STUCK_BY/loading exists, and takes no erasure ahead of one while
    $STUCK_BY/erasing does."""

    load, erase_ahead = Loader.load, Served.erase_ahead

    def wait(switch):
        while Path(os.environ["STUCK_BY"], switch).exists():
            time.sleep(0.01)

    def stuck_load(loader, state, names, *others):
        if names:
            wait("loading")
        return load(loader, state, names, *others)

    def stuck_erase_ahead(served, head):
        wait("erasing")
        erase_ahead(served, head)

    Loader.load, Served.erase_ahead = stuck_load, stuck_erase_ahead


def early_exit():
    watchdog.FATAL_TICKS = rules.FATAL_TICKS = 8


def panic_at_a_stall():
    del rules.REFUSALS["stall"]


def quick_pings():
    rules.PING_AFTER_S, rules.PING_TIMEOUT_S = 0.5, 2


def short_waits():
    """Many mutated requests ask for a version that never comes."""
    wait_for = Versions.wait_for
    Versions.wait_for = lambda self, version, least, _: wait_for(self, version, least, 0.002)


def low_soft_limit():
    resource.setrlimit(
        resource.RLIMIT_NOFILE, (1024, resource.getrlimit(resource.RLIMIT_NOFILE)[1])
    )


def low_hard_limit():
    resource.setrlimit(resource.RLIMIT_NOFILE, (1024, 1024))


def no_extension():
    sys.modules["embank_server.transport._native"] = None


if __name__ == "__main__":
    for change in os.environ["TAMPER"].split():
        globals()[change]()
    main()

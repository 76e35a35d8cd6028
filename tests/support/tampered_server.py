"""`embank-server`, after the functions of this module that $TAMPER names."""

import ctypes
import os
import resource
import sys
import time
from pathlib import Path

from embank_server.cli import main
from embank_server.engine.tables.versions import Versions
from embank_server.rpc.hosting import rules, watchdog
from embank_server.rpc.lookups import Lookups


def faults():
    """A lookup of a table with one of these names has that effect on the engine."""
    plan, refuse = Lookups.plan, Lookups.refuse

    def faulty_plan(lookups, schema, *others):
        while b"stuck" in schema and not Path(os.environ["UNSTUCK_BY"]).exists():
            time.sleep(0.01)
        if b"frozen" in schema:
            ctypes.PyDLL(None).sleep(600)  # It keeps the GIL.
        return plan(lookups, schema, *others)

    def faulty_refuse(lookups, batch, work, row, error):
        assert "buggy" not in str(error)
        refuse(lookups, batch, work, row, error)

    Lookups.plan, Lookups.refuse = faulty_plan, faulty_refuse
    watchdog.UNHEALTHY_TICKS = 2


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

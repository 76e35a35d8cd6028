"""One process that answers RPCs."""

import gc
import logging
import os
import sys
from collections.abc import Callable
from typing import TYPE_CHECKING, NoReturn

import uvloop

from embank_server.engine.devices.device import DeviceError
from embank_server.errors import CannotServe
from embank_server.processes.heap import keep_freed_memory_briefly
from embank_server.settings import HostSettings
from embank_server.store.errors import StoreError

if TYPE_CHECKING:
    from embank_server.rpc.hosting.host import Host, Service

log = logging.getLogger(__name__)

# Makes a worker's service from its number, inside the event loop. It must pickle.
ServiceFactory = Callable[[int], "Service"]


def run_worker(
    settings: HostSettings,
    make_service: ServiceFactory,
    number: int,
    on_made: Callable[["Host", "Service"], object],
    on_ready: Callable[[], object],
) -> str | None:
    """Serves until stopped. Returns the cause of a failure; the caller must then `end_process`."""
    from embank_server.rpc.hosting.host import Host

    async def serve() -> None:
        service = make_service(number)
        host = Host(settings, service)
        on_made(host, service)
        await host.run(on_ready)

    keep_freed_memory_briefly(min(settings.limits.max_queued_bytes // 8, 128 << 20))
    sys.setswitchinterval(0.001)  # How long another thread may keep the event loop from the GIL.
    # A full collection walks every cached plan while it holds the GIL, and new plans bring it on.
    gc.set_threshold(*gc.get_threshold()[:2], 1000)
    try:
        uvloop.new_event_loop().run_until_complete(serve())
    except (CannotServe, DeviceError, StoreError, MemoryError, OSError) as error:
        return str(error) or "out of memory"
    except Exception as error:  # An ordinary exit would wait for threads, with the port still open.
        log.exception("the server failed")
        return f"the server failed ({type(error).__name__}); please report the traceback above"
    return None


def end_process(exit_code: int) -> NoReturn:
    """Does not wait for threads, which may be loading a table or stuck on a dead device."""
    logging.shutdown()
    os._exit(exit_code)

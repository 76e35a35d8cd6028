"""From settings to a running server or router, and to its exit code."""

import contextlib
import logging
import resource
import sys
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack
from dataclasses import replace
from typing import NoReturn

from embank.commands import printable
from embank_server.addresses import Address
from embank_server.monitoring.endpoint import metrics_endpoint
from embank_server.monitoring.instruments import Reading
from embank_server.monitoring.logs import configure_logs
from embank_server.processes.supervisor import Supervisor
from embank_server.processes.worker import ServiceFactory, end_process, run_worker
from embank_server.settings import HostSettings
from embank_server.transport.choice import transport_name

log = logging.getLogger(__name__)


def launch(settings: HostSettings, make_service: ServiceFactory) -> NoReturn:
    configure_logs(settings.log_format, settings.log_level)
    settings = replace(settings, transport=transport_name(settings.transport, settings.io_threads))
    _allow_many_files()
    sources: list[Callable[[], list[Reading]]] = []
    with ExitStack() as stack:
        claims: list[AbstractContextManager[Address]] = [each.claim() for each in settings.listen]
        listen = list(map(stack.enter_context, claims))
        settings = replace(settings, listen=listen)
        where = " and ".join(map(str, listen))
        if settings.metrics_listen is not None:
            endpoint = metrics_endpoint(
                settings.metrics_listen, lambda: [each for read in sources for each in read()]
            )
            where += f"; metrics at http://{stack.enter_context(endpoint)}/metrics"

        def on_ready() -> None:
            log.info("serving on %s", where)

        if settings.workers == 1:
            failure = run_worker(
                settings,
                make_service,
                0,
                lambda _, service: sources.append(service.metrics.read),
                on_ready,
            )
        else:
            supervisor = Supervisor(settings, make_service)
            sources.append(supervisor.read_metrics)
            failure = supervisor.run(on_ready)
    if failure is None:
        log.info("stopped")
    elif settings.log_format == "json":
        log.error("%s", failure)
    else:
        print(f"error: {printable(failure)}", file=sys.stderr, flush=True)
    end_process(0 if failure is None else 1)


def _allow_many_files() -> None:
    """Raises the limit on open files. The usual 1,024 is for programs that use `select`."""
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with contextlib.suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))

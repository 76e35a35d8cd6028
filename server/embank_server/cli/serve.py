"""`embank-server serve`."""

import logging
import re
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from embank_server.cli.arguments import store_argument
from embank_server.cli.hosting import host_options, host_settings
from embank_server.settings import ServeSettings
from embank_server.store.log.commits import MAX_PARTITIONS

if TYPE_CHECKING:
    from embank_server.rpc.hosting.host import Service

log = logging.getLogger(__name__)

_MOST_THREADS = 16  # By default. More of them mostly wait for the GIL.
_DEFAULT = click.core.ParameterSource.DEFAULT


def _place(text: str) -> tuple[int, int]:
    if not (match := re.fullmatch(r"([0-9]{1,9})/([0-9]{1,9})", text)):
        raise ValueError(f"{text!r} is not I/N, such as 0/4")
    shard, shards = map(int, match.groups())
    if not shard < shards <= MAX_PARTITIONS:
        raise ValueError(
            f"in {text!r}, N must be from 1 to {MAX_PARTITIONS}, and I from 0 to N - 1"
        )
    return shard, shards


@click.command()
@store_argument
@click.option(
    "--device",
    default="auto",
    show_default=True,
    help="auto, cpu, cuda:N, or cuda:N,cuda:M for a worker on each.",
)
@click.option(
    "--threads",
    type=click.IntRange(1, 64),
    metavar="N",
    help="Threads of each worker that answer lookups.  [default: the cores that the process may "
    f"use, divided among its workers, and at most {_MOST_THREADS}]",
)
@click.option(
    "--tables",
    multiple=True,
    metavar="GLOB",
    help="Load only tables whose whole name matches; may be repeated. It does not limit writes.",
)
@click.option(
    "--partition",
    type=_place,
    metavar="I/N",
    help="Load only share I of N, counted from 0, of each partitioned table. Replicas behind one "
    "address must have the same.",
)
@click.option(
    "--host-tables",
    multiple=True,
    metavar="GLOB",
    help="Keep these in pinned host memory instead of on the GPU; may be repeated.",
)
@click.option(
    "--gpu-cache-bytes",
    type=click.IntRange(0),
    metavar="N",
    help="GPU memory of each worker for the hottest rows of tables on the host; 0 for none.  "
    "[default: a third of what is free]",
)
@click.option(
    "--max-table-bytes",
    type=click.IntRange(1),
    metavar="N",
    help="The room for tables, of which upserts may fill 90%.  [default: the memory at hand]",
)
@click.option(
    "--skip-unloadable",
    is_flag=True,
    help="Go on without a table that does not fit or is damaged, and refuse reads of it.",
)
@click.option("--allow-writes", is_flag=True, help="Take Upsert and Erase calls.")
@click.option(
    "--wait-for-store", is_flag=True, help="If STORE does not exist yet, wait for its first import."
)
@click.option(
    "--cache-dir",
    type=click.Path(file_okay=False, path_type=Path),
    envvar="EMBANK_STORE_CACHE_DIR",  # EMBANK_CACHE_DIR is for compiled kernels.
    show_envvar=True,
    help="Where to keep the table files of an s3:// store.  [default: ~/.cache/embank/stores]",
)
@click.option(
    "--max-cache-bytes",
    type=click.IntRange(1),
    metavar="N",
    help="The most that those files may take.  [default: the room on their disk]",
)
@host_options
def serve(
    store: Path,
    device: str,
    threads: int | None,
    tables: tuple[str, ...],
    partition: tuple[int, int] | None,
    host_tables: tuple[str, ...],
    gpu_cache_bytes: int | None,
    max_table_bytes: int | None,
    allow_writes: bool,
    wait_for_store: bool,
    skip_unloadable: bool,
    cache_dir: Path | None,
    max_cache_bytes: int | None,
    **options: Any,
) -> None:
    """Serve the tables of STORE over gRPC, and follow its commits."""
    from embank_server.engine.devices.choice import device_names
    from embank_server.engine.devices.device import DeviceError
    from embank_server.engine.devices.host_limits import usable_cores
    from embank_server.processes.launch import launch
    from embank_server.store.backends.opening import open_backend

    is_given = click.get_current_context().get_parameter_source("workers") != _DEFAULT
    try:
        devices = device_names(device, options["workers"] if is_given else None)
    except ValueError as error:
        raise click.BadParameter(str(error), param_hint="--device") from None
    except DeviceError as error:
        raise click.ClickException(str(error)) from None
    host = host_settings(options | {"workers": len(devices)}, allow_writes)
    if "cpu" in devices and (host_tables or gpu_cache_bytes is not None):
        flag = "--host-tables" if host_tables else "--gpu-cache-bytes"
        raise click.UsageError(f"{flag} applies to a GPU, and the device is cpu")
    backend = open_backend(store)
    # Other commands read the variable too, so it may well be set for a whole machine.
    source = click.get_current_context().get_parameter_source("cache_dir")
    has_cache_flag = max_cache_bytes or source is click.core.ParameterSource.COMMANDLINE
    if has_cache_flag and isinstance(backend.layout.root, Path):
        raise click.UsageError("--cache-dir and --max-cache-bytes apply only to an s3:// store")
    if not wait_for_store or store.is_file():
        backend.read_identity()  # A missing store is reported before anything starts.
    settings = ServeSettings(
        host=host,
        store=store,
        devices=devices,
        tables=tables,
        host_tables=host_tables,
        max_table_bytes=max_table_bytes,
        allow_writes=allow_writes,
        wait_for_store=wait_for_store,
        skip_unloadable=skip_unloadable,
        gpu_cache_bytes=gpu_cache_bytes,
        cache_dir=cache_dir,
        max_cache_bytes=max_cache_bytes,
        partition=partition or (0, 1),
        threads=threads or min(max(usable_cores() // host.workers, 1), _MOST_THREADS),
    )
    launch(host, partial(_service, settings))


def _service(settings: ServeSettings, worker: int) -> "Service":
    from embank_server.rpc.service import TableService
    from embank_server.store.backends.opening import open_backend

    if settings.wait_for_store and worker == 0:
        backend = open_backend(settings.store)
        if not backend.newest_version():
            log.warning("waiting for the first import into %s", backend.layout.root)
    name = settings.devices[worker]
    sharing = settings.devices.count(name)
    if name != "cpu" and sharing > 1 and settings.devices.index(name) == worker:
        log.warning(
            "%d workers share %s, each with its own tables in an equal part of its memory; "
            "one worker with as many --threads needs only one copy",
            sharing,
            name,
        )
    return TableService(settings, worker)

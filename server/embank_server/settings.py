"""The checked options of a process, as plain values that can be sent to a worker."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from embank_server.addresses import Address, TcpAddress
from embank_server.limits import Limits
from embank_server.monitoring.logs import LogFormat


@dataclass(frozen=True)
class TlsFiles:
    cert: Path
    key: Path
    client_ca: Path | None


@dataclass(frozen=True)
class HostSettings:
    """What a server and a router have in common."""

    listen: Sequence[Address]
    metrics_listen: TcpAddress | None
    workers: int
    transport: str  # `launch` replaces "auto".
    io_threads: int | None
    limits: Limits
    tls: TlsFiles | None
    read_tokens: Path | None
    write_tokens: Path | None
    access: Path | None
    drain_delay_s: float
    drain_timeout_s: float
    max_connection_age_s: int | None
    trace_endpoint: str | None
    log_format: LogFormat
    log_level: str


@dataclass(frozen=True, kw_only=True)
class EngineSettings:
    """Which tables a process holds, and where."""

    store: str | os.PathLike[str]
    devices: Sequence[str]  # One for each worker.
    tables: Sequence[str]
    host_tables: Sequence[str]
    max_table_bytes: int | None = None
    allow_writes: bool = False
    sweeps: bool = True  # Whether it removes erased rows from the store's files.
    wait_for_store: bool = False
    skip_unloadable: bool = False
    gpu_cache_bytes: int | None = None
    partition: tuple[int, int] = (0, 1)  # Which of how many shares of a partitioned table.
    cache_dir: Path | None = None
    max_cache_bytes: int | None = None


@dataclass(frozen=True, kw_only=True)
class ServeSettings(EngineSettings):
    host: HostSettings
    threads: int = 1  # Of each worker.


@dataclass(frozen=True)
class RouteSettings:
    """The TLS files and the token are those toward the shards."""

    host: HostSettings
    shards: Sequence[str]
    connections: int
    tls_ca: Path | None
    tls_cert: Path | None
    tls_key: Path | None
    tls_server_name: str | None
    token_file: Path | None
    allow_writes: bool

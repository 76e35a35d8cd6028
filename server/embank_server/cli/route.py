"""`embank-server route`."""

from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from embank_server.cli.hosting import FILE, host_options, host_settings
from embank_server.settings import RouteSettings

if TYPE_CHECKING:
    from embank_server.rpc.hosting.host import Service


def _shard_address(text: str) -> str:
    """Checks a --shard address, since gRPC takes any text and then never connects."""
    if text.startswith("unix:") and text != "unix:":
        return text
    host, _, port = text.rpartition(":")
    if not host or not port.isdecimal() or ("/" in text and not text.startswith("dns:")):
        raise ValueError(f"{text!r} is not HOST:PORT, dns:///HOST:PORT, ipv4:... or unix:PATH")
    if "," in text and not text.startswith(("ipv4:", "ipv6:")):
        raise ValueError(f"{text!r} names several replicas; write ipv4:IP:PORT,IP:PORT")
    return text


@click.command()
@click.option(
    "--shard",
    "shards",
    required=True,
    multiple=True,
    type=_shard_address,
    metavar="ADDRESS",
    help="One shard with all its replicas: HOST:PORT, dns:///HOST:PORT, ipv4:IP:PORT,IP:PORT or "
    "unix:PATH. Repeat it for each shard.",
)
@click.option(
    "--shard-connections",
    type=click.IntRange(1, 1024),
    default=4,
    show_default=True,
    help="Connections to each replica. Over all routers, have several for each worker of a shard.",
)
@click.option("--shard-tls-ca", type=FILE, help="Use TLS toward shards, and trust these CAs.")
@click.option("--shard-tls-cert", type=FILE, help="The PEM chain that the router shows to shards.")
@click.option("--shard-tls-key", type=FILE, help="That certificate's PEM key.")
@click.option(
    "--shard-tls-server-name",
    metavar="NAME",
    help="The name in the shards' certificates, if not that of their addresses.",
)
@click.option(
    "--shard-token-file",
    type=FILE,
    help="A read token to list the shards' tables with. Calls carry their caller's own token.",
)
@click.option(
    "--allow-anonymous-reads",
    is_flag=True,
    help="Let callers without tokens or certificates read through --shard-tls-cert.",
)
@click.option(
    "--allow-writes",
    is_flag=True,
    help="Pass Upsert and Erase calls on. At least one shard needs this flag too.",
)
@host_options
def route(
    shards: tuple[str, ...],
    shard_connections: int,
    shard_tls_ca: Path | None,
    shard_tls_cert: Path | None,
    shard_tls_key: Path | None,
    shard_tls_server_name: str | None,
    shard_token_file: Path | None,
    allow_anonymous_reads: bool,
    allow_writes: bool,
    **options: Any,
) -> None:
    """Answer as one server for shards that each serve a part of one store.

    Replies and errors are those of a single server, with two exceptions. A reply that is too large
    is refused before its ids are checked. A Score at an exact version is refused if its table's dim
    has changed since. Certificates and tokens are read again as they change.
    """
    from embank_server.processes.launch import launch

    host = host_settings(options, allow_writes)
    if len(set(shards)) < len(shards):
        raise click.UsageError(f"--shard {max(shards, key=shards.count)} is given twice")
    if bool(shard_tls_cert) != bool(shard_tls_key):
        raise click.UsageError("--shard-tls-cert and --shard-tls-key go together")
    if (shard_tls_cert or shard_tls_server_name) and not shard_tls_ca:
        raise click.UsageError("TLS toward shards needs --shard-tls-ca")
    checks_callers = host.read_tokens or host.access or (host.tls and host.tls.client_ca)
    if allow_anonymous_reads and (checks_callers or not shard_tls_cert):
        raise click.UsageError(
            "--allow-anonymous-reads applies with --shard-tls-cert, and without --access, "
            "--read-tokens and --tls-client-ca"
        )
    if shard_tls_cert and not (checks_callers or allow_anonymous_reads):
        raise click.UsageError(
            "--shard-tls-cert would let any caller read as the router; add --tls-client-ca, "
            "--access or --read-tokens, or else --allow-anonymous-reads"
        )
    settings = RouteSettings(
        host=host,
        shards=shards,
        connections=shard_connections,
        tls_ca=shard_tls_ca,
        tls_cert=shard_tls_cert,
        tls_key=shard_tls_key,
        tls_server_name=shard_tls_server_name,
        token_file=shard_token_file,
        allow_writes=allow_writes,
    )
    launch(host, partial(_service, settings))


def _service(settings: RouteSettings, worker: int) -> "Service":
    from embank_server.router.service import RouterService

    return RouterService(settings)

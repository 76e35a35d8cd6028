"""The options that `serve` and `route` share."""

from collections.abc import Callable
from dataclasses import fields
from pathlib import Path
from typing import Any

import click

from embank_server.addresses import Address, TcpAddress, parse_address
from embank_server.limits import Limits
from embank_server.settings import HostSettings, TlsFiles

FILE = click.Path(exists=True, dir_okay=False, path_type=Path)


def _metrics_address(text: str) -> TcpAddress | None:
    if text == "off":
        return None
    if not isinstance(address := parse_address(text), TcpAddress):
        raise ValueError(f"{text!r} is not HOST:PORT or off")
    return address


def _option(flag: str, help: str, **details: Any) -> Callable[[Any], Any]:
    return click.option(flag, help=help, show_default=True, **details)


_OPTIONS = [
    _option(
        "--listen",
        "HOST:PORT or unix:PATH; may be repeated.",
        type=parse_address,
        default=["127.0.0.1:50051"],
        multiple=True,
        metavar="ADDRESS",
    ),
    _option(
        "--metrics-listen",
        "HOST:PORT of /metrics and /healthz, or off.",
        default="127.0.0.1:9464",
        type=_metrics_address,
        metavar="ADDRESS",
    ),
    _option(
        "--workers",
        "Processes that share the port. A server starts one for each GPU in --device.",
        type=click.IntRange(1, 1024),
        default=1,
    ),
    _option(
        "--transport",
        "auto takes the native one if it is built.",
        type=click.Choice(["auto", "native", "grpcio"]),
        default="auto",
    ),
    _option(
        "--io-threads",
        "Threads that only serve sockets, on the native transport. With 0, a server's --threads "
        "serve them between batches. More can raise a GPU's throughput, but slow a lone request.  "
        "[default: 0, and 1 in a router]",
        type=click.IntRange(0, 256),
        metavar="N",
    ),
    _option("--tls-cert", "Serve TLS with this PEM chain, read again as it changes.", type=FILE),
    _option("--tls-key", "The certificate's PEM key.", type=FILE),
    _option(
        "--tls-client-ca",
        "Require a client certificate that one of these CAs signed, or that is itself listed. For "
        "X.509 version 1, list the CA that signed it directly.",
        type=FILE,
    ),
    _option(
        "--read-tokens",
        "Bearer tokens that may read, one a line. Without it, reading needs none.",
        type=FILE,
    ),
    _option("--write-tokens", "Bearer tokens that may read and write.", type=FILE),
    _option(
        "--access",
        "A TOML file of named callers, with the tables that each may read and write.",
        type=FILE,
    ),
    _option(
        "--allow-anonymous-writes",
        "Take writes from other machines without tokens or client certificates.",
        is_flag=True,
    ),
    *(
        _option(
            f"--{limit.name.replace('_', '-')}",
            limit.metadata["help"],
            type=click.IntRange(1, limit.metadata["most"]),
            default=limit.default,
            metavar="N",
        )
        for limit in fields(Limits)
    ),
    _option(
        "--max-connection-age-s",
        "Have clients reconnect this often, so that they find new replicas.",
        type=click.IntRange(1, 2_000_000),
    ),
    _option(
        "--drain-delay-s",
        "After SIGTERM, go on serving this long while health says NOT_SERVING.",
        type=click.FloatRange(0, 3600),
        default=0,
    ),
    _option(
        "--drain-timeout-s",
        "After the delay, wait this long for accepted requests.",
        type=click.FloatRange(0, 3600),
        default=20,
    ),
    _option(
        "--trace-endpoint",
        "Send spans to this OTLP/gRPC collector: one for a call, or for a whole stream.",
        metavar="URL",
    ),
    _option("--log-format", "On stderr.", type=click.Choice(["text", "json"]), default="text"),
    _option(
        "--log-level",
        "The least that is logged.",
        type=click.Choice(["info", "warning", "error"], case_sensitive=False),
        default="info",
    ),
]


def host_options(command: Callable[..., None]) -> Any:
    for option in reversed(_OPTIONS):
        command = option(command)
    return command


def host_settings(options: dict[str, Any], allow_writes: bool) -> HostSettings:
    """Turns the values of `host_options` into settings, and refuses those that conflict."""
    cert, key, client_ca = (options.pop(f"tls_{name}") for name in ("cert", "key", "client_ca"))
    if (cert or key or client_ca) and not (cert and key):
        raise click.UsageError("TLS needs both --tls-cert and --tls-key")
    anonymous = options.pop("allow_anonymous_writes")
    limits = Limits(**{limit.name: options.pop(limit.name) for limit in fields(Limits)})
    settings = HostSettings(limits=limits, tls=cert and TlsFiles(cert, key, client_ca), **options)
    if settings.workers > 1 and not any(isinstance(each, TcpAddress) for each in settings.listen):
        raise click.UsageError("workers cannot share a Unix socket; also --listen on HOST:PORT")
    if settings.access and (settings.read_tokens or settings.write_tokens):
        raise click.UsageError(
            "--access does not go with --read-tokens and --write-tokens; list their tokens in "
            'its file, under a caller with read = ["*"], and write = ["*"] for writers'
        )
    _check_writes(settings, allow_writes, anonymous)
    return settings


def _check_writes(settings: HostSettings, allowed: bool, anonymous: bool) -> None:
    has_tokens = settings.read_tokens or settings.write_tokens or settings.access
    remote: list[Address] = [each for each in settings.listen if not each.is_local()]
    if not allowed:
        if settings.write_tokens or anonymous:
            flag = "--allow-anonymous-writes" if anonymous else "--write-tokens"
            raise click.UsageError(f"{flag} needs --allow-writes")
    elif anonymous and has_tokens:
        raise click.UsageError("--allow-anonymous-writes does not go with tokens")
    elif has_tokens and not (settings.write_tokens or settings.access):
        raise click.UsageError("with --read-tokens, --allow-writes needs --write-tokens")
    elif remote and not (has_tokens or anonymous or (settings.tls and settings.tls.client_ca)):
        raise click.UsageError(
            f"--allow-writes on {remote[0]} would let anyone change the tables; add --access, "
            "--write-tokens or --tls-client-ca, or else --allow-anonymous-writes"
        )

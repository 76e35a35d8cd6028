"""The address and the options that every command takes to reach a server."""

import math
import os
from collections.abc import Callable
from functools import wraps
from pathlib import Path
from typing import Any

import click

FILE = click.Path(exists=True, dir_okay=False, path_type=Path)
# Someone at a terminal would rather hear of a wrong address than wait for the deadline.
RETRIES = 3


class FiniteFloat(click.FloatRange):
    """A finite number above 0, or from 0."""

    name = "number"

    def __init__(self, zero: bool = False) -> None:
        super().__init__(min=0, min_open=not zero)

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        number = super().convert(value, param, ctx)
        if not math.isfinite(number):
            self.fail(f"{value} is not a finite number.", param, ctx)
        return number


def connecting(command: Callable[..., Any]) -> Callable[..., Any]:
    """Passes the command `server`, the arguments for a Client, and words its errors."""

    # The client's certificate is not --tls-cert, whose variable holds the server's.
    @click.argument("address")
    @click.option(
        "--timeout-s", type=FiniteFloat(), default=10.0, help="The deadline of each call."
    )
    @click.option("--tls", is_flag=True, help="Use TLS. The other --tls options imply it.")
    @click.option("--tls-ca", type=FILE, help="Trust these authorities, not the public ones.")
    @click.option("--tls-client-cert", type=FILE, help="A certificate chain, for mutual TLS.")
    @click.option("--tls-client-key", type=FILE, help="The private key of that certificate.")
    @click.option("--tls-server-name", help="The name to expect in the server's certificate.")
    @click.option("--token-file", type=FILE, help="A file that holds one bearer token.")
    @wraps(command)
    def connected(address: str, timeout_s: float, token_file: Path | None, **options: Any) -> Any:
        from embank import EmbankError, Tls

        names = {
            "ca": "ca",
            "cert": "client_cert",
            "key": "client_key",
            "server_name": "server_name",
        }
        settings = {field: options.pop(f"tls_{name}") for field, name in names.items()}
        token = os.environ.get("EMBANK_TOKEN") or None
        if token_file is not None:
            token = token_file.read_text("utf-8-sig", errors="replace")
        try:
            tls = Tls(**settings) if options.pop("tls") or any(settings.values()) else None
            server = {"address": address, "timeout_s": timeout_s, "tls": tls, "token": token}
            return command(server, **options)
        except EmbankError as error:
            # Where the server gave no reason, the text is gRPC's own and may not say what failed.
            message = str(error) if error.reason else f"{address}: {error.code.name}: {error}"
            raise click.ClickException(message) from None

    return connected

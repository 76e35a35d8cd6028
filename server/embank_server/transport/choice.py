"""From the `--transport` option to a transport."""

import importlib.util
import logging

from embank_server.errors import CannotServe
from embank_server.transport.interface import Transport, Wiring

log = logging.getLogger(__name__)

_HOW_TO_BUILD = "install Rust (https://rustup.rs) and then Embank again"


def transport_name(option: str, io_threads: int | None) -> str:
    """`native` or `grpcio`."""
    is_built = importlib.util.find_spec("embank_server.transport._native") is not None
    if option == "native" and not is_built:
        raise CannotServe(f"the native transport is not built; {_HOW_TO_BUILD}")
    if option != "grpcio" and is_built:
        return "native"
    if io_threads is not None:
        raise CannotServe("--io-threads applies to the native transport, and this one is grpcio")
    if option == "auto":
        log.warning(
            "the native transport is not built, and grpcio takes several times the CPU for a small "
            "lookup; to get it, %s",
            _HOW_TO_BUILD,
        )
    return "grpcio"


def open_transport(name: str, wiring: Wiring) -> Transport:
    if name == "native":
        from embank_server.transport.native import NativeTransport

        return NativeTransport(wiring)
    from embank_server.transport.grpcio import GrpcioTransport

    return GrpcioTransport(wiring)

"""Addresses to listen on, and the checks that keep two servers from sharing one."""

import contextlib
import errno
import ipaddress
import socket
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from embank_server.errors import CannotServe

_BACKLOG = 4096


class _Address:
    @contextlib.contextmanager
    def binding(self) -> Iterator[None]:
        try:
            yield
        except (OSError, UnicodeError) as error:
            cause = getattr(error, "strerror", None) or error
            raise CannotServe(f"cannot listen on {self}: {cause}") from None


@dataclass(frozen=True)
class TcpAddress(_Address):
    host: str
    port: int

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"

    def resolved(self) -> list[tuple[socket.AddressFamily, Any]]:
        with self.binding():
            found = socket.getaddrinfo(self.host, self.port, type=socket.SOCK_STREAM)
        return sorted({(family, where) for family, *_, where in found})

    def is_local(self) -> bool:
        return all(ipaddress.ip_address(where[0]).is_loopback for _, where in self.resolved())

    def listeners(self, is_shared: bool) -> list[socket.socket]:
        """As gRPC does it: a wildcard takes both families, and any address of a name will do."""
        places, listeners = self.resolved(), []
        is_wildcard = any(where[0] in ("0.0.0.0", "::") for _, where in places)
        if dual := is_wildcard and socket.has_dualstack_ipv6():
            places = [(socket.AF_INET6, ("::", self.port))]
        with self.binding():
            for family, where in places:
                try:
                    options: Any = {"reuse_port": is_shared, "dualstack_ipv6": dual}
                    listeners.append(
                        socket.create_server(where, family=family, backlog=_BACKLOG, **options)
                    )
                except OSError as error:
                    is_absent = error.errno in (errno.EADDRNOTAVAIL, errno.EAFNOSUPPORT)
                    if not is_absent or (not listeners and (family, where) == places[-1]):
                        raise
        return listeners

    @contextlib.contextmanager
    def claim(self) -> Iterator["TcpAddress"]:
        """Fails if the port is taken, and yields the address with port 0 replaced by a free one.

        Workers bind one port together with SO_REUSEPORT, which by itself would let a second
        server in as well.
        """
        family, where = self.resolved()[0]
        with contextlib.ExitStack() as held, self.binding():
            probe = held.enter_context(socket.socket(family))
            probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            probe.bind(where)
            claimed = TcpAddress(self.host, probe.getsockname()[1])
            if sys.platform == "linux":
                # The probe, bound and not listening, keeps the kernel from giving the port away.
                # It is no obstacle to another server that starts now; this abstract name is.
                name = f"\0embank:{probe.getsockname()[0]}:{claimed.port}"
                held.enter_context(socket.socket(socket.AF_UNIX)).bind(name)
            else:
                probe.close()
            claim = held.pop_all()
        with claim:
            yield claimed


@dataclass(frozen=True)
class UnixAddress(_Address):
    path: Path

    def __str__(self) -> str:
        return f"unix:{self.path}"

    def is_local(self) -> bool:
        return True

    def listeners(self, is_shared: bool) -> list[socket.socket]:
        with self.binding():
            return [socket.create_server(str(self.path), family=socket.AF_UNIX, backlog=_BACKLOG)]

    @contextlib.contextmanager
    def claim(self) -> Iterator["UnixAddress"]:
        """Fails if a server answers here, whose socket gRPC would replace without a word."""
        with self.binding(), socket.socket(socket.AF_UNIX) as probe:
            if self.path.is_socket():
                if probe.connect_ex(str(self.path)) != errno.ECONNREFUSED:
                    raise OSError(errno.EADDRINUSE, "Address already in use")
                self.path.unlink()
            probe.bind(str(self.path))
            self.path.unlink()
        yield self


Address = TcpAddress | UnixAddress


def parse_address(text: str) -> Address:
    if text.startswith("unix:") and (path := text.removeprefix("unix:").removeprefix("//")):
        return UnixAddress(Path(path).absolute())
    host, _, port = text.rpartition(":")
    if not host or not port.isdecimal() or int(port) > 65535:
        raise ValueError(f"{text!r} is not HOST:PORT or unix:PATH")
    return TcpAddress(host.strip("[]"), int(port))

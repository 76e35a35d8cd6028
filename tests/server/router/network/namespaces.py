"""Network namespaces that stand for machines, with links that can be slowed down or cut.

Each has a TUN device, and a thread carries the packets between them, so no kernel module is needed
for the delay. It all lies inside one more namespace, from which nothing else can be reached.
"""

import contextlib
import ctypes
import fcntl
import os
import select
import socket
import struct
import subprocess
import sys
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from itertools import product
from typing import Any, Self, TypeVar

Result = TypeVar("Result")

_CLONE_NEWNET, _TUNSETIFF, _TUN_WITHOUT_HEADER = 0x40000000, 0x400454CA, 0x1001
_MTU = 9000
_INSIDE = "EMBANK_BENCHMARK_IS_ISOLATED"


def isolate() -> None:
    """Starts this program again, as root of a network namespace of its own."""
    if not os.environ.get(_INSIDE):
        command = ["unshare", "--map-root-user", "--net", sys.executable, *sys.orig_argv[1:]]
        os.execvpe(command[0], command, os.environ | {_INSIDE: "1"})


class Machine:
    """A namespace belongs to a thread, and to the processes that the thread starts."""

    def __init__(self, address: str, is_here: bool) -> None:
        self.address = address
        self._thread = ThreadPoolExecutor(1)
        self.device = self.run(self._plug_in, is_here)

    def run(self, work: Callable[..., Result], *arguments: Any) -> Result:
        return self._thread.submit(work, *arguments).result()

    def _plug_in(self, is_here: bool) -> int:
        if not is_here and ctypes.CDLL(None, use_errno=True).unshare(_CLONE_NEWNET):
            raise OSError(ctypes.get_errno(), "cannot make a network namespace")
        device = os.open("/dev/net/tun", os.O_RDWR)
        fcntl.ioctl(device, _TUNSETIFF, struct.pack("16sH22x", b"tun0", _TUN_WITHOUT_HEADER))
        steps = (
            f"address add {self.address}/24 dev tun0\nlink set tun0 mtu {_MTU} up\nlink set lo up"
        )
        subprocess.run(["ip", "-batch", "-"], input=f"{steps}\n", text=True, check=True)
        return device


class Network:
    """The first of its machines is the namespace that this process is in. Call `isolate` first."""

    def __init__(self, names: Iterable[str]) -> None:
        assert os.environ.get(_INSIDE)
        self.machines = {name: Machine(f"10.0.0.{1 + at}", not at) for at, name in enumerate(names)}
        self.delay_s = 0.0  # Each way.
        self._cuts: set[tuple[int, int]] = set()
        self._is_up = True
        self._carrier = threading.Thread(target=self._carry)

    def __enter__(self) -> Self:
        self._carrier.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._is_up = False
        self._carrier.join()

    def cut(self, some: Iterable[str] = (), others: Iterable[str] = ()) -> None:
        """Drops all packets between the two groups without a word, and mends all other links."""
        pairs = list(product(*([self.machines[n].device for n in each] for each in (some, others))))
        self._cuts = {*pairs, *(pair[::-1] for pair in pairs)}

    def _carry(self) -> None:
        devices = {socket.inet_aton(each.address): each.device for each in self.machines.values()}
        in_flight: deque[tuple[float, int, bytes]] = deque()
        while self._is_up:
            wait_s = max(in_flight[0][0] - time.monotonic(), 0) if in_flight else 0.1
            for source in select.select(devices.values(), [], [], wait_s)[0]:
                packet = os.read(source, _MTU)
                target = devices.get(packet[16:20]) if packet[0] >> 4 == 4 else None
                if target is not None and (source, target) not in self._cuts:
                    in_flight.append((time.monotonic() + self.delay_s, target, packet))
            while in_flight and in_flight[0][0] <= time.monotonic():
                with contextlib.suppress(BlockingIOError):
                    os.write(*in_flight.popleft()[1:])

"""Real server processes on free loopback ports."""

import contextlib
import os
import re
import subprocess
import sys
import threading
import time
import urllib.request
from pathlib import Path

from prometheus_client.parser import text_string_to_metric_families

ROOT = Path(__file__).parents[1]
START_TIMEOUT_S = 200  # Enough to compile every kernel on a busy machine.
DIRECT = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def wait_until(condition, timeout_s=30):
    """Returns the first true value of `condition()`."""
    give_up_at = time.monotonic() + timeout_s
    while not (value := condition()):
        assert time.monotonic() < give_up_at, f"still false after {timeout_s} s"
        time.sleep(0.01)
    return value


class Server:
    def __init__(self, process):
        self.process = process
        self._lines = []
        self._reader = threading.Thread(target=self._read_log, daemon=True)
        self._reader.start()

    def _read_log(self):
        for line in self.process.stdout:
            self._lines.append(line)

    def log(self):
        return "".join(self._lines)

    def wait_until_serving(self):
        def ready():
            return re.search(r"serving on ([^\s;]+).*metrics at (\S+/metrics)", self.log())

        wait_until(lambda: ready() or not self._reader.is_alive(), START_TIMEOUT_S)
        assert ready(), f"the server did not start:\n{self.log()}"
        self.address, self.metrics_url = ready().groups()

    def get(self, path):
        with DIRECT.open(self.metrics_url.replace("/metrics", path), timeout=30) as response:
            return response.read().decode()

    def samples(self):
        families = text_string_to_metric_families(self.get("/metrics"))
        return [sample for family in families for sample in family.samples]

    def metric(self, name, /, **labels):
        """The sum of the samples that have this name and these labels."""
        return sum(
            sample.value
            for sample in self.samples()
            if sample.name == name and labels.items() <= sample.labels.items()
        )

    def stop(self):
        self.process.terminate()
        try:
            self.process.wait(40)
        finally:
            self.process.kill()
            self.process.wait()
            self._reader.join(10)
            self.process.stdout.close()


@contextlib.contextmanager
def launch(*arguments, env=None, module="embank_server"):
    """Runs `embank-server ARGUMENTS`, and yields once it is serving."""
    arguments = [str(argument) for argument in arguments]
    for flag in "--listen", "--metrics-listen":
        if flag not in arguments:
            arguments += [flag, "127.0.0.1:0"]
    process = subprocess.Popen(
        [sys.executable, "-m", module, *arguments],
        cwd=ROOT,
        env=os.environ | (env or {}),
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        errors="replace",  # gRPC logs what a client has sent.
    )
    server = Server(process)
    try:
        server.wait_until_serving()
        yield server
    finally:
        server.stop()


def serve(store, *flags, env=None, module="embank_server"):
    device = [] if "--device" in flags else ["--device", "cpu"]
    return launch("serve", store, *device, *flags, env=env, module=module)


def serve_tampered(store, changes, *flags, **env):
    """`changes` names functions of `tampered_server`, separated by spaces."""
    env = {"TAMPER": changes} | {name: str(value) for name, value in env.items()}
    return serve(store, *flags, env=env, module="harness.tampered_server")

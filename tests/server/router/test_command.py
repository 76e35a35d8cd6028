import subprocess
import sys

import pytest

from embank_server.cli import main
from harness.tools import named_transport
from tests.server.router.clusters import free_address, route

SHARD = "--shard 127.0.0.1:1"
IDENTITY = "--shard-tls-ca FILE --shard-tls-cert FILE --shard-tls-key FILE"


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("", "Missing option '--shard'"),
        ("--shard localhost", "not HOST:PORT"),
        ("--shard http://localhost:1", "not HOST:PORT"),
        ("--shard 127.0.0.1:1,127.0.0.1:2", "write ipv4:"),
        (f"{SHARD} {SHARD}", "given twice"),
        (f"{SHARD} --shard-tls-cert FILE", "go together"),
        (f"{SHARD} --shard-tls-server-name name", "needs --shard-tls-ca"),
        (f"{SHARD} {IDENTITY}", "would let any caller read as the router"),
        (f"{SHARD} --allow-anonymous-reads", "applies with --shard-tls-cert"),
    ],
)
def test_options_that_cannot_work_are_refused(arguments, cause, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(["route", *(__file__ if word == "FILE" else word for word in arguments.split())])
    assert cause in capsys.readouterr().err


def test_a_file_that_is_no_certificate_is_named():
    command = [sys.executable, "-m", "embank_server", "route", *named_transport(), *SHARD.split()]
    command += ["--shard-tls-ca", __file__, "--listen", "127.0.0.1:0", "--metrics-listen", "off"]
    ended = subprocess.run(command, capture_output=True, text=True, timeout=60)
    assert (ended.returncode, ended.stderr) == (1, f"error: {__file__} holds no PEM certificate\n")


def test_workers_start_without_shards_and_stop_cleanly():
    with route(free_address(), flags=["--workers", 2]) as router:
        assert router.get("/healthz") == "SERVING\n"
    assert router.process.returncode == 0


def test_torch_is_not_imported():
    code = "import sys, embank_server.cli, embank_server.router.service; print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert not {"torch", "triton"} & set(modules)

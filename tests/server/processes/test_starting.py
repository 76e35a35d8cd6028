import json
import socket
import subprocess
import sys

import click
import pytest

from embank import Client
from embank_server.cli import main
from embank_server.engine.devices.cuda.driver import gpu_count
from embank_server.errors import CannotServe
from embank_server.transport.choice import transport_name
from harness.servers import serve, serve_tampered
from harness.tools import named_transport

FREE = ["--listen", "127.0.0.1:0", "--metrics-listen", "off"]


def one_line_of_error(*arguments):
    command = [sys.executable, "-m", "embank_server", "serve", *named_transport()]
    command += map(str, arguments)
    ended = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert ended.returncode != 0
    [line] = ended.stderr.splitlines()
    assert line.startswith("error: ")
    return line


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--lisen", "x"], "--listen"),
        (["--listen", "50051"], "'50051' is not HOST:PORT"),
        (["--max-ids", "0"], "--max-ids"),
        (["--device", "gpu"], "'gpu' is not auto, cpu"),
        (["--device", "cuda:0,cuda:1", "--workers", "1"], "--workers 2"),
        (["--device", "cpu", "--gpu-cache-bytes", "0"], "--gpu-cache-bytes applies to a GPU"),
        (["--device", "cpu", "--host-tables", "t"], "applies to a GPU"),
        (["--tls-key", __file__], "both --tls-cert and --tls-key"),
        (["--write-tokens", __file__], "needs --allow-writes"),
        (["--access", __file__, "--read-tokens", __file__], "does not go with"),
        (["--allow-writes", "--read-tokens", __file__], "needs --write-tokens"),
        (["--allow-writes", "--listen", "0.0.0.0:0"], "--allow-anonymous-writes"),
        (["--workers", "2", "--listen", "unix:/nowhere"], "cannot share a Unix socket"),
    ],
)
def test_a_wrong_option_is_one_line(tmp_path, capsys, flags, cause):
    with pytest.raises(SystemExit, match="2"):
        main(["serve", str(tmp_path / "none"), *flags])
    [line] = capsys.readouterr().err.splitlines()
    assert cause in line


def test_every_option_of_a_server_has_a_variable():
    options = [
        each
        for command in ("serve", "route")
        for each in main.commands[command].params
        if isinstance(each, click.Option)
    ]
    assert options
    assert all(each.envvar.startswith("EMBANK_") for each in options)


def test_a_missing_store_is_one_line(tmp_path):
    assert "there is no store" in one_line_of_error(tmp_path / "none", *FREE)
    assert not (tmp_path / "none").exists()


def test_a_file_that_is_no_certificate_is_one_line(store):
    line = one_line_of_error(store, *FREE, "--tls-cert", __file__, "--tls-key", __file__)
    assert "not a PEM certificate" in line


def test_tables_that_do_not_fit_are_one_line_with_workers_too(store):
    line = one_line_of_error(store, *FREE, "--workers", 2, "--max-table-bytes", 10)
    assert "--max-table-bytes" in line


@pytest.mark.skipif(gpu_count() > 0, reason="there is a GPU")
def test_a_gpu_that_is_not_there_is_no_reason_to_use_the_cpu(store):
    assert "cuda:0" in one_line_of_error(store, *FREE, "--device", "cuda:0")


@pytest.mark.parametrize("flag", ["--listen", "--metrics-listen"])
def test_a_busy_port_is_one_line(store, flag):
    with socket.create_server(("127.0.0.1", 0), reuse_port=True) as busy:
        address = f"127.0.0.1:{busy.getsockname()[1]}"
        line = one_line_of_error(store, *FREE, flag, address, "--workers", 2)
    assert f"cannot listen on {address}: Address already in use" in line


def test_without_the_extension_auto_takes_grpcio_and_says_so_once(store):
    with serve_tampered(store, "no_extension") as server, Client(server.address) as client:
        assert client.rows("t", [1]).tolist() == [[2, 3]]
        assert server.metric("embank_transport", name="grpcio") == 1
    [line] = [line for line in server.log().splitlines() if "WARNING" in line]
    assert "not built" in line and "times the CPU" in line and "install Rust" in line


def test_a_transport_option_that_cannot_be_met_is_an_error(monkeypatch):
    monkeypatch.setitem(sys.modules, "embank_server.transport._native", None)
    with pytest.raises(CannotServe, match="not built; install Rust"):
        transport_name("native", None)
    for option in "auto", "grpcio":
        with pytest.raises(CannotServe, match="--io-threads applies to the native transport"):
            transport_name(option, 2)


def test_variables_json_logs_and_a_unix_socket(store, tmp_path_factory, on_each_transport):
    path = tmp_path_factory.mktemp("s") / "socket"
    with socket.socket(socket.AF_UNIX) as stale:
        stale.bind(str(path))
    env = {"EMBANK_ALLOW_WRITES": "1", "EMBANK_LOG_FORMAT": "json", "PYTHONPROFILEIMPORTTIME": "1"}
    with serve(store, "--listen", f"unix:{path}", "--device", "auto", env=env) as server:
        assert "already in use" in one_line_of_error(store, "--listen", f"unix:{path}")
        with Client(f"unix:{path}") as client:
            assert client.upsert({"t": ([1], [[5.0, 6.0]])}) == 2
            assert client.rows("t", [1]).tolist() == [[5, 6]]
    lines = server.log().splitlines()
    imported = {line.rpartition("|")[2].strip() for line in lines if line.startswith("import time")}
    assert "numba" in imported
    assert "torch" not in imported or gpu_count()
    records = [json.loads(line) for line in lines if not line.startswith("import time")]
    assert records[-1]["message"] == "stopped"
    assert {"level", "timestamp"} <= records[-1].keys()
    assert not path.exists()

from pathlib import Path

import pytest
from click.testing import CliRunner
from numpy.testing import assert_array_equal

import embank
from embank import Client, Tls
from embank.cli import main
from tests.client.tables import ROWS


@pytest.mark.parametrize("stream", [False, True])
def test_a_certificate_and_a_token_are_both_needed(guarded, connect, stream):
    def read(**access):
        with connect(guarded.address, stream=stream, max_retries=0, **access) as client:
            return client.rows("dense", [3])

    assert_array_equal(read(tls=guarded.tls, token=guarded.token), ROWS[[3]])
    with pytest.raises(embank.AccessDenied) as caught:
        read(tls=guarded.tls, token="another")
    assert caught.value.reason == "BAD_TOKEN"
    with pytest.raises(embank.Unavailable):
        read(tls=Tls(ca=guarded.tls.ca, server_name="server.test"), token=guarded.token)


def test_the_commands_take_a_token_from_a_variable_or_a_file(guarded, tmp_path):
    tls = guarded.tls
    access = ["--tls-client-cert", str(tls.cert), "--tls-client-key", str(tls.key), guarded.address]
    runner = CliRunner(env={"EMBANK_TLS_CA": str(tls.ca), "EMBANK_TLS_SERVER_NAME": "server.test"})
    assert runner.invoke(main, ["tables", *access]).exit_code == 1
    assert (
        "keyed"
        in runner.invoke(main, ["tables", *access], env={"EMBANK_TOKEN": guarded.token}).stdout
    )

    (tmp_path / "token").write_text(f"\ufeff{guarded.token}\r\n", "utf-8")
    access += ["--token-file", str(tmp_path / "token")]
    bench = ["bench", "--table", "dense", "--stream", "--duration-s", "0.2", "--warmup-s", "0"]
    assert runner.invoke(main, [*bench, *access, "--p99-budget-ms", "1e6"]).exit_code == 0


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({"address": "http://127.0.0.1:1"}, "use HOST:PORT or unix:PATH"),
        ({"address": ("127.0.0.1", 1)}, "use HOST:PORT or unix:PATH"),
        *(
            ({"address": path}, "is a path, and a client talks to a server")
            for path in (Path("store"), "/tmp/a.sock", "./store", "a/store", "s3://a/b", "tests")
        ),
        ({"token": "secret\nsecret"}, "^a token must be one line of printable ASCII$"),
        ({"tls": True}, "pass an embank.Tls"),
        ({"tls": Tls(ca=__file__)}, "is not a PEM file"),
        ({"connections": 0}, "connections is 0"),
        ({"timeout_s": 0}, "timeout_s is 0"),
    ],
)
def test_bad_settings_are_refused_at_once(arguments, cause):
    with pytest.raises(embank.InvalidRequest, match=cause):
        Client(**{"address": "127.0.0.1:1", **arguments})

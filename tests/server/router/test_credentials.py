"""Callers bring their own rights through a router, and gain none from it."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import grpc
import numpy as np
import pytest
import trustme

from embank import AccessDenied, Client, Tls, Unavailable
from embank.v1.table_pb2 import ListTablesResponse
from embank_server import Table, publish
from harness.servers import serve, wait_until
from tests.server.router.clusters import route

ROW = {"t": ([0], [[1.0]])}


def write_identity(ca, folder, name):
    identity = ca.issue_cert("shards.example", "127.0.0.1" if name == "router" else "other.example")
    identity.private_key_pem.write_to_path(folder / f"{name}.key")
    identity.cert_chain_pems[0].write_to_path(folder / f"{name}.crt")


@pytest.fixture(scope="module")
def ca():
    return trustme.CA()


@pytest.fixture(scope="module")
def folder(tmp_path_factory, ca):
    path = tmp_path_factory.mktemp("credentials")
    publish(path / "store", {"t": Table(np.ones((1, 1), np.float32))})
    (path / "read").write_bytes(b"\xef\xbb\xbfreader\r\n")
    (path / "write").write_text("writer\n")
    ca.cert_pem.write_to_path(path / "ca.crt")
    for name in "shard", "router":
        write_identity(ca, path, name)
    return path


@pytest.fixture(scope="module")
def shard(folder):
    flags = ["--read-tokens", folder / "read", "--write-tokens", folder / "write", "--allow-writes"]
    flags += ["--tls-cert", folder / "shard.crt", "--tls-key", folder / "shard.key"]
    with serve(folder / "store", *flags, "--tls-client-ca", folder / "ca.crt") as running:
        yield running


def toward_shard(folder, identity):
    return [
        *("--shard-tls-ca", folder / "ca.crt", "--shard-tls-server-name", "shards.example"),
        *("--shard-tls-cert", f"{identity}.crt", "--shard-tls-key", f"{identity}.key"),
        "--allow-anonymous-reads",
    ]


@pytest.fixture(scope="module")
def connect(folder, shard):
    """To a router that checks no tokens itself, and whose own token may even write."""
    flags = toward_shard(folder, folder / "router")
    flags += ["--tls-cert", folder / "router.crt", "--tls-key", folder / "router.key"]
    flags += ["--shard-token-file", folder / "write", "--allow-writes"]
    with route(shard.address, flags=flags) as router:
        assert router.metric("embank_shard_tables") == 1
        tls = Tls(ca=folder / "ca.crt")
        yield lambda **options: Client(router.address, max_retries=0, tls=tls, **options)
    assert "writer" not in router.log()


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("token", [None, "wrong"])
def test_a_stranger_learns_nothing(connect, token, stream):
    with connect(token="reader", stream=stream) as client:
        assert client.rows("t", [0]).tolist() == [[1]]
    with connect(token=token, stream=stream) as client:
        for call in [
            lambda: client.rows("t", [0]),
            lambda: client.rows("absent", [0]),
            lambda: client.convert(np.ones((1, 2), np.float32), "fp16"),
            lambda: client.upsert(ROW),
            client.tables,
        ]:
            with pytest.raises(AccessDenied) as raised:
                call()
            assert raised.value.reason == "BAD_TOKEN"


def test_only_a_write_token_writes(connect):
    with connect(token="reader") as client, pytest.raises(AccessDenied, match="may only read"):
        client.upsert(ROW)
    with connect(token="writer") as client:
        assert client.upsert(ROW) == 2


def test_a_renewed_certificate_is_used_and_callers_tokens_find_the_tables(
    folder, shard, ca, tmp_path
):
    write_identity(trustme.CA(), tmp_path, "router")
    with route(shard.address, flags=toward_shard(folder, tmp_path / "router")) as router:
        assert router.metric("embank_shard_up") == 0
        write_identity(ca, tmp_path, "router")
        wait_until(lambda: "see --shard-token-file" in router.log())
        with Client(router.address, token="reader") as client:
            assert client.rows("t", [0]).tolist() == [[1]]


@contextmanager
def fake_shard(upsert):
    """Has no health service, which gRPC takes for healthy."""
    listing = ListTablesResponse(version=1).SerializeToString()
    methods = {"ListTables": lambda *_: listing, "Upsert": upsert}
    handlers = {name: grpc.unary_unary_rpc_method_handler(each) for name, each in methods.items()}
    with ThreadPoolExecutor(4) as threads:
        service = grpc.method_handlers_generic_handler("embank.v1.Embeddings", handlers)
        server = grpc.server(threads, [service])
        port = server.add_insecure_port("127.0.0.1:0")
        server.start()
        try:
            yield f"127.0.0.1:{port}"
        finally:
            server.stop(0).wait()


def test_an_upsert_goes_out_once_with_only_the_known_headers():
    seen = []

    def lose(_, context):
        seen.append(dict(context.invocation_metadata()))
        context.abort(grpc.StatusCode.UNAVAILABLE, "connection lost")

    trace = {"traceparent": f"00-{'1' * 32}-{'2' * 16}-01", "tracestate": "a=b"}
    with (
        fake_shard(lose) as first,
        fake_shard(lose) as second,
        route(first, second, flags=["--allow-writes"]) as router,
        Client(router.address, token="writer") as client,
        pytest.raises(Unavailable, match="may or may not have been written"),
    ):
        client.upsert(ROW, headers=trace | {"cookie": "private"})
    [headers] = seen
    headers.pop("user-agent")
    assert headers == trace | {"authorization": "Bearer writer"}

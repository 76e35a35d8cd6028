from types import SimpleNamespace

import numpy as np
import pytest
import trustme

from embank import Client, Hashed, Tls
from embank_server import Table, publish
from harness.servers import serve
from tests.client.fakes import CLIENTS
from tests.client.tables import KEYS, QUANTIZED, ROWS, WIDE


@pytest.fixture(scope="session")
def store(tmp_path_factory):
    path = tmp_path_factory.mktemp("sdk") / "store"
    tables = {format: Table(ROWS, format=format) for format in QUANTIZED}
    tables["dense"] = Table(ROWS)
    tables["keyed"] = Table(ROWS[: len(KEYS)], keys=Hashed(KEYS))
    tables["written"] = Table(ROWS[:1], keys=["first"])
    tables[WIDE] = Table(np.ones((2, 128), np.float32))
    publish(path, tables)
    return path


@pytest.fixture(scope="session")
def server(store):
    with serve(store, "--allow-writes") as running:
        yield running


@pytest.fixture(scope="session")
def guarded(store, tmp_path_factory):
    """A server that wants a client certificate and a token."""
    folder = tmp_path_factory.mktemp("tls")
    authority = trustme.CA()
    authority.cert_pem.write_to_path(folder / "ca")
    for name in "server", "client":
        issued = authority.issue_cert(f"{name}.test")
        issued.cert_chain_pems[0].write_to_path(folder / f"{name}.crt")
        issued.private_key_pem.write_to_path(folder / f"{name}.key")
    token = "0123456789abcdef" * 2
    (folder / "tokens").write_text(token)
    flags = ["--tls-cert", folder / "server.crt", "--tls-key", folder / "server.key"]
    flags += ["--tls-client-ca", folder / "ca", "--read-tokens", folder / "tokens"]
    tls = Tls(
        ca=folder / "ca",
        cert=folder / "client.crt",
        key=folder / "client.key",
        server_name="server.test",
    )
    with serve(store, *map(str, flags)) as server:
        yield SimpleNamespace(address=server.address, tls=tls, token=token)


@pytest.fixture(params=CLIENTS, ids=["blocking", "asyncio"])
def connect(request):
    return request.param


@pytest.fixture(params=[False, True], ids=["unary", "stream"])
def any_client(server, connect, request):
    with connect(server.address, stream=request.param) as client:
        yield client


@pytest.fixture
def client(server):
    with Client(server.address) as client:
        yield client

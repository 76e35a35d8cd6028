import pytest

from embank import Client
from embank_server import Table, publish
from harness.raw import connect
from harness.servers import serve
from tests.server.rpc.model import TABLES


@pytest.fixture(scope="session")
def store(tmp_path_factory):
    path = tmp_path_factory.mktemp("rpc") / "store"
    tables = {
        name: Table(table.values, keys=table.keys, format=table.format)
        for name, table in TABLES.items()
    }
    publish(path, tables)
    return path


@pytest.fixture(scope="session")
def server(store, transport):
    with serve(store, "--transport", transport) as running:
        yield running


@pytest.fixture
def stub(server):
    with connect(server.address) as connected:
        yield connected


@pytest.fixture
def client(server):
    with Client(server.address, timeout_s=60, max_retries=0) as connected:
        yield connected

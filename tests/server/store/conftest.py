import secrets

import pytest

from embank_server import Table, publish
from embank_server.store.backends.opening import locate
from embank_server.store.reader import Store
from harness.s3 import BUCKET, environment, s3_server
from tests.server.store.contents import vectors
from tests.support.clocks import Clocks


def pytest_configure(config):
    config.addinivalue_line("markers", "backend(name): for the folder or the bucket alone")


def pytest_generate_tests(metafunc):
    """A test runs over both back ends, unless a `backend` mark names one."""
    if "backend" in metafunc.fixturenames:
        only = metafunc.definition.get_closest_marker("backend")
        both = ["folder", pytest.param("bucket", marks=pytest.mark.slow)]
        metafunc.parametrize("backend", only.args if only else both)


@pytest.fixture(scope="session")
def s3(tmp_path_factory):
    with s3_server(tmp_path_factory.mktemp("s3")) as server:
        yield server


@pytest.fixture
def bucket(s3, tmp_path_factory):
    """An empty prefix. This process and its children have the credentials."""
    cache = {"EMBANK_STORE_CACHE_DIR": str(tmp_path_factory.mktemp("cache"))}
    with pytest.MonkeyPatch.context() as patch:  # Some tests undo their own `monkeypatch`.
        for name, value in (environment(s3.port) | cache).items():
            patch.setenv(name, value)
        yield locate(f"s3://{BUCKET}/{secrets.token_hex(8)}")


@pytest.fixture
def clocks():
    with pytest.MonkeyPatch.context() as patch:
        yield Clocks(patch)


@pytest.fixture
def place(backend, request, tmp_path):
    """Where there is no store yet."""
    return (tmp_path if backend == "folder" else request.getfixturevalue("bucket")) / "store"


@pytest.fixture
def store(place):
    """Version 1 of a dense and a keyed table, whose row for id i is filled with i."""
    tables = {
        "dense": Table(vectors(0, 1, 2)),
        "keyed": Table(vectors(10, 20, 30), keys=[10, 20, 30]),
    }
    publish(place, tables)
    return Store(place)

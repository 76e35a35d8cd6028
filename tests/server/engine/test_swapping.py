"""A server whose store is swapped under it, or whose commit lock is held."""

import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest

from embank import Client, EmbankError
from embank_server import Table, publish
from embank_server.store.files import locked
from embank_server.store.reader import Store
from harness.servers import serve, wait_until
from tests.server.store.contents import files, put, vectors


def point(link, target):
    link.with_name("next").symlink_to(target)
    link.with_name("next").rename(link)


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    folder = tmp_path_factory.mktemp("swapping")
    publish(folder / "original", {"t": Table(vectors(1))})
    point(folder / "store", folder / "original")
    with serve(folder / "store", "--allow-writes", "--drain-timeout-s", 0.2) as server:
        yield folder / "store", server


def another_store(path, older):
    for number in range(20):
        publish(path, {"t": Table(vectors(number))}, replace=True)


def older_copy(path, older):
    older.rename(path)


def older_copy_that_has_moved_on(path, older):
    older.rename(path)
    for _ in range(3):
        put(Store(path), "t", {0: -1})


def nothing(path, older):
    path.mkdir()


@pytest.mark.parametrize(
    ("make", "sign"),
    [
        (another_store, "it is another store now"),
        (older_copy, "it has gone back to before version"),
        (older_copy_that_has_moved_on, "it has another version"),
        (nothing, "it is gone"),
    ],
)
def test_it_says_so_and_takes_no_writes_until_its_own_is_back(served, tmp_path, make, sign):
    link, server = served
    older = shutil.copytree(link, tmp_path / "older")
    with Client(server.address, timeout_s=60, max_retries=0) as client:
        version = put(Store(link), "t", {0: 2})
        client.tables(min_version=version)
        make(tmp_path / "other", older)
        before = files(tmp_path / "other")
        point(link, tmp_path / "other")
        with pytest.raises(EmbankError, match=f"was replaced.*{sign}") as raised:
            client.upsert({"t": ([0], vectors(3))})
        assert raised.value.reason == "STORE_DAMAGED"
        wait_until(lambda: server.metric("embank_store_replaced") == 1 and sign in server.log())
        assert (client.rows("t", [0])[0, 0], client.version) == (2, version)
        assert files(tmp_path / "other") == before

        point(link, link.with_name("original"))
        assert client.upsert({"t": ([0], vectors(4))}) == version + 1
        assert client.rows("t", [0])[0, 0] == 4
        assert server.metric("embank_store_replaced") == 0


def test_a_whole_copy_in_its_place_is_followed(served, tmp_path):
    link, server = served
    point(link, shutil.copytree(link, link.with_name("moved")))
    with Client(server.address, timeout_s=60) as client:
        assert client.rows("t", [0], min_version=put(Store(link), "t", {0: 5}))[0, 0] == 5


def test_sigterm_ends_it_while_an_upsert_waits_for_the_lock(served):
    """The last test of this server."""
    link, server = served
    store = Store(link)
    head = store.head()
    with (
        Client(server.address, timeout_s=60, max_retries=0) as client,
        ThreadPoolExecutor(1) as pool,
        locked(store.layout.commit_lock),
    ):
        writing = pool.submit(client.upsert, {"t": ([0], vectors(6))})
        wait_until(lambda: server.metric("embank_queue_requests") == 1)
        server.process.terminate()
        assert server.process.wait(30) == 0
        assert isinstance(writing.exception(), EmbankError)
    assert store.head() == head

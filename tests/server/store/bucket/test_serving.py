"""A server that follows a bucket, and its copies of the table files."""

import time

import numpy as np
import pytest
from click.testing import CliRunner

from embank import Client, EmbankError
from embank_server import Table, erase, publish
from embank_server.cli import main
from embank_server.store.backends.backend import CacheSettings
from embank_server.store.backends.opening import open_backend
from embank_server.store.errors import Damaged
from embank_server.store.reader import Store
from embank_server.store.upkeep.compaction import compact
from embank_server.store.upkeep.verification import verify
from harness.s3 import refusal
from harness.servers import serve, wait_until
from tests.server.store.contents import files, overwrite, put, vectors


def downloads(proxy):
    return sum(each.method == "GET" and "safetensors" in each.path for each in proxy.requests)


def test_a_server_follows_cheaply_and_answers_through_an_outage(store, proxy, tmp_path):
    def row(**options):
        return client.rows("t", [0], **options)[0, 0]

    flags = "--cache-dir", tmp_path, "--allow-writes"
    with serve(store.path, *flags) as server, Client(server.address, max_retries=0) as client:
        assert row(min_version=put(store, "t", {0: 5.5})) == 5.5
        proxy.requests.clear()
        started = time.monotonic()
        wait_until(lambda: len(proxy.requests) > 10)
        assert len(proxy.requests) < 6 * (time.monotonic() - started) + 3
        assert not any(each.is_listing or each.method == "PUT" for each in proxy.requests)

        proxy.handle = lambda request: None
        wait_until(lambda: server.metric("embank_store_lag_seconds") > 1)
        assert row() == 5.5
        proxy.handle = lambda request: refusal(403, "ExpiredToken")
        wait_until(lambda: "ExpiredToken" in server.log())
        assert row() == 5.5 and server.metric("embank_store_lag_seconds") > 1
        with pytest.raises(EmbankError, match="is refused") as raised:
            client.upsert({"t": ([0], vectors(9))})
        assert raised.value.reason == "NOT_SERVING"
        proxy.handle = proxy.forward
        assert row(min_version=put(store, "t", {0: 6.5})) == 6.5
        wait_until(lambda: server.metric("embank_store_lag_seconds") == 0)
        assert downloads(proxy) == 0

        erase(store.path, "t", [1])
        assert row(min_version=compact(store)) == 6.5
        kept = {file.name for file in store.state(store.head()).files}
        wait_until(lambda: {path.name for path in tmp_path.glob("*/*.safetensors")} == kept)
        assert not any(vectors(1).tobytes() in data for data in files(tmp_path).values())
        proxy.handle = lambda request: None
    assert server.process.returncode == 0


@pytest.mark.slow
def test_a_shard_downloads_only_its_partitions(bucket, proxy, tmp_path):
    publish(bucket, {"t": Table(vectors(*range(8)), partitions=4)})
    with serve(bucket, "--cache-dir", tmp_path, "--partition", "1/2"):
        assert downloads(proxy) == len(list(tmp_path.glob("*/*.safetensors"))) == 2


@pytest.mark.slow
def test_workers_and_restarts_share_one_download_unless_it_is_damaged(store, proxy, tmp_path):
    for workers, expected in (2, 1), (1, 1), (1, 2):
        if expected == 2:
            [path] = tmp_path.glob("*/*.safetensors")
            overwrite(path, path.read_bytes()[:-1] + b"\1")
        flags = "--cache-dir", tmp_path, "--workers", workers
        with serve(store.path, *flags) as server, Client(server.address) as client:
            assert client.rows("t", [1]).tolist() == vectors(1).tolist()
        assert downloads(proxy) == expected


def test_the_cache_keeps_to_its_limit_and_verify_goes_past_it(bucket, tmp_path):
    publish(bucket, {name: Table(np.ones((1000, 4), np.float32)) for name in "abc"})
    store = Store(open_backend(bucket, CacheSettings(tmp_path, max_bytes=50_000)))
    a, b, c = store.state(1).tables.values()
    mapped = [store.open_base(a), store.open_base(b)]
    with pytest.raises(OSError, match="take 60,288 bytes, and --max-cache-bytes is 50,000"):
        store.open_base(c)
    del mapped[0]
    store.open_base(c)
    assert {path.name for path in tmp_path.glob("*/*.safetensors")} == {b.base.name, c.base.name}

    for entry in a, c:
        overwrite(store.layout.tables / entry.base.name, bytes(entry.base.size_bytes))
    assert len(verify(store).damage) == 2
    with pytest.raises(Damaged, match=f"{bucket}/tables/{a.base.name} does not match"):
        store.open_base(a)
    assert not list(tmp_path.rglob(a.base.name))


def test_a_folder_takes_no_cache(tmp_path):
    result = CliRunner().invoke(main, ["serve", str(tmp_path), "--device=cpu", "--cache-dir=x"])
    assert result.exit_code == 2 and "apply only to an s3:// store" in result.output

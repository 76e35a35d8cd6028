"""What docs/upgrading.md says about mixing the releases, and about going back."""

from contextlib import ExitStack

import numpy as np
import pytest

from embank import Client, Feature
from embank_server import Table, erase, publish, upsert
from tests.server.router.clusters import only
from tests.support.manual import Shell, blocks
from tests.support.servers import launch, serve

pytestmark = pytest.mark.slow

ONES = np.ones((2, 4), np.float32)


def test_either_router_works_over_shards_of_both_releases(release, tmp_path):
    store = tmp_path / "store"
    publish(store, {"old": Table(ONES), "new": Table(ONES)})
    with ExitStack() as stack:
        shards = [
            stack.enter_context(serve(store, *only(name), "--allow-writes", env=env))
            for name, env in {"old": release.env, "new": None}.items()
        ]
        flags = [f"--shard={shard.address}" for shard in shards]
        features = [Feature("old"), Feature("new", output="padded", max_length=1)]
        for value, env in enumerate([release.env, None], 2):
            with (
                launch("route", *flags, "--allow-writes", env=env) as router,
                Client(router.address, timeout_s=60) as client,
            ):
                client.upsert({name: ([0, 1], value * ONES) for name in ("old", "new")})
                reply = client.lookup(features, {"old": [[0, 1]], "new": [[1]]})
            assert reply["old"].tolist() == [[2 * value] * 4]
            assert reply["new"].tolist() == [[[value] * 4]]


def test_going_back_from_format_2(release, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    publish("store", {"users": Table(ONES, keys=[7, 8])})
    before, back = blocks("upgrading.md", "sh")
    with Shell() as shell:
        shell.run(before)
        erase("store", "users", [7])
        upsert("store", {"users": ([9], 3 * ONES[:1])})
        publish("store", {"items": Table(5 * ONES, partitions=2)})
        shell.run(back)
    with (
        serve(tmp_path / "format-1", "--allow-writes", env=release.env) as server,
        Client(server.address, timeout_s=60) as client,
    ):
        client.upsert({"users": ([10], 4 * ONES[:1])})
        assert client.rows("users", [7, 8, 9, 10], missing="zero")[:, 0].tolist() == [0, 1, 3, 4]
        assert client.rows("items", [0, 1]).tolist() == (5 * ONES).tolist()
    for command in "compact", "prune", "verify", "versions":
        release.python("-m", "embank_server", command, tmp_path / "format-1")

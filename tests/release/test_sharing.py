"""The first release and today's code on one store, and on the two ends of one connection."""

import json
import shutil

import numpy as np
import pytest

from embank import Bag, Client, EmbankError, Feature, InvalidRequest
from embank_server import Table, publish, upsert
from embank_server.store.log.publishing import drop
from embank_server.store.log.rollback import rollback
from embank_server.store.reader import Store
from embank_server.store.upkeep.compaction import compact
from embank_server.store.upkeep.verification import verify
from tests.release import calling, writing
from tests.support.servers import serve, wait_until

ONES = np.ones((1, 5))


@pytest.fixture(scope="module")
def written(release, tmp_path_factory):
    """A store that the release wrote, and what the release read from it."""
    path = tmp_path_factory.mktemp("release") / "store"
    return path, json.loads(release.python(writing.__file__, path).stdout)


@pytest.fixture(scope="module")
def old(release, written):
    """The release's server on a copy of that store, and what its own SDK got from it."""
    path = shutil.copytree(written[0], written[0].with_name("served"))
    with serve(path, "--allow-writes", env=release.env) as server:
        yield Store(path), server, release.python(calling.__file__, server.address).stdout


def test_every_version_of_its_store_reads_the_same(written):
    path, rows = written
    assert len(rows) == 8
    assert writing.read(path) == rows
    assert not verify(Store(path)).damage


def test_its_sdk_gets_from_todays_server_what_it_got_from_its_own(release, written, old, tmp_path):
    with serve(shutil.copytree(written[0], tmp_path / "store"), "--allow-writes") as server:
        answers = release.python(calling.__file__, server.address).stdout
    assert json.loads(answers) == json.loads(old[2])


@pytest.mark.parametrize("stream", [False, True])
def test_its_server_refuses_what_it_cannot_do(old, stream):
    with Client(old[1].address, timeout_s=60, stream=stream) as client:
        table = next(iter(client.tables().values()))
        name, bags = table.name, {table.name: [[]]}
        client.lookup([Feature(name)], bags)
        for feature, report_missing in [
            (Feature(name, output="max"), False),
            (Feature(name, padding_id=0), False),
            (Feature(name), True),
        ]:
            with pytest.raises(InvalidRequest, match="which this server does not know"):
                client.lookup([feature], bags, report_missing=report_missing)
        for query in np.ones(table.dim), Bag(name, []):
            with pytest.raises(EmbankError) as refused:
                client.score(name, [], query=query)
            assert refused.value.code.name == ("INVALID_ARGUMENT" if stream else "UNIMPLEMENTED")


def test_it_refuses_a_partitioned_table(release, tmp_path):
    publish(tmp_path / "store", {"t": Table(ONES, partitions=2)})
    refused = release.python("-m", "embank_server", "serve", tmp_path / "store", check=False)
    assert refused.returncode and "has store format 2" in refused.stderr


def test_it_shares_a_store_until_that_moves_to_format_2(release, old):
    store, server, _ = old
    with Client(server.address, timeout_s=60) as client:
        first = publish(store.path, {"new": Table(ONES, keys=[5])})
        client.upsert({"new": ([6], 2 * ONES)})
        compact(store)
        rollback(store, first + 1, ["new"])
        last = upsert(store.path, {"new": ([7], 3 * ONES)})
        assert client.rows("new", [5, 6, 7], min_version=last)[:, 0].tolist() == [1, 2, 3]
        assert store.backend.read_identity().format == 1

        publish(store.path, {"narrow": Table(ONES, format="uint2")})
        drop(store, ["narrow"])
        upsert(store.path, {"new": ([7], 4 * ONES)})
        refusal = "has store format 2, and this release of Embank reads formats up to 1; upgrade"
        wait_until(lambda: server.metric("embank_reload_failures_total") > 1)
        assert refusal in server.log()
        assert client.rows("new", [7])[0, 0] == 3
    assert refusal in release.python("-m", "embank_server", "serve", store.path, check=False).stderr
    assert not verify(Store(store.path)).damage

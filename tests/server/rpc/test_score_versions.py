"""A score reads its query and its candidates at one version, while upserts flow."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np

from embank import Bag, Client
from embank_server import Table, publish
from harness.servers import serve

ROWS, LAST_VERSION = 500, 30


def test_queries_and_candidates_are_of_the_version_that_the_reply_names(tmp_path):
    """At version v, every row of both tables is [v]."""
    ones, ids = np.ones((ROWS, 1)), np.arange(ROWS)
    publish(tmp_path, {"users": Table(ones, ids, partitions=3), "items": Table(ones)})

    def write(client):
        for version in range(2, LAST_VERSION + 1):
            client.upsert(dict.fromkeys(["users", "items"], (ids, ones * version)))
            read(client, version=version)

    def read(client, **options):
        scores = client.score("items", ids, query=Bag("users", ids), **options)
        assert set(scores.values.tolist()) == {ROWS * scores.version**2}
        return scores.version

    with (
        serve(tmp_path, "--allow-writes") as server,
        Client(server.address, timeout_s=60) as unary,
        Client(server.address, timeout_s=60, stream=True) as streaming,
        ThreadPoolExecutor(1) as thread,
    ):
        writing = thread.submit(write, unary)
        while not writing.done():
            read(streaming)
            read(unary, top_k=9)
        writing.result()
        assert read(streaming, min_version=LAST_VERSION) == LAST_VERSION
